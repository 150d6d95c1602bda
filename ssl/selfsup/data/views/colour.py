"""Compiled operations on a strip's colours, with torchvision's meaning, or on its bands.

Values run from 0 to 255 at any depth.
"""

from __future__ import annotations

from typing import Any

from selfsup.data.views.draws import CONTRAST, HUE, SATURATION
from selfsup.data.views.filters import BLOCK, store_block
from selfsup.data.views.simd import (
    LANES,
    clamp,
    distance,
    if_less,
    inner,
    load,
    maximum,
    minimum,
    splat,
    store,
)


@inner
def _gray(red: Any, green: Any, blue: Any) -> Any:
    return red * splat(0.299) + green * splat(0.587) + blue * splat(0.114)


@inner
def _turn_hue(red: Any, green: Any, blue: Any, sixths: Any) -> Any:
    """Convert to HSV, shift the hue, and convert back. Using hue x chroma saves a division."""
    high, low = maximum(maximum(red, green), blue), minimum(minimum(red, green), blue)
    chroma = high - low
    two = chroma + chroma
    three, four = two + chroma, two + two
    hue = if_less(green, high, four + red - green, two + blue - red)
    hue = if_less(red, high, hue, green - blue) + sixths * chroma
    hue = if_less(hue, four + chroma, hue, hue - (four + two))  # from -1 to 5 sixths of a turn
    return (
        low + clamp(distance(hue, three) - chroma, chroma),
        low + clamp(two - distance(hue, two), chroma),
        low + clamp(maximum(two - distance(hue, four), splat(0.0) - hue), chroma),
    )


@inner
def adjust(strip: Any, size: int, operation: int, amount: float, mean: float) -> None:
    """Run one operation in place. `mean` is the whole view's mean gray, which contrast needs."""
    factor, rest = splat(amount), splat(1.0 - amount)
    sixths = splat(6.0 * (amount + 1.0 if amount < 0.0 else amount))
    level = splat((1.0 - amount) * mean if operation == CONTRAST else 0.0)
    for at in range(0, size * BLOCK, BLOCK):
        red, green, blue = load(strip, at), load(strip, at + LANES), load(strip, at + 2 * LANES)
        if operation != HUE:
            base = rest * _gray(red, green, blue) if operation == SATURATION else level
            block = (
                clamp(red * factor + base, 255.0),
                clamp(green * factor + base, 255.0),
                clamp(blue * factor + base, 255.0),
            )
        else:
            block = _turn_hue(red, green, blue, sixths)
        store_block(strip, at, block)


@inner
def gray_sum(strip: Any, size: int, rows: int, scratch: Any) -> float:
    """The sum of the gray values in the first `rows` rows of a strip."""
    sums = splat(0.0)
    for at in range(0, size * BLOCK, BLOCK):
        sums = sums + _gray(load(strip, at), load(strip, at + LANES), load(strip, at + 2 * LANES))
    store(scratch, 0, sums)
    total = 0.0
    for row in range(rows):
        total += scratch[row]
    return total


@inner
def scale_band(band: Any, size: int, step: int, factor: float, level: float) -> None:
    """Multiply and shift one band of a strip, whose vectors lie `step` apart."""
    for at in range(0, size * step, step):
        store(band, at, clamp(load(band, at) * splat(factor) + splat(level), 255.0))


@inner
def band_sum(band: Any, size: int, step: int, rows: int, scratch: Any) -> float:
    """The sum of one band in the first `rows` rows of a strip."""
    sums = splat(0.0)
    for at in range(0, size * step, step):
        sums = sums + load(band, at)
    store(scratch, 0, sums)
    total = 0.0
    for row in range(rows):
        total += scratch[row]
    return total
