import pytest

from tests.tiny import train_tiny

FOUR_STAGES = {"type": "convnet", "widths": [4, 8, 8, 16]}


@pytest.fixture(scope="session")
def start(splits, tmp_path_factory):
    """A pretrained conv net with a stem and three stages."""
    folder = tmp_path_factory.mktemp("start")
    return str(train_tiny(splits, folder, options={"model.backbone": FOUR_STAGES}, epochs=1))
