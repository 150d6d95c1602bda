"""New models see every pixel, at one size in every command."""

import numpy as np
import pytest
import torch
from PIL import Image

import selfsup
from selfsup.api.encoder import open_encoder
from selfsup.data.batches.base import Moment
from selfsup.data.images import ArraySet
from selfsup.data.settings import DataSettings
from selfsup.data.views.dataset import ViewDataset
from tests.tiny import train_tiny, write_classes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("whole"), [10, 10], size=32)


@pytest.fixture(scope="module")
def cropping(data, tmp_path_factory):
    options = {"data.crop_ratio": 0.8, "custom_hooks": []}
    return train_tiny(data, tmp_path_factory.mktemp("run"), options=options, image_size=24, iters=1)


@pytest.mark.parametrize("recipe", ["simclr", "finetune", "selftrain"])
def test_a_new_run_keeps_the_size_of_our_weights_but_not_their_crop(
    recipe, cropping, data, tmp_path
):
    run = train_tiny(data, tmp_path / "run", recipe, weights=cropping, iters=1)
    assert selfsup.load_backbone(run).preprocessing.image_size == 24
    strip = np.full((24, 96, 3), 128, np.uint8)
    Image.fromarray(strip).save(tmp_path / "a.png")
    strip[:2, :4] = 0
    Image.fromarray(strip).save(tmp_path / "b.png")
    images = [tmp_path / "a.png", tmp_path / "b.png"]
    stored, new = (selfsup.embed(each, images, workers=0)[0] for each in (cropping, run))
    assert (stored[0] == stored[1]).all() and (new[0] != new[1]).any()


def test_small_images_are_not_enlarged_for_weights_from_elsewhere(data, tmp_path):
    torch.save(selfsup.load_backbone("random:resnet18").state_dict(), tmp_path / "other.pth")
    for weights in (tmp_path / "other.pth", selfsup.export("random:convnet", tmp_path / "a.pth")):
        found = open_encoder(weights, DataSettings(source=data)).preprocessing
        assert (found.image_size, found.whole_image) == (32, True)


@pytest.mark.parametrize("pipeline", ["fast", "reference"])
def test_a_classifier_trains_on_the_ends_of_oblong_images(pipeline):
    pixels = np.zeros((40, 16, 64, 3), np.uint8)
    pixels[:, :, :16], pixels[:, 0, -1, 0] = 255, range(40)
    view = dict(type="View", scale=(0.5, 1), jitter_prob=0, gray_prob=0)
    data = DataSettings(source=ArraySet(pixels, np.arange(40) % 2, "ab"))
    views = ViewDataset(data=data, views=[view], labelled=True, pipeline=pipeline)
    (inputs,) = views.batch(range(32), Moment())["inputs"]
    assert (inputs.flatten(1).amax(1) > 200).float().mean() > 0.6
