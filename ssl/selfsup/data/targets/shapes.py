"""Instance masks: polygons, and COCO's run-length codes (RLE)."""

from __future__ import annotations

from typing import Any

import numpy as np
from hotcoco import mask

Rle = dict[str, Any]


def parse(segmentation: Any, size: tuple[int, int]) -> list[np.ndarray] | Rle | None:
    """A COCO `segmentation` for an image of (width, height), checked. None if it is empty."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if min(size) > 0 and (width, height) != size:
            raise ValueError(f"the mask is {width}x{height} but its image is {size[0]}x{size[1]}")
        code = {"size": [height, width], "counts": segmentation["counts"]}
        mask.area(code)  # raises ValueError on a damaged code
        return _as_text(mask.frPyObjects(code, height, width))
    if not isinstance(segmentation, list):
        raise ValueError("segmentation must be a list of polygons or a run-length code")
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [np.array(ring, np.float64).ravel() for ring in rings]
    # Rasterising walks along each edge, so a huge coordinate would take gigabytes.
    reach = 10 * max(*size, 10_000)
    if any(len(ring) % 2 or not (np.abs(ring) < reach).all() for ring in polygons):
        raise ValueError("a polygon must be x, y pairs of pixel coordinates")
    return [ring for ring in polygons if len(ring) >= 6] or None


def bounds(shape: list[np.ndarray] | Rle) -> tuple[float, float, float, float]:
    if isinstance(shape, dict):
        x, y, width, height = mask.to_bbox(shape).tolist()
        return x, y, x + width, y + height
    points = np.concatenate(shape).reshape(-1, 2)
    (x1, y1), (x2, y2) = points.min(0).tolist(), points.max(0).tolist()
    return x1, y1, x2, y2


def _as_text(code: Rle) -> Rle:
    counts = code["counts"]
    return {"size": code["size"], "counts": counts if isinstance(counts, str) else counts.decode()}


def to_rle(shape: list[np.ndarray] | Rle | None, box: np.ndarray, size: tuple[int, int]) -> Rle:
    """An object's mask as RLE. An object that has none fills its box."""
    if isinstance(shape, dict):
        return shape
    rings = shape or [box[[0, 1, 2, 1, 2, 3, 0, 3]]]
    return _as_text(mask.merge([mask.fr_poly(ring.tolist(), size[1], size[0]) for ring in rings]))


def decode(code: Rle) -> np.ndarray:
    """(H, W) uint8, 1 inside."""
    return mask.decode(code)


def area(code: Rle) -> int:
    return int(mask.area(code))


def paste(patch: np.ndarray, left: int, top: int, size: tuple[int, int]) -> Rle:
    """The RLE of a (width, height) image that is empty except for `patch`.

    The whole image is never allocated: it may be a gigapixel one with thousands of objects.
    """
    width, height = size
    framed = np.zeros((patch.shape[1], patch.shape[0] + 2), bool)
    framed[:, 1:-1] = patch.T
    columns, rows = np.nonzero(framed[:, 1:] != framed[:, :-1])
    edges, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
    edges = edges[(repeats == 1) & (edges < width * height)]  # runs go on into the next column
    counts = np.diff(edges, prepend=0, append=width * height).tolist()
    return _as_text(mask.frPyObjects({"size": [height, width], "counts": counts}, height, width))


def paste_probabilities(grid: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> Rle:
    """The RLE of a mask head's (M, M) probabilities, which span `box`."""
    import cv2

    left, top = np.maximum(np.floor(box[:2]), 0).astype(int).tolist()
    right, bottom = np.minimum(np.ceil(box[2:]), size).astype(int).tolist()
    if right <= left or bottom <= top or (box[2:] <= box[:2]).any():
        return paste(np.zeros((0, 0), bool), 0, 0, size)
    step_x, step_y = np.array(grid.shape[::-1]) / (box[2:] - box[:2])
    to_grid = np.array(
        [
            [step_x, 0, (left + 0.5 - box[0]) * step_x - 0.5],
            [0, step_y, (top + 0.5 - box[1]) * step_y - 0.5],
        ]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(grid, to_grid, (right - left, bottom - top), flags=flags)
    return paste(patch >= 0.5, left, top, size)
