"""A picture with its boxes, and the changes that move both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from selfsup.data import geometry
from selfsup.data.batches.annotated import crop_start
from selfsup.data.geometry import Size

_LEAST_VISIBLE = 0.3  # of a box's area, for it to be learned in a crop


@dataclass(frozen=True)
class BoxView:
    """`picture` is (H, W, C), `boxes` (K, 4) as xyxy, and `masks` (K, H, W) or None.

    `weights` are 1, or less for a pseudo-label that is in doubt.
    """

    picture: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    masks: np.ndarray | None = None

    @property
    def size(self) -> Size:
        return self.picture.shape[0], self.picture.shape[1]

    def flipped(self, axis: int) -> BoxView:
        """Upside down for axis 0, and mirrored for axis 1."""
        boxes, ends = self.boxes.copy(), [1 - axis, 3 - axis]
        boxes[:, ends] = self.size[axis] - boxes[:, ends[::-1]]
        masks = None if self.masks is None else np.flip(self.masks, axis + 1)
        return replace(self, picture=np.flip(self.picture, axis), boxes=boxes, masks=masks)

    def transposed(self) -> BoxView:
        masks = None if self.masks is None else self.masks.swapaxes(1, 2)
        boxes = self.boxes[:, [1, 0, 3, 2]]
        return replace(self, picture=self.picture.swapaxes(0, 1), boxes=boxes, masks=masks)

    def cropped(self, size: Size, label: int | None, generator: np.random.Generator) -> BoxView:
        """A random part of at most `size`, around an object of the class `label` if it has one."""
        height, width = size = min(size[0], self.size[0]), min(size[1], self.size[1])
        top, left = (crop_start(*pair, generator) for pair in zip(self.size, size))
        if len(wanted := self.boxes[(self.labels == label) & (self.weights == 1)]):
            first, last = generator.choice(wanted).reshape(2, 2)[:, ::-1]
            start = first + generator.random(2) * (last - size - first)
            top, left = start.clip(0, np.subtract(self.size, size)).astype(int).tolist()
        moved = self.boxes - np.array([left, top] * 2, np.float32)
        boxes = moved.clip(0, np.array([width, height] * 2, np.float32))
        kept = _areas(boxes) > _LEAST_VISIBLE * _areas(moved)
        rows, columns = slice(top, top + height), slice(left, left + width)
        masks = None if self.masks is None else self.masks[kept, rows, columns]
        picture = self.picture[rows, columns]
        return BoxView(picture, boxes[kept], self.labels[kept], self.weights[kept], masks)

    def showing(self, picture: np.ndarray) -> BoxView:
        return replace(self, picture=picture)


def mosaic(size: Size, parts: Sequence[tuple[Size, BoxView]], fill: Sequence[float]) -> BoxView:
    """One picture of `size` from views that do not overlap, each at its (top, left)."""
    canvas = geometry.pad(parts[0][1].picture[:0, :0], size, fill)
    boxes, masks = [], []
    for (top, left), view in parts:
        bottom, right = top + view.size[0], left + view.size[1]
        canvas[top:bottom, left:right] = view.picture
        boxes.append(view.boxes + np.array([left, top] * 2, np.float32))
        if view.masks is not None:
            margins = [(0, 0), (top, size[0] - bottom), (left, size[1] - right)]
            masks.append(np.pad(view.masks, margins))
    labels = np.concatenate([view.labels for _, view in parts])
    weights = np.concatenate([view.weights for _, view in parts])
    joined = np.concatenate(masks) if masks else None
    return BoxView(canvas, np.concatenate(boxes), labels, weights, joined)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
