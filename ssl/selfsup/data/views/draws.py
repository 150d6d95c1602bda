"""The random parameters of views, drawn for a whole batch at once.

Every number is a hash of (seed, epoch, index, view, slot), so a sample's views do not depend on
its batch, worker or process. The distributions are those of torchvision's transforms.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from selfsup.data.views.view import View

# A view's parameters are one row of floats. These are its columns.
TOP, LEFT, HEIGHT, WIDTH, FLIP, VERTICAL_FLIP, ANGLE, GRAY, SIGMA, SOLARIZE = range(10)
AMOUNTS = 10  # four columns: the amount of each colour operation
ORDER = 14  # four columns: the operations in the order in which they run, or SKIP
COLUMNS = 18  # without colours, each band's gain follows, then whether each is dropped

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
SKIP = -1

_ATTEMPTS = 10  # to draw a crop that fits in the image, as in torchvision
_ORDERS = np.array(list(itertools.permutations(range(4))))
_STEP = np.uint64(0x9E3779B97F4A7C15)


def _split_mix(state: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Output number `counter` of the SplitMix64 generator that starts from `state`."""
    x = state + (counter + np.uint64(1)) * _STEP
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def view_keys(seed: int, epoch: int, indices: Sequence[int] | np.ndarray, views: int) -> np.ndarray:
    """(views, N) 64-bit seeds: one for each view of each sample."""
    key = np.zeros(1, np.uint64)
    for number in (seed, epoch):
        key = _split_mix(key, np.array([int(number) % 2**64], np.uint64))
    samples = _split_mix(key, np.asarray(indices).astype(np.uint64))
    return _split_mix(samples, np.arange(views, dtype=np.uint64)[:, None])


def dropped_bands(bands: int) -> int:
    """How many bands a view with band dropout loses: a quarter, and never the only one."""
    return min(bands - 1, max(1, bands // 4))


class Draws:
    """The parameters of several views of a batch. Crops are placed once image sizes are known.

    `bands` is the number of channels if they are not colours, and else 0.
    """

    def __init__(self, views: Sequence[View], keys: np.ndarray, bands: int = 0) -> None:
        slots = np.arange(2 * _ATTEMPTS + 17 + 2 * bands, dtype=np.uint64)[:, None, None]
        uniform = (_split_mix(keys, slots) >> np.uint64(11)).view(np.int64) * 2.0**-53
        areas, shapes, rest = np.split(uniform, [_ATTEMPTS, 2 * _ATTEMPTS])
        self._place, amounts, others, (turn, quarter), of_bands = np.split(rest, [2, 6, 15, 17])
        flip, vertical_flip, angle, jitter, order, gray, blur, sigma, solarize = others

        def setting(name: str) -> np.ndarray:
            """A setting of each view, as (views, 1) or, for a tuple, (length, views, 1)."""
            return np.array([getattr(view, name) for view in views], float).T[..., None]

        self._ratios, self._stretch = setting("ratio"), setting("stretch") > 0
        area = _between(setting("scale"), areas)
        ratio = np.exp(_between(np.log(self._ratios), shapes))
        self._widths, self._heights = np.sqrt(area * ratio), np.sqrt(area / ratio)

        rows = self.parameters = np.empty((*keys.shape, COLUMNS + 2 * bands), np.float32)
        rows[..., FLIP] = flip < setting("flip")
        rows[..., VERTICAL_FLIP] = vertical_flip < setting("vertical_flip")
        rows[..., ANGLE] = (2 * angle - 1) * setting("rotate")
        rows[..., ANGLE] += np.where(turn < setting("quarter_turns"), 90 * np.floor(4 * quarter), 0)
        rows[..., GRAY] = gray < setting("gray_prob")
        rows[..., SIGMA] = (blur < setting("blur_prob")) * _between(setting("blur_sigma"), sigma)
        rows[..., SOLARIZE] = solarize < setting("solarize_prob")
        strengths = setting("jitter")
        if bands:
            gains, priorities = np.moveaxis(of_bands.reshape(2, bands, *keys.shape), 1, -1)
            strengths[SATURATION], strengths[HUE] = setting("gain") if bands > 1 else 0, 0
            rows[..., COLUMNS:-bands] = 1 + (2 * gains - 1) * strengths[SATURATION, ..., None]
            drawn = priorities.argsort().argsort() < dropped_bands(bands)
            rows[..., -bands:] = drawn & (gray < setting("dropout"))[..., None]
        low, high = np.maximum(1 - strengths, 0), 1 + strengths
        low[HUE], high[HUE] = -strengths[HUE], strengths[HUE]
        rows[..., AMOUNTS:ORDER] = np.moveaxis(_between((low, high), amounts), 0, -1)
        operations = _ORDERS[(order * len(_ORDERS)).astype(np.intp)]
        used = strengths[operations, np.arange(len(views))[:, None, None], 0] > 0
        used &= (jitter < setting("jitter_prob"))[..., None]
        rows[..., ORDER:COLUMNS] = np.where(used, operations, SKIP)

    def rows(self, samples: slice, heights: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """(views, n, COLUMNS) parameters of these samples, whose images have these sizes."""
        side = np.sqrt(heights * widths)
        tall, wide = (np.where(self._stretch, own, side) for own in (heights, widths))
        tried_heights = np.rint(self._heights[..., samples] * tall)
        tried_widths = np.rint(self._widths[..., samples] * wide)
        fits = (tried_heights <= heights) & (tried_widths <= widths)
        fits &= tried_heights * tried_widths > 0
        first = (fits.argmax(0), *np.indices(fits.shape[1:], sparse=True))
        height, width, found = tried_heights[first], tried_widths[first], fits[first]
        down, across = self._place[..., samples]
        top, left = down * (heights - height + 1), across * (widths - width + 1)
        if not found.all():  # fall back to the largest central crop with an allowed ratio
            narrowest, widest = self._ratios * (wide / tall)
            height = np.where(found, height, np.clip(np.rint(widths / narrowest), 1, heights))
            width = np.where(found, width, np.clip(np.rint(heights * widest), 1, widths))
            top = np.where(found, top, (heights - height) / 2)
            left = np.where(found, left, (widths - width) / 2)
        rows = self.parameters[:, samples]
        rows[..., TOP], rows[..., LEFT] = np.floor(top), np.floor(left)
        rows[..., HEIGHT], rows[..., WIDTH] = height, width
        return rows


def _between(limits: Sequence[np.ndarray] | np.ndarray, share: np.ndarray) -> np.ndarray:
    low, high = limits
    return low + (high - low) * share
