"""The one antialiased resize that the cache, packs and evaluation share."""

from __future__ import annotations

import numpy as np
from PIL import Image

from selfsup.storage.preprocessing import Preprocessing

_LONGEST_ASPECT = 16


def resize(images: np.ndarray, side: int, pillow: bool = False) -> np.ndarray:
    """(N, H, W, C) levels with their shorter side brought to `side`, bilinearly.

    `pillow` is slower and up to a level different, for a process that must not load torch.
    """
    height, width = images.shape[1:3]
    if min(height, width) == side:
        return images
    size = int(side * height / min(height, width)), int(side * width / min(height, width))
    return _resized(images, size, pillow)


def _resized(images: np.ndarray, size: tuple[int, int], pillow: bool) -> np.ndarray:
    """(N, H, W, C) levels at this (height, width)."""
    if images.shape[1:3] == size:
        return images
    if pillow:
        return np.stack([stretch(image, size[::-1]) for image in images])
    import torch

    exact = np.uint8 if images.dtype == np.uint8 else np.float32
    batch = torch.from_numpy(np.require(images, exact, ["C", "W"])).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, size, mode="bilinear", antialias=True)
    return _as_type(resized.permute(0, 2, 3, 1).contiguous().numpy(), images.dtype)


def stretch(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(H, W, C) levels at this (width, height), by Pillow."""
    bilinear = Image.Resampling.BILINEAR
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return np.asarray(Image.fromarray(image).resize(size, bilinear))
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0).astype(np.float32))
    resized = [np.asarray(plane.resize(size, bilinear)) for plane in planes]
    return _as_type(np.dstack(resized), image.dtype)


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    rounds = values.dtype.kind == "f" and dtype.kind != "f"
    return (np.rint(values) if rounds else values).astype(dtype, copy=False)


def shrink(image: np.ndarray, side: int | None) -> np.ndarray:
    """`image` with a shorter side of at most `side`."""
    return image if side is None or min(image.shape[:2]) <= side else resize(image[None], side)[0]


def resize_side(preprocessing: Preprocessing) -> int:
    """The shorter side that an image has before its centre is cut out."""
    size = preprocessing.image_size
    return max(size, int(size / preprocessing.crop_ratio + 1e-6))


def center_views(
    images: np.ndarray, preprocessing: Preprocessing, pillow: bool = False
) -> np.ndarray:
    """(N, H, W, C) levels as a model's squares: whole, or by Resize and CenterCrop."""
    side, size = resize_side(preprocessing), preprocessing.image_size
    if preprocessing.whole_image:
        return np.require(_resized(images, (size, size), pillow), requirements=["C", "W"])
    short = min(images.shape[1:3])
    if short < side:  # enlarging the whole of a thin strip would take gigabytes
        top, left = (max(0, n - _LONGEST_ASPECT * short) // 2 for n in images.shape[1:3])
        images = images[:, top : images.shape[1] - top, left : images.shape[2] - left]
    images = resize(images, side, pillow)
    top, left = (round((n - size) / 2) for n in images.shape[1:3])
    return np.require(images[:, top : top + size, left : left + size], requirements=["C", "W"])


def center_view(
    image: np.ndarray, preprocessing: Preprocessing, pillow: bool = False
) -> np.ndarray:
    """`center_views` for one (H, W, C) image."""
    return center_views(image[None], preprocessing, pillow)[0]
