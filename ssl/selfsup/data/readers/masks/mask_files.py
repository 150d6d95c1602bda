"""Mask files as the numbers or colours that they hold."""

from __future__ import annotations

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from selfsup.data.pixels.decode import MAX_PIXELS, UnreadableImage, image_size, read_file

_GREY = 0x010101


class StoredMask(NamedTuple):
    """A mask before it has a meaning.

    Attributes:
        values: (H, W) integers. With `coloured`, each is a colour, 0xRRGGBB.
        palette: The colour of each value, if the file has a palette.
        lossy: Compression has changed the values.
    """

    values: np.ndarray
    coloured: bool = False
    palette: np.ndarray | None = None
    lossy: bool = False

    def colours(self) -> np.ndarray:
        if self.palette is not None:
            return self.palette[self.values]
        return self.values if self.coloured else self.values.astype(np.int32) * _GREY


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def read_mask(path: str, max_pixels: int = MAX_PIXELS) -> StoredMask:
    data = read_file(path, max_pixels)
    width, height = image_size(data, name=path)
    if width * height > max_pixels:
        raise UnreadableImage(path, f"{width:,} x {height:,} pixels exceed data.max_pixels")
    try:
        with Image.open(io.BytesIO(data)) as image:
            return _stored(ImageOps.exif_transpose(image), image.format == "JPEG")
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types on bad data
        raise UnreadableImage(path, str(error).rstrip(".")) from None


def _stored(image: Image.Image, lossy: bool) -> StoredMask:
    if image.mode == "P":
        palette = np.zeros(768, np.uint8)
        given = image.getpalette() or []
        palette[: len(given)] = given
        return StoredMask(np.asarray(image), palette=pack_colours(palette.reshape(256, 3)))
    if len(image.getbands()) == 1:
        values = np.asarray(image)
        if values.dtype.kind == "f" and (values != np.rint(values)).any():
            raise ValueError("a mask must hold whole numbers")
        return StoredMask(values.astype(np.uint8 if image.mode in "1L" else np.int32), lossy=lossy)
    pixels = np.asarray(image.convert("RGBA"))
    rgb = np.where(pixels[..., 3:] > 0, pixels[..., :3], 0)  # a layer painted over nothing
    if (rgb == rgb[..., :1]).all():
        return StoredMask(rgb[..., 0], lossy=lossy)
    return StoredMask(pack_colours(rgb), coloured=True, lossy=lossy)


def looks_like_mask(path: str) -> bool:
    """False for a photograph: the `gt` of a denoising set is not a mask."""
    try:
        counts = np.unique(read_mask(path).values, return_counts=True)[1]
    except UnreadableImage:
        return True  # its name is all that is known
    return bool(np.sort(counts)[-64:].sum() >= 0.8 * counts.sum())
