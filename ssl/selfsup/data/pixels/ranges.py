"""The range, mean and std of a set's values, robust to hot pixels and "no data" values."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from selfsup.data.pixels.levels import choose_bands, missing, to_levels
from selfsup.data.pixels.raster import Bands, Refused
from selfsup.storage.pixel_format import WINDOW, PixelFormat

_LARGEST_SIDE = 2048  # of the centre in which extremes are looked for
_SPAN_RATIO = 16  # channels whose spans differ by more than this get their own ranges
_FLATTENS, _ERASES = 32, 4096  # ratios of one image's span to most others'
_LEAST_STD = 1e-3


class ImageSample(NamedTuple):
    """What is needed of one image to find the set's range, mean and std.

    Attributes:
        sample: (n, 1, bands) pixels drawn at random.
        extremes: (4, 1, bands): the lowest and highest value, then the lowest and highest that a
            whole 2 x 2 block reaches. Those two ignore a hot pixel, but not a small bright spot.
        typical: (1, 1, bands): the median size of the values that are not 0. Without any, 0.
        transparent: Whether the last band is mostly opaque or clear, as a mask is.
    """

    sample: Bands
    extremes: Bands
    typical: Bands
    transparent: bool

    @property
    def is_deep(self) -> bool:
        return self.sample.values.dtype != np.uint8


def sample_image(bands: Bands, count: int) -> ImageSample:
    values = bands.values
    height, width, depth = values.shape
    places = np.arange(height * width) if height * width <= count else None
    if places is None:
        places = np.random.default_rng(0).integers(height * width, size=count)
    sample = values[np.divmod(places, width)][:, None]
    full = np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1
    opaque, clear = (np.mean(sample[..., -1] == end) for end in (full, 0))
    extremes, typical = np.zeros((4, depth)), np.zeros((1, depth))
    if values.dtype != np.uint8:
        top, left = (max(0, side - _LARGEST_SIDE) // 2 for side in (height, width))
        centre = values[top : top + _LARGEST_SIDE, left : left + _LARGEST_SIDE]
        extremes = np.transpose([_extremes(bands, centre[..., band]) for band in range(depth)])
        counted = ~(missing(bands, sample) | _at_type_limit(sample)) & (sample != 0)
        typical = np.ma.median(np.ma.array(np.abs(sample / 1), mask=~counted), axis=0).filled(0)
    return ImageSample(
        dataclasses.replace(bands, values=sample, may_be_blank=True),
        Bands(extremes[:, None], bands.alpha),
        Bands(typical[:, None], bands.alpha),
        bool(opaque > 0.5 or opaque + clear > 0.9),
    )


def _extremes(bands: Bands, plane: np.ndarray) -> list[float]:
    known = _with_nans(bands, np.ascontiguousarray(plane))
    found = [np.fmin.reduce(known, None), np.fmax.reduce(known, None)]
    known[_at_type_limit(plane)] = np.nan
    for whole_block, over_blocks in ((np.maximum, np.fmin), (np.minimum, np.fmax)):
        pairs = whole_block(known[1:], known[:-1])
        blocks = whole_block(pairs[:, 1:], pairs[:, :-1])
        found.append(over_blocks.reduce(blocks, None, initial=np.nan))
    return found


def _with_nans(bands: Bands, values: np.ndarray) -> np.ndarray:
    """As floats, with NaN for no data."""
    floats = values.astype(np.result_type(values.dtype, np.float32))
    floats[missing(bands, values)] = np.nan
    return floats


def _at_type_limit(values: np.ndarray) -> np.ndarray:
    """The limits of an integer type often mean "no data" or a dead sensor, without a tag."""
    if values.dtype.kind == "f":
        return np.zeros(values.shape, bool)
    ends = np.iinfo(values.dtype)
    return (values == ends.max) | (values <= ends.min + 1) & (ends.min < 0)


def robust_range(images: Sequence[ImageSample], chosen: Any, channels: int) -> tuple[Any, ...]:
    """(low, high), or one such pair a channel where their units differ.

    A channel's core is the interval with 99% of its values, and with the extreme 2 x 2 blocks of
    90% of the images. The range spans all values that are within the core's width of the core.
    """
    extremes = np.stack([choose_bands(x.extremes, chosen, channels)[:, 0] for x in images])
    pairs = []
    samples = [(x.sample, choose_bands(x.sample, chosen, channels)[:, 0]) for x in images]
    for channel, own in enumerate(np.moveaxis(extremes, 2, 0)):
        pooled = np.concatenate([_with_nans(bands, rows[:, channel]) for bands, rows in samples])
        ends = np.concatenate([_at_type_limit(rows[:, channel]) for _, rows in samples])
        core = _quantiles(pooled[~ends], 0.005, 0.995)
        core += _quantiles(own[:, 2], 0.1) + _quantiles(own[:, 3], 0.9)
        seen = np.concatenate([pooled, own.ravel()])
        seen = seen[~np.isnan(seen)]
        if core and (width := max(core) - min(core)) > 0:
            seen = seen[(seen >= min(core) - width) & (seen <= max(core) + width)]
        pairs.append((seen.min(), seen.max()) if seen.size else (0, 0))
    lows, highs = np.array(pairs, np.float64).T
    spans = (highs - lows)[highs > lows]
    if not spans.size or highs.max() - lows.min() <= _SPAN_RATIO * spans.min():
        return _pair(lows.min(), highs.max())
    return tuple(map(_pair, lows, highs))


def typical_sizes(images: Sequence[ImageSample], chosen: Any, channels: int) -> list[list[float]]:
    """For each channel, the `typical` value of the darkest and of the brightest images but 2%."""
    rows = np.array([choose_bands(x.typical, chosen, channels)[0, 0] for x in images], np.float64)
    ends = (_quantiles(column[column > 0], 0.02, 0.98) or [0, 0] for column in rows.T)
    return [[float(f"{end:.4g}") for end in pair] for pair in ends]


def far_larger(images: Sequence[ImageSample], chosen: Any, channels: int) -> np.ndarray:
    """Which images would flatten most others. Bright spots on the same background do not."""
    ends = np.stack([choose_bands(x.extremes, chosen, channels)[:, 0] for x in images])
    levels = np.array([choose_bands(x.typical, chosen, channels).max() for x in images])
    spans, solid = (np.fmax.reduce(ends[:, n + 1] - ends[:, n], 1, initial=0) for n in (0, 2))
    (span,), (level,) = (_quantiles(x[x > 0] / 1, 0.49) or [np.inf] for x in (spans, levels))
    return (solid > _FLATTENS * span) & (levels > _FLATTENS * level) | (solid > _ERASES * span)


def exceeds(image: ImageSample, pixels: PixelFormat) -> bool:
    """Whether more than single pixels of a deep image lie outside the range."""
    lowest, highest = choose_bands(image.extremes, pixels.bands, pixels.channels)[2:, 0]
    low, high = pixels.limits
    slack = 1e-3 * (high - low)
    return bool((lowest < low - slack).any() or (highest > high + slack).any())


def _quantiles(values: np.ndarray, *shares: float) -> list[float]:
    known = values[~np.isnan(values)]
    return np.quantile(known, shares, method="nearest").tolist() if known.size else []


def _pair(low: float, high: float) -> tuple[float, float]:
    """A range that is not empty, rounded to the 7 digits of float32 unless it is very narrow."""
    ends = (low, high if high > low else low + max(1, abs(low)))
    short = [float(f"{end:.7g}") for end in ends]
    first, last = short if abs(short[1] - short[0]) > 1e-2 * abs(low) else map(float, ends)
    return first, last


def moments(
    images: Sequence[ImageSample], pixels: PixelFormat, inside: bool
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std of each channel, from 0 to 1. With `inside`, outliers are left out."""
    sums = np.zeros((3, pixels.channels))
    for image in images:
        bands = image.sample
        values = choose_bands(bands, pixels.bands, pixels.channels)
        counted = ~missing(bands, values)
        if inside and image.is_deep and pixels.value_range != WINDOW:
            low, high = pixels.limits
            slack = 1e-3 * (high - low)
            counted &= (values >= low - slack) & (values <= high + slack)
        with contextlib.suppress(Refused):  # one in other units is not trained on
            shares = to_levels(bands, pixels) / pixels.top
            sums += [(counted * shares**power).sum((0, 1)) for power in range(3)]
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    std = np.where(std < _LEAST_STD / 10, 1, np.maximum(std, _LEAST_STD))  # 1: a constant band
    return tuple(mean.round(5).tolist()), tuple(std.round(5).tolist())
