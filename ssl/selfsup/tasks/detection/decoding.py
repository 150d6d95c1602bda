"""The steps that a detector's graph may leave out, in NumPy, for one image at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Found = dict[str, np.ndarray]  # boxes (K, 4) as x1, y1, x2, y2; scores (K,); labels (K,)

DETR_TOP = 300
MAX_LOG_SCALE = float(np.log(1000 / 16))  # torchvision's cap on how far a box may grow


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


def softmax(logits: np.ndarray) -> np.ndarray:
    raised = np.exp(logits - logits.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


def select(found: Found, rows: Any) -> Found:
    return {name: values[rows] for name, values in found.items()}


def suppress(found: Found, iou_threshold: float, limit: int) -> Found:
    """Greedy NMS within each class: the best `limit` survivors, by falling score."""
    found = select(found, np.argsort(-found["scores"], kind="stable"))
    x1, y1, x2, y2 = np.ascontiguousarray(found["boxes"].T)
    areas, labels = (x2 - x1) * (y2 - y1), found["labels"]
    alive = np.ones(len(areas), bool)
    kept: list[int] = []
    while len(kept) < limit and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        width = np.maximum(np.minimum(x2, x2[best]) - np.maximum(x1, x1[best]), 0)
        height = np.maximum(np.minimum(y2, y2[best]) - np.maximum(y1, y1[best]), 0)
        shared = width * height
        alive &= (shared <= iou_threshold * (areas + areas[best] - shared)) | (
            labels != labels[best]
        )
        alive[best] = False
    return select(found, kept)


def dense_candidates(outputs: Found, size: tuple[int, int], spec: Mapping[str, Any]) -> Found:
    """The best boxes of each pyramid level of a one-stage detector, in a picture of `size`."""
    parts = []
    for level, (stride, cell_anchors) in enumerate(zip(spec["strides"], spec["anchors"])):
        scores = sigmoid(outputs[f"class_logits_{level}"])
        if spec["family"] == "fcos":
            scores = np.sqrt(scores * sigmoid(outputs[f"centerness_{level}"]))
        flat = scores.ravel()
        best = np.flatnonzero(flat > spec["score_threshold"])
        best = best[np.argsort(-flat[best], kind="stable")[: spec["candidates_per_level"]]]
        y, x, anchor, labels = np.unravel_index(best, scores.shape)
        shifts = stride * np.stack([x, y, x, y], 1).astype(np.float32)
        anchors = shifts + np.asarray(cell_anchors, np.float32)[anchor]
        deltas = outputs[f"box_deltas_{level}"][y, x, anchor]
        if spec["family"] != "retinanet":
            boxes = _from_distances(deltas, anchors)
        else:
            boxes = _from_deltas(deltas, anchors, spec["box_weights"])
        parts.append((_clip(boxes, size), flat[best], labels))
    return dict(zip(("boxes", "scores", "labels"), map(np.concatenate, zip(*parts))))


def region_candidates(outputs: Found, size: tuple[int, int], spec: Mapping[str, Any]) -> Found:
    """An R-CNN's box for each proposal and class. Column 0 of its outputs is the background."""
    proposals = outputs["proposals"]
    scores = softmax(outputs["class_logits"])[:, 1:]
    real = proposals[:, 2] > proposals[:, 0]
    rows, labels = np.nonzero((scores > spec["score_threshold"]) & real[:, None])
    deltas = outputs["box_deltas"][rows, labels + 1]
    boxes = _clip(_from_deltas(deltas, proposals[rows], spec["box_weights"]), size)
    found = {"boxes": boxes, "scores": scores[rows, labels], "labels": labels}
    return select(found, (boxes[:, 2:] - boxes[:, :2] >= spec["min_size"]).all(1))


def detr_detections(boxes: np.ndarray, logits: np.ndarray, rule: str) -> Found:
    """Detections from DETR-style queries, with corners as shares of the image's sides.

    `softmax` gives each query its best class, apart from the last, which means no object.
    `sigmoid` scores every pair of query and class, and keeps the best 300.
    """
    boxes, logits = boxes.astype(np.float32), logits.astype(np.float32)
    if rule == "softmax":
        scores = softmax(logits)[:, :-1]
        queries = np.argsort(-scores.max(1), kind="stable")
        labels = scores.argmax(1)[queries]
    else:
        scores, flat = sigmoid(logits), -logits.ravel()
        best = np.argpartition(flat, min(DETR_TOP, flat.size) - 1)[:DETR_TOP]
        queries, labels = np.divmod(best[np.argsort(flat[best], kind="stable")], logits.shape[1])
    centres, half = boxes[queries, :2], np.maximum(boxes[queries, 2:], 0) / 2
    corners = np.concatenate([centres - half, centres + half], 1)
    return {"boxes": corners, "scores": scores[queries, labels], "labels": labels}


def _from_distances(distances: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    centres, sides = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:] - anchors[:, :2]
    return np.hstack([centres - distances[:, :2] * sides, centres + distances[:, 2:] * sides])


def _from_deltas(deltas: np.ndarray, anchors: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    deltas = deltas / np.asarray(weights, np.float32)
    sides = anchors[:, 2:] - anchors[:, :2]
    centres = anchors[:, :2] + sides * (0.5 + deltas[:, :2])
    half = sides * np.exp(np.minimum(deltas[:, 2:], MAX_LOG_SCALE)) / 2
    return np.hstack([centres - half, centres + half])


def _clip(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.clip(boxes, 0, np.asarray([size[1], size[0]] * 2, np.float32))
