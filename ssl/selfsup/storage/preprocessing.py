"""How pixels are prepared for a model. Travels with every checkpoint and export."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np

from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, PixelFormat

Images = TypeVar("Images")  # a numpy array or a tensor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """Input in the format `pixels`, with a `mean` and `std` for each channel, from 0 to 1.

    Backbones and classifiers see an `image_size` square. With `whole_image`, the image is resized
    to that square, whatever its shape. Otherwise the square is the centre of the image after its
    shorter side is resized to `image_size / crop_ratio`. For detectors it is the longer side.
    `settled` means that selfsup stored it, so `pixels` is fixed and no longer follows the data.
    `converted` means that it only exported weights from elsewhere, whose size binds nothing.
    """

    image_size: int = 224
    crop_ratio: float = 0.875
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    pixels: PixelFormat = RGB
    whole_image: bool = field(default=False, repr=False)  # the repr is in the teacher cache's key
    converted: bool = field(default=False, compare=False, repr=False)
    settled: bool = field(default=False, compare=False, repr=False)

    @property
    def channels(self) -> int:
        return self.pixels.channels

    @property
    def is_ours(self) -> bool:
        """Whether selfsup chose this size and crop."""
        return self.settled and not self.converted

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """(1, channels, 1, 1) `offset` and `gain`: a model takes (bytes - offset) * gain."""
        if not len(self.mean) == len(self.std) == self.channels:
            raise SelfsupError(
                f"The images are {self.pixels}, so the mean and the std in model.preprocessing "
                f"need {self.channels} value(s) each, not {len(self.mean)} and {len(self.std)}. "
                "data.channels chooses other channels."
            )
        mean, std = 255 * np.array([self.mean, self.std], np.float32)
        return mean.reshape(1, -1, 1, 1), 1 / std.reshape(1, -1, 1, 1)

    def normalize(self, levels: Images) -> Images:
        """(N, channels, H, W) levels, in an array or a tensor, as the floats that a model takes."""
        images: Any = levels
        offset, gain = self.affine()
        if images.dtype.itemsize == 2:
            offset, gain = offset * 257, gain / 257  # 65535 is 255 x 257
        if isinstance(images, np.ndarray):
            return (images - offset) * gain
        images = images.float()
        return (images - images.new_tensor(offset)) * images.new_tensor(gain)

    def with_pixels(self, pixels: PixelFormat, pretrained: bool = False) -> Preprocessing:
        """A copy for images in another format, with the mean and std that were found in them.

        `pretrained` weights keep their own for the channels that they know, and so their features.
        """
        if pixels == self.pixels:
            return replace(self, pixels=pixels)  # with the `typical` values of these images
        count = pixels.channels
        usual = (IMAGENET_MEAN, IMAGENET_STD) if count == 3 else ((0.45,) * count, (0.225,) * count)
        mean, std = pixels.mean or usual[0], pixels.std or usual[1]
        if pretrained and count == 1:
            mean, std = (float(np.mean(self.mean)),), (float(np.mean(self.std)),)
        elif pretrained:
            mean = (*self.mean[:count], *mean[self.channels :])
            std = (*self.std[:count], *std[self.channels :])
        return replace(self, mean=mean, std=std, pixels=pixels)

    def to_dict(self) -> dict[str, Any]:
        # Readers that know only RGB refuse any other order, and so cannot misread the pixels.
        other = {"channel_order": "bands", "pixels": self.pixels.to_dict()}
        return {
            "image_size": self.image_size,
            "crop_ratio": self.crop_ratio,
            **({"whole_image": True} if self.whole_image else {}),
            **({"converted": True} if self.converted else {}),
            "mean": list(self.mean),
            "std": list(self.std),
            **({"channel_order": "RGB"} if self.pixels.is_rgb else other),
        }

    def at(self, image_size: int | None, crop_ratio: float | None) -> Preprocessing:
        """A copy with whichever of the two is given."""
        sized = replace(self, image_size=image_size or self.image_size)
        return replace(sized, crop_ratio=crop_ratio, whole_image=False) if crop_ratio else sized

    def for_new_model(self, image_size: int | None, crop_ratio: float | None) -> Preprocessing:
        """Like `at`, but the whole image is seen unless a `crop_ratio` is given."""
        whole = replace(self, crop_ratio=1.0, whole_image=True, converted=False)
        return whole.at(image_size, crop_ratio)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Preprocessing:
        """Read the fields that `values` has, and ignore its other keys."""
        given = {f.name: values[f.name] for f in fields(cls) if values.get(f.name) is not None}
        if isinstance(given.get("pixels"), Mapping):
            given["pixels"] = PixelFormat.from_dict(given["pixels"])
        for key in given.keys() & {"mean", "std"}:
            numbers = np.array(given[key], np.float64, ndmin=1).tolist()
            repeats = given.get("pixels", RGB).channels if len(numbers) == 1 else 1
            given[key] = tuple(map(float, numbers)) * repeats
        return cls(**{**given, "settled": "channel_order" in values})
