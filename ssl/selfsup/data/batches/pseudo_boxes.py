"""A detector's results on a pool, as boxes to learn from."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from selfsup.data.geometry import overlaps
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections

_SAME_OBJECT = 0.5  # IoU
_PART_OF = 0.7  # of the smaller of two boxes of one class


def pack(found: Detections) -> bytes:
    values = [found.boxes.round(2).tolist(), found.scores.tolist(), found.labels.tolist()]
    return json.dumps([*values, found.masks]).encode()


def unpack(packed: bytes) -> Detections:
    boxes, scores, labels, masks = json.loads(packed)
    return Detections(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int), masks)


def surest(found: Sequence[Detections], labelled: Boxes, least: float = 1) -> list[Detections]:
    """Each class keeps its best boxes: as many for each image as it has in the `labelled` ones.

    Scores become weights: 1 for those boxes, and for a weaker one its score over the lowest of
    theirs. Boxes with a weight under `least` are dropped.
    """
    found = [_one_each(own) for own in found]
    scores = np.concatenate([own.scores for own in found])
    labels = np.concatenate([own.labels for own in found])
    thresholds = np.full(len(labelled.classes), np.inf)
    for label, count in enumerate(labelled.class_counts() * len(found) / len(labelled)):
        best = np.sort(scores[labels == label])[::-1][: round(count)]
        thresholds[label] = best.min(initial=np.inf)
    shares = (np.minimum(1, own.scores / thresholds[own.labels]) for own in found)
    return [replace(own, scores=share).select(share >= least) for own, share in zip(found, shares)]


def _one_each(found: Detections) -> Detections:
    """Without the boxes that repeat a surer one, or a part of it. NMS leaves many such."""
    found = found.select(np.argsort(-found.scores, kind="stable"))
    boxes, same_class = found.boxes, found.labels[:, None] == found.labels
    parts = same_class & (overlaps(boxes, boxes, "ios") > _PART_OF)
    return found.select(~np.triu(parts | (overlaps(boxes, boxes) > _SAME_OBJECT), 1).any(0))
