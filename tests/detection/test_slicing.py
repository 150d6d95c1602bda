import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torchvision.ops import box_iou

from selfsup.data.geometry import overlaps
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.tasks.detection.slicing import SlicedPredictor, Slicing


class Blobs:
    """Finds each bright region exactly, and is surer of smaller ones, so of cut-off parts."""

    classes, category_ids = ("blob",), (1,)

    def __init__(self):
        self.batches = []

    def __call__(self, images):
        self.batches.append(len(images))
        return [self.find(image[..., 0]) for image in images]

    def find(self, image):
        regions, count = ndimage.label(image)
        spans = ndimage.find_objects(regions)
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in spans], float)
        codes = [masks.paste(regions == i + 1, 0, 0, image.shape[::-1]) for i in range(count)]
        scores = np.array([0.9 - masks.area(code) / 1e5 for code in codes])
        return Detections(boxes.reshape(-1, 4), scores, np.zeros(count, np.int64), codes)


def scene(boxes, width=250, height=170):
    image = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


GRID = [[x, y, x + 17, y + 15] for y in range(3, 150, 23) for x in range(2, 230, 27)]


def test_every_object_is_found_once_and_whole():
    inner, image = Blobs(), scene(GRID)
    (found,) = SlicedPredictor(inner, Slicing(80, overlap=0.3, batch_size=4))([image])
    assert sorted(found.boxes.tolist()) == sorted(GRID)
    assert np.array_equal(sum(map(masks.decode, found.masks)), image[..., 0] // 255)
    assert inner.batches == [4, 4, 4, 3]


def test_concatenation_and_iou_keep_what_ios_merges():
    counts = [
        len(SlicedPredictor(Blobs(), Slicing(80, 0.3, **options))([scene(GRID)])[0])
        for options in (dict(), dict(metric="iou"), dict(merge="concat"))
    ]
    assert len(GRID) == counts[0] < counts[1] < counts[2]


def test_the_full_image_pass_finds_what_no_slice_holds():
    large = [[10, 10, 200, 120]]
    (found,) = SlicedPredictor(Blobs(), Slicing(80, full_image=True))([scene(large)])
    assert found.boxes.tolist() == large


@pytest.mark.parametrize("options", [dict(), dict(full_image=True, merge="concat")])
def test_an_image_smaller_than_the_slice_is_plain_inference(options):
    image = scene(GRID)
    (sliced,), (plain,) = (
        SlicedPredictor(Blobs(), Slicing(256, **options))([image]),
        Blobs()([image]),
    )
    assert np.array_equal(sliced.boxes, plain.boxes) and np.array_equal(sliced.scores, plain.scores)


def test_an_empty_image():
    (found,) = SlicedPredictor(Blobs(), Slicing(80))([scene([])])
    assert len(found) == 0 and found.masks == []


@given(st.integers(1, 90), st.integers(1, 90), st.integers(5, 60), st.floats(0, 0.8))
def test_slices_cover_the_image_and_overlap(width, height, size, overlap):
    windows = Slicing(size, overlap).windows(width, height)
    assert scene(windows, width, height).all()
    assert {(x2 - x1, y2 - y1) for x1, y1, x2, y2 in windows} == {
        (min(size, width), min(size, height))
    }
    starts = sorted({window[0] for window in windows})
    assert all(size - step >= size * overlap - 1e-9 for step in np.diff(starts))


def test_overlaps():
    corners = np.random.default_rng(0).uniform(0, 20, (9, 2, 2))
    boxes = np.sort(corners, axis=1).reshape(9, 4)
    expected = box_iou(torch.from_numpy(boxes), torch.from_numpy(boxes))
    np.testing.assert_allclose(overlaps(boxes, boxes), expected)
    assert overlaps(np.array([[0, 0, 10, 10]]), np.array([[8, 0, 12, 2]]), "ios") == 0.5


def test_mistakes():
    with pytest.raises(SelfsupError, match="overlap"):
        Slicing(80, overlap=20)
