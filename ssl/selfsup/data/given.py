"""Images that a program holds: paths, Pillow images, arrays and tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from selfsup.data.pixels.decode import blamed_on
from selfsup.data.pixels.raster import Bands
from selfsup.data.readers.custom import Items
from selfsup.errors import SelfsupError

_KINDS = (str, bytes, os.PathLike, Image.Image, np.ndarray, torch.Tensor)


def is_one_picture(source: Any) -> bool:
    """Whether `source` is the pixels of one image, and not a stack of grey ones or a data set."""
    if isinstance(source, np.ndarray | torch.Tensor):
        shape = source.shape
        return len(shape) == 2 or (len(shape) == 3 and (shape[0] == 3 or shape[2] <= 4))
    return isinstance(source, Image.Image)


class GivenImages(Items):
    """A list of images, none of which is read before it is needed.

    A Pillow image gives the same pixels as its file: upright, and with all its bands.
    """

    def __init__(self, images: Sequence[Any], max_pixels: int) -> None:
        self._dataset, self.max_pixels = images, max_pixels
        for image in images:
            if not isinstance(image, _KINDS):
                raise SelfsupError(
                    f"A {type(image).__name__} is not an image. Give a path, a Pillow image or an "
                    "array, or a list of them."
                )

    def path(self, index: int) -> str:
        image = self._dataset[index]
        return os.fspath(image) if isinstance(image, str | os.PathLike) else f"image_{index}"

    def _image(self, index: int) -> Any:
        image = self._dataset[index]
        if isinstance(image, Image.Image):
            with blamed_on(self.path(index)):
                image.load()
                if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    image = ImageOps.exif_transpose(image)
                if image.mode == "RGBA":
                    return Bands(np.array(image), alpha=True)
        return self._as_source(image, index)
