"""Resizing, padding and tiling of pictures and masks, and the overlap of boxes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from selfsup.errors import SelfsupError

Size = tuple[int, int]  # height, width
Region = tuple[slice, slice]
FIT = "fit"


def round_up(value: int, divisor: int) -> int:
    return -(-value // divisor) * divisor


def scaled(size: Size, by: float) -> Size:
    return max(1, round(size[0] * by)), max(1, round(size[1] * by))


def fitted_size(size: Size, longer_side: int) -> Size:
    return scaled(size, longer_side / max(size))


def checked_scale(scale: object) -> float | str:
    if scale == FIT:
        return FIT
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not 0 < scale <= 16:
        raise SelfsupError(
            f"scale must be '{FIT}' or a factor above 0 and up to 16, not {scale!r}."
        )
    return float(scale)


def factor(scale: float | str, size: Size, image_size: int) -> float:
    """What an image of `size` is resized by. `fit` shrinks its longer side to `image_size`."""
    return min(1.0, image_size / max(size)) if scale == FIT else float(scale)


def resize(picture: np.ndarray, size: Size, average_below: float = 1.0) -> np.ndarray:
    """Resize (H, W, C): by averaging at factors under `average_below`, and else bilinearly."""
    import cv2

    if picture.shape[:2] == size:
        return picture
    how = cv2.INTER_AREA if size[0] / len(picture) < average_below else cv2.INTER_LINEAR
    # OpenCV takes at most four channels at a time.
    parts = (picture[..., first : first + 4] for first in range(0, picture.shape[2], 4))
    return np.dstack([cv2.resize(part, size[::-1], interpolation=how) for part in parts])


def resize_sharply(picture: np.ndarray, size: Size) -> np.ndarray:
    """For segmenters. Near a factor of 1, averaging blurs unevenly and prevents little aliasing."""
    return resize(picture, size, average_below=2 / 3)


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Each pixel takes the value under its centre, so classes are never blended."""
    if mask.shape == size:
        return mask
    rows, columns = ((2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, mask.shape))
    return mask[rows][:, columns]


def pad(picture: np.ndarray, size: Size, fill: Sequence[float]) -> np.ndarray:
    """`picture` at the top left of a canvas of the colour `fill`."""
    canvas = np.empty((*size, picture.shape[2]), picture.dtype)
    rows, columns = picture.shape[:2]
    canvas[:rows, :columns] = picture
    canvas[rows:] = canvas[:rows, columns:] = np.rint(fill)
    return canvas


def pad_by_mirroring(picture: np.ndarray, size: Size) -> np.ndarray:
    """Extended at the bottom and right by its mirror image, which makes no false edge."""
    if picture.shape[:2] == size:
        return picture
    margins = [(0, outer - inner) for outer, inner in zip(size, picture.shape)]
    return np.pad(picture, [*margins, (0, 0)], "symmetric")


def tile_span(length: int, side: int, number: int) -> slice:
    """One of the fewest tiles of `side` that cover `length`. They overlap evenly."""
    start = number * (length - side) // max(1, math.ceil(length / side) - 1)
    return slice(start, start + side)


@dataclass(frozen=True)
class Windows:
    """Equally large, evenly spread windows that cover an image.

    Attributes:
        size: In the image's pixels. None takes each image whole.
        overlap: The least share of a window that its neighbour also sees.
    """

    size: Size | None
    overlap: float = 0.2

    def cut(self, size: Size) -> list[tuple[Region, Region]]:
        """Each window, and the part of the image that is nearer to it than to any other."""
        rows, columns = (self._along(*pair) for pair in zip(size, self.size or size))
        return [((y, x), (own_y, own_x)) for (y, own_y), (x, own_x) in product(rows, columns)]

    def _along(self, length: int, side: int) -> list[tuple[slice, slice]]:
        side = min(side, length)
        gaps = math.ceil((length - side) / max(1, int(side * (1 - self.overlap))))
        starts = np.linspace(0, length - side, gaps + 1).round().astype(int).tolist()
        seams = [0, *((a + side + b) // 2 for a, b in pairwise(starts)), length]
        return [(slice(at, at + side), slice(*seams[n : n + 2])) for n, at in enumerate(starts)]

    def join(self, size: Size, parts: Iterable[np.ndarray]) -> np.ndarray:
        """One mask from the windows' masks, which are the next of `parts` in the order of `cut`."""
        mask = np.zeros((0, 0))
        for (window, own), part in zip(self.cut(size), parts):
            mask = mask if mask.size else np.empty(size, part.dtype)
            y, x = (slice(o.start - w.start, o.stop - w.start) for w, o in zip(window, own))
            mask[own] = part[y, x]
        return mask


def overlaps(first: np.ndarray, second: np.ndarray, metric: str = "iou") -> np.ndarray:
    """(N, M) intersection of xyxy boxes over their union (`iou`) or the smaller one (`ios`)."""
    first, second = first[:, None].astype(np.float64), second[None].astype(np.float64)
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(
        first[..., :2], second[..., :2]
    )
    shared = sides.clip(min=0).prod(-1)
    a, b = ((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second))
    return shared / np.maximum(np.minimum(a, b) if metric == "ios" else a + b - shared, 1e-12)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """COCO's form. Rounding undoes the error of x + w - x, so a file's own widths come back."""
    boxes = boxes.astype(np.float64)
    return np.concatenate([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).round(10)], axis=1)
