"""Resizing and padding for detectors, and the overlap of boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def fitted_size(size: tuple[int, int], longer_side: int) -> tuple[int, int]:
    """(width, height) scaled so that the longer of the two is `longer_side`."""
    scale = longer_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    import cv2

    if array.shape[1::-1] == size:
        return array
    shrinking = size[0] < array.shape[1]
    method = cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
    if array.ndim == 2 or array.shape[2] in (3, 4):
        return cv2.resize(array, size, interpolation=method)
    planes = np.ascontiguousarray(np.moveaxis(array, 2, 0))  # OpenCV averages four at most
    return np.dstack([cv2.resize(plane, size, interpolation=method) for plane in planes])


def round_up(value: int, divisor: int) -> int:
    return -(-value // divisor) * divisor


def pad(array: np.ndarray, height: int, width: int, fill: Sequence[float]) -> np.ndarray:
    """`array` at the top left of a canvas of the levels `fill`."""
    canvas = np.empty((height, width, array.shape[2]), array.dtype)
    rows, columns = array.shape[:2]
    canvas[:rows, :columns] = array
    canvas[rows:] = canvas[:rows, columns:] = np.rint(fill)
    return canvas


def letterbox(
    array: np.ndarray,
    image_size: int,
    size_divisor: int,
    fill: Sequence[float],
    square: bool = False,
) -> tuple[np.ndarray, tuple[float, float]]:
    """Resize so that the longer side is `image_size`, then pad at the bottom and right.

    Returns the padded picture and (scale_x, scale_y): input pixels per original pixel.
    """
    rows, columns = array.shape[:2]
    width, height = fitted_size((columns, rows), image_size)
    outer = (image_size, image_size) if square else (height, width)
    padded = pad(
        resize(array, (width, height)),
        round_up(outer[0], size_divisor),
        round_up(outer[1], size_divisor),
        fill,
    )
    return padded, (width / columns, height / rows)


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
