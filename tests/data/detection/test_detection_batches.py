import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as reference

from selfsup.data.batches.base import Moment
from selfsup.data.batches.boxes import DetectionDataset
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes as masks
from selfsup.errors import SelfsupError
from tests.detection_sets import coco_set, scenes, write_coco, write_voc


def dataset(root, **options):
    return DetectionDataset(data=DataSettings(source=str(root), image_size=96), **options)


def test_boxes_and_masks_follow_the_pixels(tmp_path):
    images = dataset(coco_set(tmp_path), scales=(0.5, 1.5), vertical_flip=0.5, masks=True)
    batch = images.batch(range(8), Moment(seed=1))
    assert batch["inputs"].dtype == torch.uint8 and len(set(batch["sizes"])) > 4
    assert len(batch["labels"][7]["boxes"]) == 0
    for picture, target, (height, width) in zip(batch["inputs"], batch["labels"], batch["sizes"]):
        for box, label, mask in zip(target["boxes"], target["labels"], target["masks"]):
            painted = picture[(2, 0)[label], :height, :width] > 182
            rows, columns = painted.nonzero().T
            seen = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (seen - box).abs().max() <= 1
            assert (painted & mask.bool()).sum() / (painted | mask.bool()).sum() > 0.85


def test_augmentation_depends_on_seed_epoch_and_index_alone(tmp_path):
    images = dataset(coco_set(tmp_path))

    def boxes(indices, **moment):
        return images.batch(indices, Moment(**moment))["labels"][-1]["boxes"].tolist()

    assert boxes([0, 1, 2], epoch=3, iteration=9) == boxes([2], epoch=3)
    assert boxes([2], epoch=3) != boxes([2], epoch=4) != boxes([2], epoch=4, seed=1)
    assert sorted(images.order(0, 1)) == list(range(8))
    assert images.order(0, 1).tolist() != images.order(0, 2).tolist()


def test_an_unreadable_image_is_replaced_with_its_boxes(tmp_path):
    (coco_set(tmp_path) / "train2017/img2.png").write_bytes(b"")
    images = dataset(tmp_path, scales=(1, 1), flip=0)
    batch = images.batch([2, 3], Moment())
    assert batch["skipped"][0][0].endswith("img2.png")
    assert torch.equal(batch["labels"][0]["boxes"], batch["labels"][1]["boxes"])


def test_only_crowd_boxes_is_an_error_with_the_counts(tmp_path):
    def crowd(content):
        for annotation in content["annotations"]:
            annotation["iscrowd"] = 1

    write_coco(tmp_path / "set.json", tmp_path, scenes(4), edit=crowd)
    with pytest.raises(SelfsupError, match="3 images, 0 ordinary boxes, 6 crowd"):
        dataset(tmp_path)


def test_masks_are_required_for_mask_training(tmp_path):
    write_voc(tmp_path, tmp_path, scenes(3))
    with pytest.raises(SelfsupError, match="no polygons"):
        dataset(tmp_path, masks=True)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)), st.tuples(*[st.integers(0, 2)] * 4))
def test_pasting_equals_encoding_the_whole_canvas(patch, margins):
    left, top, right, bottom = margins
    canvas = np.pad(patch, ((top, bottom), (left, right)))
    expected = reference.encode(np.asfortranarray(canvas, np.uint8))["counts"].decode()
    assert masks.paste(patch, left, top, canvas.shape[::-1])["counts"] == expected


def test_probabilities_are_stretched_over_their_box():
    grid = np.zeros((28, 28), np.float32)
    grid[:14, :7] = 1
    expected = np.zeros((80, 100), np.uint8)
    expected[20:40, 10:30] = 1
    code = masks.paste_probabilities(grid, np.array([10.0, 20, 90, 60]), (100, 80))
    assert (masks.decode(code) != expected).sum() <= 4  # the corners are rounded
