"""Which of a file's values a model sees, and on what scale. Fixed once for a data set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

WINDOW = "window"


@dataclass(frozen=True)
class PixelFormat:
    """The default is RGB bytes: the picture that a viewer shows.

    Between the file and the model, pixels are *levels*: unsigned integers from 0 to `top`, which
    span `value_range`. They are bytes for 8-bit files, and 16-bit for all others.

    Attributes:
        channels: How many the model takes.
        dtype: The type of the files' values.
        value_range: (low, high) in the files' own units, once or for each channel. Or 'window':
            each DICOM file's own.
        bands: For each channel, the file's band that fills it. None: all, in order.
        display: The one or three channels that pictures show. None: the first ones.
        typical: For each channel of deep images, how large the values were in the darkest and in
            the brightest images of training. It tells dark images from those in other units.
        mean, std: Of the set that the format was found in, from 0 to 1. They are not stored here:
            `Preprocessing.with_pixels` takes them over.
    """

    channels: int = 3
    dtype: str = "uint8"
    value_range: Any = (0, 255)
    bands: tuple[int, ...] | None = None
    display: tuple[int, ...] | None = None
    typical: tuple[tuple[float, ...], ...] = field(default=(), compare=False, repr=False)
    mean: tuple[float, ...] = field(default=(), compare=False, repr=False)
    std: tuple[float, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        np.dtype(self.dtype)
        low, high = self.limits
        if not (np.isfinite(high - low).all() and (low < high).all()):
            raise ValueError("value_range needs finite numbers, with low below high")
        if self.bands is not None and (len(self.bands) != self.channels or min(self.bands) < 0):
            raise ValueError("bands needs an index for each channel")
        if len(self.shown) != 3 or not set(self.shown) <= set(range(self.channels)):
            raise ValueError(f"display needs one or three channels from 0 to {self.channels - 1}")
        if self.typical and np.shape(self.typical) != (self.channels, 2):
            raise ValueError("typical needs two values for each channel")

    @property
    def is_rgb(self) -> bool:
        """Whether these are plain RGB bytes."""
        return self == RGB

    @property
    def is_colour(self) -> bool:
        """Whether the channels are red, green and blue, so that hue and saturation make sense."""
        return self.channels == 3 and self.bands in (None, (0, 1, 2))

    @property
    def level_type(self) -> type[np.unsignedinteger]:
        return np.uint8 if self.dtype == "uint8" else np.uint16

    @property
    def top(self) -> int:
        """The highest level."""
        return 255 if self.dtype == "uint8" else 65535

    @property
    def limits(self) -> np.ndarray:
        """(2, channels): the values of level 0 and of level `top`."""
        pairs = np.array((0, 1) if self.value_range == WINDOW else self.value_range, np.float64)
        if pairs.shape not in ((2,), (self.channels, 2)):
            raise ValueError(f"value_range needs (low, high), or {self.channels} such pairs")
        return np.broadcast_to(pairs, (self.channels, 2)).T

    @property
    def shown(self) -> tuple[int, ...]:
        """The channels that a picture's red, green and blue show."""
        chosen = self.display or ((0, 1, 2) if self.channels >= 3 else (0,))
        return chosen * 3 if len(chosen) == 1 else chosen

    def narrowed_to(self, other: PixelFormat) -> PixelFormat:
        """This format of all bands, with only those that `other` takes."""
        if self.bands is not None or other.bands is None:
            return self
        pairs = tuple(tuple(self.limits[:, band].tolist()) for band in other.bands)
        typical = self.typical and tuple(self.typical[band] for band in other.bands)
        return PixelFormat(other.channels, self.dtype, pairs, other.bands, typical=typical)

    def scale_of(self, other: PixelFormat) -> float:
        """By what factor both the darkest and the brightest images of `other` differ from ours.

        It is 1 for images like some of ours, such as only the dark ones, and where it is not known.
        """
        if not self.typical or len(self.typical) != len(other.typical):
            return 1.0
        ours, theirs = np.array(self.typical), np.array(other.typical)
        known = (ours * theirs).all(axis=1)
        ratios = np.sort(theirs[known] / ours[known])
        return float(np.median(np.clip(1, *ratios.T))) if known.any() else 1.0

    def suits(self, other: PixelFormat) -> bool:
        """Whether the ranges share half of `other`'s, and a sixteenth of this one."""
        if self.top != other.top or self.value_range == WINDOW:
            return self.top == other.top
        ours, theirs = self.limits, other.limits
        shared = np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])
        return bool((shared >= np.maximum(np.ptp(theirs, 0) / 2, np.ptp(ours, 0) / 16)).all())

    def picture(self, levels: np.ndarray) -> np.ndarray:
        """(..., channels) levels as (..., 3) RGB bytes to look at."""
        if self.is_rgb:
            return levels
        shown = levels.take(self.shown, axis=-1)
        return shown if self.top == 255 else (shown >> 8).astype(np.uint8)

    def from_picture(self, picture: np.ndarray) -> np.ndarray:
        """Made-up levels from (..., 3) RGB bytes, to try or to time a model without data."""
        levels = picture.take(range(self.channels), axis=-1, mode="wrap").astype(self.level_type)
        return levels * (self.top // 255)

    def __str__(self) -> str:
        if self.is_rgb:
            return "8-bit RGB"
        text = f"{self.channels} channel{'s' if self.channels > 1 else ''} of {self.dtype}"
        text += "" if self.bands is None else f" (bands {', '.join(map(str, self.bands))})"
        if self.value_range == WINDOW:
            return f"{text}, in each file's own window"
        pairs = np.reshape(self.value_range, (-1, 2)).tolist()
        return f"{text}, values {', '.join(f'{low:g} to {high:g}' for low, high in pairs)}"

    def to_dict(self) -> dict[str, Any]:
        stated = self.value_range
        return {
            "channels": self.channels,
            "dtype": self.dtype,
            "value_range": stated if stated == WINDOW else np.array(stated).tolist(),
            "bands": self.bands and list(self.bands),
            "display": self.display and list(self.display),
            **({"typical": np.array(self.typical).tolist()} if self.typical else {}),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> PixelFormat:
        """Raises ValueError or TypeError for values that make no format."""
        return cls(**{key: _frozen(value) for key, value in values.items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


RGB = PixelFormat()
