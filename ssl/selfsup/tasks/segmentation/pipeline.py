"""The steps before and after a segmenter's graph. No torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.data import geometry
from selfsup.data.geometry import round_up
from selfsup.tasks.description import Description
from selfsup.tasks.pipeline import Frame, Pipeline, Result, Size
from selfsup.tasks.ports import Signature


class SegmenterPipeline(Pipeline):
    """One pass: a picture at the model's scale, or smaller if the window has no room for that.

    It adds `window`, the largest input, to the description's `decoding`.

    Attributes:
        with_scores: Whether results also have `scores`, the probability of each pixel's class.
    """

    with_scores = False

    def __init__(
        self, signature: Signature, description: Description, size: int | Size | None = None
    ) -> None:
        super().__init__(signature, description, size)
        decoding = {**description.decoding, "window": list(self.usual_size)}
        self.description = dataclasses.replace(self.description, decoding=decoding)

    def follows_pictures(self, size: int | Size | None) -> bool:
        return not isinstance(size, tuple)

    def resized_size(self, size: Size) -> Size:
        scale = self.description.decoding["scale"]
        room = min(outer / side for outer, side in zip(self.usual_size, size))
        wanted = geometry.factor(scale, size, self.preprocessing.image_size)
        return geometry.scaled(size, min(wanted, room))

    def resize(self, image: np.ndarray) -> np.ndarray:
        return geometry.resize_sharply(image, self.resized_size((image.shape[0], image.shape[1])))

    def typical_part(self, image: np.ndarray) -> np.ndarray:
        """The central window, for calibration: at a fixed scale, no pass sees more."""
        if (scale := self.description.decoding["scale"]) == geometry.FIT:
            return image
        height, width = geometry.scaled(self.usual_size, 1 / scale)
        top, left = max(0, len(image) - height) // 2, max(0, image.shape[1] - width) // 2
        return image[top : top + height, left : left + width]

    def feed(self, pictures: Sequence[np.ndarray] | np.ndarray) -> dict[str, np.ndarray]:
        largest = np.max([picture.shape[:2] for picture in pictures], 0).tolist()
        height, width = (round_up(side, self.description.size_divisor) for side in largest)
        size = self.canvas or (height, width)
        return super().feed([geometry.pad_by_mirroring(picture, size) for picture in pictures])

    def finish(self, outputs: Mapping[str, Any], frames: Sequence[Frame]) -> list[Result]:
        """`mask` has the class indices at the picture's own size."""
        results = []
        for padded, (size, seen) in zip(outputs["logits"], frames):
            logits = np.asarray(padded, np.float32)[:, : seen[0], : seen[1]]
            results.append({"mask": likeliest(logits, size)})
            if self.with_scores:
                highest = 1 / np.exp(logits - logits.max(0)).sum(0)
                results[-1]["scores"] = geometry.resize_sharply(highest[..., None], size)[..., 0]
        return results


def likeliest(scores: np.ndarray, size: Size) -> np.ndarray:
    """The best class at each pixel of `size`. (C, h, w) `scores` are enlarged one at a time."""
    mask = np.zeros(size, np.min_scalar_type(len(scores) - 1))
    best = np.full(size, -np.inf, np.float32)
    for index, plane in enumerate(scores):
        plane = geometry.resize_sharply(np.asarray(plane[..., None], np.float32), size)[..., 0]
        np.putmask(mask, plane > best, index)
        np.maximum(best, plane, out=best)
    return mask
