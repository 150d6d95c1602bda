import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from selfsup.data.batches.base import Moment
from selfsup.data.batches.loading import load
from selfsup.data.images import ArraySet
from selfsup.data.settings import DataSettings
from selfsup.data.views import ViewDataset
from selfsup.data.views.pairs import ViewPairs
from selfsup.data.views.preview import render_views
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS

PLAIN = dict(type="View", jitter_prob=0, gray_prob=0, blur_prob=0)
COLOURS = ("0-red", "1-green", "2-blue")


def write_classes(root, counts=(20, 10, 2)):
    """Noise of several sizes, in the one channel that the image's class stands for."""
    random = np.random.default_rng(0)
    for split, sizes in (("train", counts), ("val", (1, 1, 1))):
        for channel, (name, count) in enumerate(zip(COLOURS, sizes)):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = np.zeros((20 + number, 30, 3), np.uint8)
                pixels[..., channel] = random.integers(100, 256, pixels.shape[:2])
                Image.fromarray(pixels).save(root / split / name / f"{number:02}.png")
    return root


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("colours"))


def settings(folder, **others):
    return DataSettings(source=str(folder), **{"image_size": 16, **others})


@pytest.mark.parametrize("pipeline", ["fast", "reference"])
def test_labels_belong_to_their_views(folder, pipeline):
    config = dict(type="ViewDataset", views=[PLAIN], labelled=True, pipeline=pipeline)
    dataset = DATASETS.build(config, dict(data=settings(folder)))
    batch = dataset.batch([31, 0, 25, 3], Moment())
    assert batch["labels"].tolist() == [2, 0, 1, 0]
    assert torch.equal(batch["inputs"][0].amax((2, 3)) > 0, torch.eye(3)[batch["labels"]] > 0)
    assert dataset.model_arguments() == {"classes": list(COLOURS), "multi_label": False}


def test_pretraining_gets_two_views_and_no_labels(folder):
    dataset = ViewDataset(data=settings(folder))
    batch = dataset.batch([0, 1, 2], Moment())
    assert (len(dataset), set(batch), dataset.model_arguments()) == (32, {"inputs"}, {})
    assert [view.shape for view in batch["inputs"]] == [(3, 3, 16, 16)] * 2


def test_cache_workers_and_pickling_change_no_pixel(folder):
    requests = [([5, 30, 2], Moment(seed=1)), ([7, 5], Moment(seed=1, epoch=1))]

    def pixels(dataset, workers=0):
        batches = load(dataset, requests, workers)
        return torch.cat([view for batch in batches for view in batch["inputs"]])

    dataset = ViewDataset(data=settings(folder))
    expected = pixels(dataset)
    assert torch.equal(pixels(ViewDataset(data=settings(folder, cache_mb=0))), expected)
    assert torch.equal(pixels(dataset, workers=2), expected)
    assert torch.equal(pixels(pickle.loads(pickle.dumps(dataset))), expected)


def test_label_fractions_are_stratified_and_nested(folder):
    def paths(share, seed=0):
        data = settings(folder, label_fraction=share, split_seed=seed)
        images = ViewDataset(data=data, labelled=True).images
        return np.bincount(images.labels).tolist(), set(map(images.path, range(len(images))))

    (small_counts, small), (counts, large) = paths(0.1), paths(0.5)
    assert (small_counts, counts) == ([2, 1, 1], [10, 5, 1])
    assert small < large != paths(0.5, seed=1)[1]
    with pytest.raises(SelfsupError, match="label_fraction"):
        paths(10)


def test_a_recipe_that_needs_labels_says_so(folder):
    with pytest.raises(SelfsupError, match="class folders"):
        ViewDataset(data=settings(folder / "train" / COLOURS[0]), labelled=True)


def test_an_unreadable_image_is_replaced_together_with_its_label(tmp_path):
    broken = write_classes(tmp_path, (1, 4, 4)) / "train" / COLOURS[0] / "00.png"
    broken.write_bytes(broken.read_bytes()[:60])
    batch = ViewDataset(data=settings(tmp_path), views=[PLAIN], labelled=True).batch([0], Moment())
    assert [path for path, _ in batch["skipped"]] == [str(broken)]
    assert batch["labels"].item() == batch["inputs"][0].amax((0, 2, 3)).argmax() != 0


def test_large_jpegs_are_decoded_only_as_large_as_their_crops_need(tmp_path, monkeypatch):
    down, across = np.mgrid[0:255:600j, 0:255:800j].astype(np.uint8)
    Image.fromarray(np.dstack([down, across, down])).save(tmp_path / "0.jpg", quality=95)
    (tmp_path / "1.jpg").write_bytes(b"")
    data = settings(tmp_path, image_size=48, cache_mb=0)
    dataset, heights = ViewDataset(data=data, views=[PLAIN]), []
    load_image = dataset.images.load
    whole = load_image(0)

    def recording(index, side):
        image = load_image(index, side)
        heights.append(len(image))
        return image

    monkeypatch.setattr(dataset.images, "load", recording)
    for epoch in range(20):
        (view,) = dataset.batch([0], Moment(epoch=epoch))["inputs"]
        pending = dataset.maker.begin([0], Moment(epoch=epoch))
        assert heights[-1] >= pending.next_side(800, 600)
        pending.add([whole])
        # A crop starts at a whole pixel, and at an eighth of the size a pixel is 3.4 levels.
        assert (view.float() - pending.tensors()[0]).abs().mean() < 3.4
    assert {75, 150} <= set(heights)
    assert len(dataset.batch([1], Moment())["skipped"]) == 1


def test_the_preview_shows_each_image_beside_its_views(folder):
    config = dict(type="ViewDataset", views=[PLAIN, {**PLAIN, "size_ratio": 0.5}])
    sheet = render_views(config, settings(folder), count=5, tile=40)
    assert sheet.shape == (5 * 44 - 4, 40 + 44 + 24, 3)
    lit = sheet[20::44, [20, 64, 98]] > 0
    assert (lit.sum(2) == 1).all() and (lit == lit[:, :1]).all()


def test_validation_pairs_are_the_same_every_time():
    pairs = ViewPairs(ArraySet(np.random.default_rng(0).integers(0, 256, (11, 20, 20), "B")), 16)
    first, second = pairs.batch(range(11), Moment())["inputs"]
    later = pairs.batch(range(9, 11), Moment(seed=1, epoch=7))["inputs"]
    assert first.shape == (11, 3, 16, 16) and not torch.equal(first, second)
    assert torch.equal(later[0], first[9:]) and torch.equal(later[1], second[9:])


def test_a_label_fraction_keeps_the_rare_classes_of_a_multi_label_set():
    labels = np.zeros((200, 3), np.int8)
    labels[:150, 0] = labels[100:104, 1] = labels[60:180, 2] = 1
    source = ArraySet(
        np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8), labels, "abc"
    )
    dataset = ViewDataset(data=DataSettings(source=source, label_fraction=0.1), labelled=True)
    kept = dataset.batch(range(len(dataset)), Moment())["labels"]
    assert 15 <= len(kept) <= 30 and kept.any(0).all()
