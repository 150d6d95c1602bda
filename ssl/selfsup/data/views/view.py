"""What a view is: a random crop at some size, then flips, colour changes and blur."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.registry import TRANSFORMS

_PROBABILITIES = (
    *("flip", "vertical_flip", "quarter_turns"),
    *("jitter_prob", "gray_prob", "blur_prob", "solarize_prob"),
)


def is_number(value: Any, low: float, high: float = math.inf, whole: bool = False) -> bool:
    """Whether `value` is a finite number from `low` to `high`."""
    if not isinstance(value, Integral if whole else Real):
        return False
    return math.isfinite(value) and low <= float(value) <= high


@TRANSFORMS.register_module()
@dataclass(frozen=True)
class View:
    """One kind of augmented view. The defaults are SimCLR's, and steps run in this order.

    Attributes:
        count: How many such views each image gives.
        size: Side in pixels. None: `size_ratio` times `data.image_size`, rounded to a multiple
            of `size_multiple`.
        scale: Range of the crop's share of the image's area.
        ratio: Range of the crop's width over its height.
        stretch: Take `ratio` as if the image had been resized to a square.
        interpolation: 'bilinear' or 'bicubic'. Both are antialiased.
        flip: Probability of mirroring left to right; `vertical_flip`: top to bottom.
        quarter_turns: Probability of a turn drawn evenly from 0, 90, 180 and 270 degrees.
        rotate: Largest rotation in degrees, either way. The corners turn black.
        jitter: Strengths of brightness, contrast, saturation and hue, run in a random order.
        blur_prob: None stands for 0.5. Views of `blur_min_size` pixels or fewer are not blurred.
        blur_sigma: Range of the blur's standard deviation, in pixels.
        band_gain: Where the channels are not colours, each is multiplied by its own factor within
            this much of 1, in place of saturation and hue. None: a quarter of the saturation.
        band_dropout: For such channels, in place of `gray_prob`: the probability that a quarter of
            them are set to their lowest level. None: `gray_prob`.
    """

    count: int = 1
    size: int | None = None
    size_ratio: float = 1.0
    size_multiple: int = 1
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    flip: float = 0.5
    vertical_flip: float = 0.0
    rotate: float = 0.0
    jitter: tuple[float, float, float, float] = (0.8, 0.8, 0.8, 0.2)
    jitter_prob: float = 0.8
    gray_prob: float = 0.2
    blur_prob: float | None = None
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    blur_min_size: int = 64
    solarize_prob: float = 0.0
    quarter_turns: float = 0.0
    band_gain: float | None = None
    band_dropout: float | None = None
    stretch: bool = False

    def __post_init__(self) -> None:
        for name in ("count", "blur_min_size"):
            self._require(name, "a whole number", is_number(getattr(self, name), 0, whole=True))
        for name in ("size", "size_multiple"):
            value = 1 if name == "size" and self.size is None else getattr(self, name)
            self._require(name, "a whole number above 0", is_number(value, 1, whole=True))
        for name in _PROBABILITIES:
            value = 0 if name == "blur_prob" and self.blur_prob is None else getattr(self, name)
            self._require(name, "a probability from 0 to 1", is_number(value, 0, 1))
        for name in ("band_gain", "band_dropout"):
            self._require(name, "from 0 to 1, or None", is_number(getattr(self, name) or 0, 0, 1))
        self._require("size_ratio", "a number above 0", is_number(self.size_ratio, 1e-9))
        self._require("rotate", "degrees from 0 to 180", is_number(self.rotate, 0, 180))
        known = self.interpolation in ("bilinear", "bicubic")
        self._require("interpolation", "'bilinear' or 'bicubic'", known)
        for name, top in (("scale", 1.0), ("ratio", math.inf), ("blur_sigma", math.inf)):
            pair = getattr(self, name)
            wanted = "(low, high) with 0 < low <= high" + (" <= 1" if top == 1 else "")
            self._require(name, wanted, _are_numbers(pair, 2, 1e-9, top) and pair[0] <= pair[1])
        self._require(
            "jitter",
            "(brightness, contrast, saturation, hue), none negative and hue at most 0.5",
            _are_numbers(self.jitter, 4, 0, math.inf) and self.jitter[3] <= 0.5,
        )

    def _require(self, name: str, wanted: str, holds: bool) -> None:
        if not holds:
            raise SelfsupError(f"A View's {name} must be {wanted}, not {getattr(self, name)!r}.")

    @property
    def side(self) -> int:
        """The size of a resolved view."""
        assert self.size is not None, "call resolve() first"
        return self.size

    @property
    def gain(self) -> float:
        return min(1.0, self.jitter[2] / 4) if self.band_gain is None else self.band_gain

    @property
    def dropout(self) -> float:
        return self.gray_prob if self.band_dropout is None else self.band_dropout

    def resolve(self, image_size: int) -> View:
        """This view with `size` and `blur_prob` settled for a model that takes `image_size`."""
        multiples = max(1, round(image_size * self.size_ratio / self.size_multiple))
        size = self.size or multiples * self.size_multiple
        blur = 0.5 if self.blur_prob is None else self.blur_prob
        return replace(self, size=size, blur_prob=blur if size > self.blur_min_size else 0.0)

    def shrink(self, factor: float) -> View:
        """This view at about `factor` times its size, with the blur shrunk to match."""
        step = self.size_multiple
        if step == 1:  # stay divisible by the usual strides and patch sizes, as the full size is
            step = math.gcd(self.side, 16 if self.side >= 96 else 4)
        size = min(self.side, max(1, round(self.side * factor / step)) * step)
        if factor >= 1 or size == self.side:
            return self
        low, high = (sigma * size / self.side for sigma in self.blur_sigma)
        return replace(self, size=size, blur_sigma=(low, high))

    def source_side(self) -> int:
        """The shortest side at which even the smallest crop has as many pixels as the view."""
        narrowest = min(self.ratio[0], 1 / self.ratio[1], 1.0)
        return math.ceil(self.side / math.sqrt(self.scale[0] * narrowest))


def _are_numbers(values: Any, length: int, low: float, high: float) -> bool:
    if not isinstance(values, list | tuple) or len(values) != length:
        return False
    return all(is_number(value, low, high) for value in values)
