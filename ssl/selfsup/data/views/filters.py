"""Compiled one-dimensional filters. Resizing and blurring differ only in their tables.

A table has one entry of `pitch` floats for each output position: the first input position that
it reads, how many it reads, and their weights.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from selfsup.data.views.simd import LANES, advance, inner, load, splat, store, transpose

HEADER = 2
BLOCK = 3 * LANES  # filters work on three vectors at a time


@inner
def resize_table(
    table: Any, pitch: int, source: int, size: int, flip: bool, cubic: bool, unit: float
) -> None:
    """Pillow's antialiased weights from `source` positions to `size`, divided by `unit`."""
    scale = source / size
    narrowing = 1.0 / scale if scale > 1.0 else 1.0
    support = (2.0 if cubic else 1.0) / narrowing
    for position in range(size):
        entry = advance(table, pitch * (size - 1 - position if flip else position))
        centre = (position + 0.5) * scale
        first, end = int(centre - support + 0.5), int(centre + support + 0.5)
        first = first if first > 0 else 0
        taps = (end if end < source else source) - first
        total = 0.0
        for tap in range(taps):
            x = abs((first + tap + 0.5 - centre) * narrowing)
            if not cubic:
                weight = 1.0 - x
            elif x < 1.0:
                weight = (1.5 * x - 2.5) * x * x + 1.0
            else:
                weight = ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0
            entry[HEADER + tap] = weight
            total += weight
        for tap in range(taps):
            entry[HEADER + tap] /= total * unit
        entry[0], entry[1] = first, taps


@inner
def blur_table(table: Any, pitch: int, size: int, sigma: float, bell: Any) -> None:
    """A Gaussian cut at three sigma, reflected at the edges. `bell` is scratch."""
    radius = math.ceil(3.0 * sigma)
    radius = radius if radius < size else size - 1
    bell[0] = total = 1.0
    for offset in range(1, radius + 1):
        bell[offset] = math.exp(-0.5 * offset * offset / (sigma * sigma))
        total += 2.0 * bell[offset]
    for offset in range(radius + 1):
        bell[offset] /= total
    for position in range(size):
        entry = advance(table, pitch * position)
        first = position - radius if position > radius else 0
        last = position + radius if position + radius < size else size - 1
        entry[0], entry[1] = first, last - first + 1
        for at in range(first, last + 1):
            weight = bell[abs(at - position)]
            if at > 0 and position + at <= radius:
                weight += bell[position + at]
            if at < size - 1 and 2 * (size - 1) - position - at <= radius:
                weight += bell[2 * (size - 1) - position - at]
            entry[HEADER + at - first] = weight


@inner
def combine(source: Any, step: int, taps: int, weights: Any) -> Any:
    """Three vectors: the weighted sum of `taps` blocks that lie `step` apart."""
    a = b = c = splat(0.0)
    for tap in range(taps):
        weight, at = splat(weights[tap]), tap * step
        a = a + weight * load(source, at)
        b = b + weight * load(source, at + LANES)
        c = c + weight * load(source, at + 2 * LANES)
    return a, b, c


@inner
def unpack(source: Any, step: int, entry: Any) -> Any:
    """Where an entry starts in `source`, its number of taps, and their weights."""
    return advance(source, int(entry[0]) * step), int(entry[1]), advance(entry, HEADER)


@inner
def store_block(target: Any, at: int, block: Any) -> None:
    store(target, at, block[0])
    store(target, at + LANES, block[1])
    store(target, at + 2 * LANES, block[2])


@inner
def filter_strip(
    source: Any, target: Any, size: int, channels: int, table: Any, pitch: int
) -> None:
    """Filter a strip from left to right."""
    if channels == 3:
        for x in range(size):
            first, taps, weights = unpack(source, np.int64(BLOCK), advance(table, x * pitch))
            store_block(target, x * BLOCK, combine(first, BLOCK, taps, weights))
        return
    step = channels * LANES
    for x in range(size):
        first, taps, weights = unpack(source, step, advance(table, x * pitch))
        # Four channels at a time, because independent sums run in parallel in the CPU.
        for channel in range(0, step - 3 * LANES, 4 * LANES):
            a = b = c = d = splat(0.0)
            for tap in range(taps):
                weight, at = splat(weights[tap]), channel + tap * step
                a, b = a + weight * load(first, at), b + weight * load(first, at + LANES)
                c = c + weight * load(first, at + 2 * LANES)
                d = d + weight * load(first, at + BLOCK)
            store_block(target, x * step + channel, (a, b, c))
            store(target, x * step + channel + BLOCK, d)
        for channel in range(channels // 4 * 4 * LANES, step, LANES):
            total = splat(0.0)
            for tap in range(taps):
                total = total + splat(weights[tap]) * load(first, channel + tap * step)
            store(target, x * step + channel, total)


@inner
def turn(
    source: Any, source_step: int, target: Any, target_step: int, length: int, to_strip: bool
) -> None:
    """Transpose 16 rows of `length` floats into a strip, or back."""
    for at in range(0, length, LANES):
        source_at, target_at = (at, at * LANES) if to_strip else (at * LANES, at)
        transpose(advance(source, source_at), source_step, advance(target, target_at), target_step)
