import pytest

from tests.mask_sets import mask_set, train_segmenter


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return mask_set(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def segmenter(shapes, tmp_path_factory):
    """The folder of a finished run."""
    folder = tmp_path_factory.mktemp("segmenter")
    train_segmenter(shapes, folder, {"report": True})
    return folder
