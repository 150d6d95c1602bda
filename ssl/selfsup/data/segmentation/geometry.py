"""Resizing and padding of pictures with any channels, and of masks, which are never blended."""

from __future__ import annotations

import numpy as np

from selfsup.errors import SelfsupError

Size = tuple[int, int]  # height, width
FIT = "fit"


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


def scaled(size: Size, by: float) -> Size:
    return max(1, round(size[0] * by)), max(1, round(size[1] * by))


def resize_picture(picture: np.ndarray, size: Size) -> np.ndarray:
    """(H, W, C) with any number of channels. OpenCV takes four at a time."""
    import cv2

    if picture.shape[:2] == size:
        return picture
    # Averaging blurs unevenly at factors near 1, where there is little aliasing to prevent.
    how = cv2.INTER_AREA if 3 * size[0] < 2 * picture.shape[0] else cv2.INTER_LINEAR
    parts = (picture[..., first : first + 4] for first in range(0, picture.shape[2], 4))
    return np.dstack([cv2.resize(part, size[::-1], interpolation=how) for part in parts])


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Each pixel takes the value under its centre."""
    if mask.shape == size:
        return mask
    rows, columns = ((2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, mask.shape))
    return mask[rows][:, columns]


def mirrored_out(picture: np.ndarray, size: Size) -> np.ndarray:
    """Extended at the bottom and right by its mirror image, which makes no false edge."""
    if picture.shape[:2] == size:
        return picture
    margins = [(0, outer - inner) for outer, inner in zip(size, picture.shape)]
    return np.pad(picture, [*margins, (0, 0)], "symmetric")
