import numpy as np
import pytest

from selfsup.data.batches.training import load_training_images
from selfsup.data.opening import open_images
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import cached
from selfsup.errors import SelfsupError
from tests.data.pictures import picture, write_images


@pytest.fixture
def images(tmp_path):
    write_images(tmp_path, [f"{n}.png" for n in range(8)])
    found = open_images(tmp_path)
    (tmp_path / "2.png").write_bytes(b"")
    (tmp_path / "5.png").unlink()
    return found


def test_unreadable_images_are_replaced_and_reported(images):
    loaded, used, skipped = load_training_images(images, [1, 2, 5])
    assert skipped == [
        (images.path(2), "the file is empty"),
        (images.path(5), "no such file or directory"),
    ]
    assert used[0] == 1 and not {2, 5} & set(used.tolist())
    assert np.array_equal(loaded, [picture(index) for index in used.tolist()])


def test_a_stand_in_depends_on_neither_the_batch_nor_the_cache(images):
    _, used, _ = load_training_images(images, [1, 2, 5])
    stored = cached(images, None, DataSettings())
    assert load_training_images(stored, [5, 0, 2])[1].tolist() == [used[2], 0, used[1]]


def test_a_set_with_nothing_readable_stops(images):
    with pytest.raises(SelfsupError, match=r"2\.png.*selfsup check"):
        load_training_images(images.subset([2, 5]), [0])
