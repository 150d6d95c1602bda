"""Augmentation that carries targets, the choice of pseudo-labels, and the light detector's loss."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_iou

from selfsup.data.batches import pseudo_boxes
from selfsup.data.batches.base import Moment
from selfsup.data.batches.boxes import DetectionDataset
from selfsup.data.batches.masks import SegmentationDataset
from selfsup.data.images import ArraySet
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Box, Boxes, LabelledImage
from selfsup.data.targets.detections import Detections
from selfsup.data.views.presets import with_preset
from selfsup.tasks.detection.aligned import assign
from selfsup.tasks.detection.mistakes import side_by_side
from selfsup.tasks.teaching.settings import Teaching
from selfsup.tasks.teaching.voting import vote_boxes, vote_pixels
from tests.detection_sets import coco_set
from tests.mask_sets import COLOURS, mask_set, scene


def found(*rows):
    boxes, scores, labels = zip(*rows)
    return Detections(np.array(boxes, float), np.array(scores), np.array(labels))


def truth(*images):
    boxes = [[Box(label, corners) for corners, label in image] for image in images]
    return Boxes([LabelledImage.of("a.png", 0, (99, 99), own) for own in boxes], ("a", "b"), (1, 2))


@pytest.fixture(scope="module")
def box_settings(tmp_path_factory):
    return DataSettings(source=str(coco_set(tmp_path_factory.mktemp("coco"))), image_size=192)


@settings(max_examples=15)
@given(seed=st.integers(0, 999), crops=st.booleans())
def test_boxes_and_masks_follow_the_pixels_through_mosaics(box_settings, seed, crops):
    options = dict(scales=(0.6, 1.4), turns=True, mix=0.7, balance=0.5, masks=True, crops=crops)
    batch = DetectionDataset(data=box_settings, **options).batch(range(4), Moment(seed))
    for picture, target in zip(batch["inputs"], batch["labels"]):
        for box, label, mask in zip(target["boxes"], target["labels"], target["masks"]):
            left, top, right, bottom = box.round().int().tolist()
            inside = np.s_[top + 2 : max(0, bottom - 2), left + 2 : max(0, right - 2)]
            assert (picture[(2, 0)[label]][inside] > 182).all() and mask[inside].all()
            assert mask.sum() <= (right - left + 2) * (bottom - top + 2)


def test_masks_follow_the_pixels_through_cutmix_in_labelled_and_pool_images(tmp_path):
    data = DataSettings(str(mask_set(tmp_path)), image_size=32)
    crops = SegmentationDataset(data=data, scale=1.0, zoom=(1, 1), mix=1.0, turns=True, jitter=0)
    pictures, masks = zip(*map(scene, range(50, 54)))
    crops.pool = ArraySet(np.stack(pictures))
    crops.use_pseudo_labels([(n, crops.pack((m, np.ones(m.shape)))) for n, m in enumerate(masks)])
    batch = crops.batch(range(32), Moment())
    pixels, labels = batch["inputs"].permute(0, 2, 3, 1).numpy(), batch["labels"].numpy()
    nearest = np.linalg.norm(pixels[..., None, :] - COLOURS, axis=-1).argmin(-1)
    assert (nearest == labels)[labels >= 0].mean() > 0.995

    scores = np.where(masks[0] == 0, 0.99, np.linspace(0.4, 0.8, 40))
    crops.use_pseudo_labels([(0, crops.pack((masks[0], scores)))])
    kept = crops.pseudo_labelled(0)[1]
    shares = [(kept[masks[0] == label] == label).mean() for label in range(3)]
    assert shares == pytest.approx([1, 0.5, 0.5], abs=0.1)


def test_every_annotated_image_is_still_drawn_beside_the_pool(box_settings, monkeypatch):
    boxes, drawn = DetectionDataset(data=box_settings), set()
    boxes.pool = ArraySet(np.zeros((1, 8, 8, 3), np.uint8))
    boxes.use_pseudo_labels([(0, boxes.pack(found(((0, 0, 4, 4), 0.9, 0))))])
    load = boxes.images.load
    monkeypatch.setattr(boxes.images, "load", lambda row, side: drawn.add(row) or load(row, side))
    boxes.batch(range(0, 128, 2), Moment())
    assert drawn == set(range(len(boxes.images)))


def test_each_class_keeps_as_many_pseudo_boxes_as_the_labels_have():
    left, right, part = (0, 0, 20, 20), (40, 0, 60, 20), (2, 2, 10, 10)
    labelled = truth([(left, 0), (right, 0)], [(left, 0), (right, 1)])
    first = found((left, 0.9, 0), (part, 0.8, 0), (left, 0.7, 1), (right, 0.2, 0))
    second = found((left, 0.5, 0), (right, 0.1, 1), ((70, 0, 90, 9), 0.15, 0))
    packed = [pseudo_boxes.unpack(pseudo_boxes.pack(each)) for each in (first, second)]
    kept = pseudo_boxes.surest(packed, labelled)
    assert [each.labels.tolist() for each in kept] == [[0, 0], [0, 1]]
    soft = pseudo_boxes.surest(packed, labelled, 0.5)
    assert soft[1].scores == pytest.approx([1, 0.15 / 0.2, 1])


def test_views_vote_on_boxes_and_on_pixels():
    first = found(((0, 0, 20, 20), 0.8, 0), ((40, 0, 60, 20), 0.9, 0))
    voted = vote_boxes([first, found(((0, 0, 25, 20), 0.4, 0), ((0, 0, 20, 20), 0.2, 1))])
    assert voted.scores == pytest.approx([0.45, 0.6, 0.1]) and voted.labels.tolist() == [0, 0, 1]
    assert voted.boxes[1] == pytest.approx([0, 0, 21, 20])
    votes = [(np.array([[label]]), np.array([[p]])) for label, p in ((2, 0.9), (1, 0.6), (1, 0.6))]
    assert [each.item() for each in vote_pixels(votes)] == pytest.approx([1, 0.4])


def test_the_report_marks_missed_and_false_boxes():
    left, right = (0, 0, 20, 20), (40, 0, 60, 20)
    predicted = found((left, 0.9, 0), (right, 0.8, 0), (left, 0.7, 0))
    picture = np.zeros((99, 99, 3), np.uint8)
    shown = side_by_side(picture, truth([(left, 0), (right, 1)]), 0, predicted, ("a", "b"))
    assert shown.wrong == [1, 3, 4] and shown.boxes[2].tolist() == [103, 0, 123, 20]


def test_an_object_goes_to_the_cells_inside_it_that_fit_it_best():
    torch.manual_seed(0)
    points = torch.cartesian_prod(*[torch.arange(4.0, 64, 8)] * 2)
    boxes = torch.cat([points - 20 * torch.rand(64, 2), points + 20 * torch.rand(64, 2)], 1)
    true, logits = torch.tensor([[0.0, 0, 40, 40], [49, 49, 51, 51]]), torch.randn(64, 3)
    scores, learned = assign(
        logits, boxes, points, dict(boxes=true, labels=torch.tensor([2, 0])), 4
    )
    overlaps = box_iou(true, boxes)[0] * (points < 40).all(1)
    fit = logits[:, 2].sigmoid().sqrt() * overlaps**3
    best = fit.topk(10).indices
    assert scores[:, 2].nonzero()[:, 0].tolist() == sorted(best.tolist())
    assert torch.allclose(scores[best, 2], fit[best] / fit.max() * overlaps[best].max())
    assert (learned[best] == true[0]).all() and not scores[:, 1].any()
    assert points[scores[:, 0] > 0].tolist() == [[52, 52]]  # no cell's centre lies in this one


def test_presets_limit_the_colour_changes_of_boxes():
    dataset = dict(type="DetectionDataset", jitter=0.4, colour=0.2)
    assert with_preset("inspection", dataset) == dict(
        dataset, jitter=0.2, colour=0, flip=0.5, turns=True
    )


@given(steps=st.integers(8, 500), rounds=st.integers(1, 4))
def test_every_round_takes_place(steps, rounds):
    teaching = Teaching(pool="pool", rounds=rounds)
    found = [teaching.round_at(step, steps) for step in range(steps)]
    assert found == sorted(found) and set(found) == set(range(rounds + 1))
    assert found.index(1) == teaching.start_step(steps)
