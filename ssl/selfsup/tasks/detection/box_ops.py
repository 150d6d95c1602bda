"""Box arithmetic on whole batches, written to trace into ONNX with no size baked in.

Lists of boxes keep a fixed length: an entry that is dropped gets the score 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from selfsup.tasks.detection.decoding import MAX_LOG_SCALE


def content_limits(images: Tensor) -> Tensor:
    """(N, 1, 4): the width, height, width and height of each picture without its zero padding.

    Boxes are clipped to the picture, and an export has no other input that says where it ends.
    """
    used = images.abs().amax(1)
    sides = []
    for line in (used.amax(1), used.amax(2)):
        ends = torch.arange(line.shape[1], device=line.device).float() + 1
        last = ((line > 0).float() * ends).amax(1)
        sides.append(torch.where(last > 0, last, ends.amax(0)))
    return torch.stack(sides * 2, 1)[:, None]


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    return torch.minimum(boxes.relu(), limits)


def take(values: Tensor, rows: Tensor, width: int = 4) -> Tensor:
    """The `rows` (N, K) of each image's `values` (N, M, width)."""
    return values.gather(1, rows[..., None].repeat(1, 1, width))


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest `count` scores of each row, or all if there are fewer, and their positions."""
    size: Any = scores.shape[1]
    if torch.jit.is_tracing():  # a size is a tensor then
        return scores.topk(torch.minimum(size, torch.tensor(count)))  # type: ignore[arg-type]
    return scores.topk(min(size, count))


def anchors_at(rows: Tensor, width: Any, stride: int, cell_anchors: Tensor) -> Tensor:
    """The anchors at `rows` of a level that was flattened from (height, width, anchor)."""
    cell, anchor = divide(rows, len(cell_anchors))
    y, x = divide(cell, width)
    return stride * torch.stack([x, y, x, y], 2).float() + cell_anchors[anchor]


def divide(values: Tensor, divisor: Any) -> tuple[Tensor, Tensor]:
    """`divmod` of indices. OpenVINO divides integers in fp32, so keep them below 2**24."""
    quotient = torch.div(values, divisor, rounding_mode="trunc")
    return quotient, values - quotient * divisor


def from_distances(distances: Tensor, anchors: Tensor) -> Tensor:
    """FCOS: the distances to the four sides, in units of the anchor's size."""
    low, high = anchors[..., :2], anchors[..., 2:]
    centres, sides = (low + high) / 2, high - low
    return torch.cat(
        [centres - distances[..., :2] * sides, centres + distances[..., 2:] * sides], -1
    )


def from_deltas(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    """R-CNN's coding: a shift of the centre and the logarithm of the change in size."""
    deltas = deltas / torch.tensor(weights, dtype=torch.float32)
    sides = anchors[..., 2:] - anchors[..., :2]
    centres = anchors[..., :2] + sides * (0.5 + deltas[..., :2])
    half = sides * deltas[..., 2:].clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([centres - half, centres + half], -1)


def large_enough(boxes: Tensor, min_size: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= min_size


def only(scores: Tensor, keep: Tensor) -> Tensor:
    return scores * keep.float()


def padded(boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mark the dropped entries: box 0, score 0 and label -1."""
    real = scores > 0
    return boxes * real.float()[..., None], scores, (labels + 1) * real.long() - 1


def suppress(
    boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """NMS within each label. Gives exactly `count` entries an image, by falling score."""
    apart = boxes + (labels.float() * (boxes.amax((1, 2))[:, None] + 1))[..., None]
    chosen = _Nms.apply(apart, scores[:, None], iou_threshold, count)
    flat = scores.flatten()
    places = chosen[:, 0] * scores.shape[1] + chosen[:, 2]
    kept = torch.zeros_like(flat).scatter(0, places, flat[places]).reshape(scores.shape)
    top, rows = F.pad(kept, (0, count)).topk(count)  # padded, since there may be fewer
    rows = rows * (top > 0).long()
    return padded(take(boxes, rows), top, labels.gather(1, rows))


class _Nms(torch.autograd.Function):
    """ONNX's NonMaxSuppression, which takes a batch: rows of (image, 0, box) for scores above 0."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor, iou: float, count: int) -> Tensor:
        chosen = []
        for image in range(len(boxes)):
            real = (scores[image, 0] > 0).nonzero()[:, 0]
            kept = real[nms(boxes[image, real], scores[image, 0, real], iou)[:count]]
            chosen.append(torch.stack([kept * 0 + image, kept * 0, kept], 1))
        return torch.cat(chosen)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou: float, count: int) -> Any:
        limits = (torch.tensor([count]), torch.tensor([iou]), torch.tensor([0.0]))
        constants = [graph.op("Constant", value_t=value) for value in limits]
        chosen = graph.op("NonMaxSuppression", boxes, scores, *constants)
        return chosen.setType(scores.type().with_dtype(torch.int64).with_sizes([None, 3]))
