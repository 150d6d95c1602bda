"""The compiled routine that turns a decoded image and a row of parameters into a view.

A view is held as *strips* of 16 rows, transposed: one vector has one channel of one column.
Filters along the rows and colour operations then work on whole vectors with the channels apart,
and filters down the columns do so before and after the transposition. Values stay floats from
the first step to the last, in buffers small enough for the CPU's caches.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import types

from selfsup.data.views import draws
from selfsup.data.views.colour import adjust, band_sum, gray_sum, scale_band
from selfsup.data.views.filters import (
    BLOCK,
    HEADER,
    blur_table,
    combine,
    filter_strip,
    resize_table,
    store_block,
    turn,
    unpack,
)
from selfsup.data.views.simd import (
    LANES,
    address,
    advance,
    if_less,
    inner,
    jit,
    load,
    prefetch,
    splat,
    store,
    transpose,
)


@inner
def _whole_blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK * BLOCK


@inner
def _resize_strip(
    crop: Any, step: int, length: int, down: Any, rows: int, pitch: int, lines: Any, columns: Any
) -> None:
    """Filter `rows` rows out of the crop, and leave them in `columns` as a strip."""
    for row in range(rows):
        first, taps, weights = unpack(crop, step, advance(down, row * pitch))
        line, ahead = advance(lines, row * length), (taps + 6) * step
        for at in range(0, length, BLOCK):
            prefetch(first, ahead + at)
            prefetch(first, ahead + step + at)
            store_block(line, at, combine(advance(first, at), step, taps, weights))
    turn(lines, length, columns, np.int64(LANES), length, np.bool_(True))


@inner
def _rotate(
    source: Any, target: Any, size: int, step: int, strip_length: int, degrees: float
) -> None:
    """Rotate strips anticlockwise, taking the nearest pixel, with black outside."""
    cos, sin = math.cos(degrees * math.pi / 180.0), math.sin(degrees * math.pi / 180.0)
    centre = (size - 1) / 2.0
    for y in range(size):
        for x in range(size):
            from_x = math.floor(cos * (x - centre) - sin * (y - centre) + centre + 0.5)
            from_y = math.floor(sin * (x - centre) + cos * (y - centre) + centre + 0.5)
            inside = 0 <= from_x < size and 0 <= from_y < size
            at = y // LANES * strip_length + x * step + y % LANES
            origin = from_y // LANES * strip_length + from_x * step + from_y % LANES
            for channel in range(0, step, LANES):
                target[at + channel] = source[origin + channel] if inside else 0.0


@inner
def _mirror_diagonally(source: Any, target: Any, size: int, step: int, strip_length: int) -> None:
    """Swap the rows and columns of strips. `size` is a multiple of 16."""
    for x in range(0, size, LANES):
        for y in range(0, size, LANES):
            origin, at = y // LANES * strip_length + x * step, x // LANES * strip_length + y * step
            for channel in range(0, step, LANES):
                transpose(
                    advance(source, origin + channel), step, advance(target, at + channel), step
                )


@inner
def _to_level(value: Any, threshold: Any, unit: Any, top: Any) -> Any:
    """Solarise from `threshold` up, and add the half that makes `store` round to nearest."""
    return if_less(value, threshold, value * unit + splat(0.5), top - value * unit)


@inner
def _write_row(
    lines: Any, step: int, entry: Any, out: Any, length: int, threshold: Any, unit: float
) -> None:
    scale, top = splat(unit), splat(255.0 * unit + 0.5)
    first, taps, weights = unpack(lines, step, entry)
    for at in range(0, length, BLOCK):
        a, b, c = combine(advance(first, at), step, taps, weights)
        a, b = _to_level(a, threshold, scale, top), _to_level(b, threshold, scale, top)
        store_block(out, at, (a, b, _to_level(c, threshold, scale, top)))


@inner
def _write_rows(
    lines: Any, step: int, rows: int, out: Any, length: int, threshold: Any, unit: float
) -> None:
    scale, top = splat(unit), splat(255.0 * unit + 0.5)
    for row in range(rows):
        for at in range(0, length, LANES):
            value = load(lines, row * step + at)
            store(out, row * length + at, _to_level(value, threshold, scale, top))


@inner
def _change_colours(
    strip: Any, size: int, row: Any, begin: int, end: int, late: bool, mean: float
) -> None:
    for turn_number in range(begin, end):
        operation = int(row[draws.ORDER + turn_number])
        if operation != draws.SKIP:
            adjust(strip, size, operation, np.float64(row[draws.AMOUNTS + operation]), mean)
    if late and row[draws.GRAY] != 0:
        adjust(strip, size, np.int64(draws.SATURATION), 0.0, 0.0)


@inner
def _change_bands(
    strip: Any, size: int, channels: int, row: Any, begin: int, end: int, sums: Any
) -> None:
    step = channels * LANES
    for channel in range(channels):
        band = advance(strip, channel * LANES)
        if row[draws.COLUMNS + channels + channel] != 0:  # dropped
            scale_band(band, size, step, 0.0, 0.0)
            continue
        for turn_number in range(begin, end):
            operation = int(row[draws.ORDER + turn_number])
            if operation != draws.SKIP:
                own = operation == draws.SATURATION  # which stands for each band's own gain
                amount = np.float64(
                    row[draws.COLUMNS + channel if own else draws.AMOUNTS + operation]
                )
                mean = sums[channel] / (size * size) if operation == draws.CONTRAST else 0.0
                scale_band(band, size, step, amount, (1.0 - amount) * mean)


@inner
def _view(
    crop: Any,
    step: int,
    row: Any,
    out: Any,
    size: int,
    channels: int,
    colour: bool,
    cubic: bool,
    unit: float,
    scratch: Any,
    pitch: int,
) -> None:
    """Make one view. May read up to BLOCK levels past `crop`, and write as many past `out`."""
    height, width = int(row[draws.HEIGHT]), int(row[draws.WIDTH])
    crop_length, length = _whole_blocks(channels * width), _whole_blocks(channels * size)
    strip_length, strips = LANES * length, (size + LANES - 1) // LANES
    # `scratch_size` adds up the same buffers.
    work = scratch
    lines = advance(work, strips * strip_length)
    columns = advance(lines, LANES * crop_length)
    spare = advance(columns, LANES * (crop_length if crop_length > length else length))
    down = advance(spare, strips * strip_length)
    across = advance(down, size * pitch)
    sums = advance(across, size * pitch)

    # A quarter turn is a flip and then a mirroring along the diagonal.
    degrees = np.float64(row[draws.ANGLE])
    quarters = int(degrees / 90.0) % 4 if degrees % 90.0 == 0 and size % LANES == 0 else -1
    upended = (row[draws.VERTICAL_FLIP] != 0) != (quarters >= 2)
    mirrored = (row[draws.FLIP] != 0) != (1 <= quarters <= 2)
    resize_table(down, pitch, height, size, upended, cubic, unit)
    resize_table(across, pitch, width, size, mirrored, cubic, 1.0)
    rotates = degrees != 0 and quarters != 0 and quarters != 2
    for strip in range(strips):
        rows = size - strip * LANES if strip == strips - 1 else LANES
        table = advance(down, strip * LANES * pitch)
        _resize_strip(crop, step, crop_length, table, rows, pitch, lines, columns)
        target = advance(spare if rotates else work, strip * strip_length)
        filter_strip(columns, target, size, channels, across, pitch)
        if cubic:  # it overshoots at edges, and this clamps
            scale_band(target, size * channels, np.int64(LANES), 1.0, 0.0)
    if rotates and quarters > 0:
        _mirror_diagonally(spare, work, size, channels * LANES, strip_length)
    elif rotates:
        _rotate(spare, work, size, channels * LANES, strip_length, degrees)

    # Contrast needs the mean of what the operations before it made, so they take a pass of
    # their own. The others run just before a strip is blurred.
    early, total = 0, 0.0
    while early < 4 and row[draws.ORDER + early] != draws.CONTRAST:
        early += 1
    for channel in range(channels):
        sums[channel] = 0.0
    threshold = splat(127.5 if row[draws.SOLARIZE] != 0 else 256.0)
    blurs = row[draws.SIGMA] != 0
    if blurs:
        blur_table(across, pitch, size, np.float64(row[draws.SIGMA]), columns)
    for late in range(0 if early < 4 else 1, 2):
        begin, end = (early % 4, 4) if late else (0, early)
        mean = total / (size * size)
        for strip in range(strips):
            target = advance(work, strip * strip_length)
            rows = size - strip * LANES if strip == strips - 1 else LANES
            if colour:
                _change_colours(target, size, row, begin, end, late == 1, mean)
            else:
                _change_bands(target, size, channels, row, begin, end, sums)
            if late and not blurs:
                turn(target, np.int64(LANES), columns, length, length, np.bool_(False))
                line = advance(out, strip * LANES * channels * size)
                _write_rows(columns, length, rows, line, channels * size, threshold, unit)
            elif late:
                filter_strip(target, columns, size, channels, across, pitch)
                turn(columns, np.int64(LANES), target, length, length, np.bool_(False))
            elif colour:
                total += gray_sum(target, size, rows, columns)
            else:
                for channel in range(channels):
                    band = advance(target, channel * LANES)
                    sums[channel] += band_sum(band, size, channels * LANES, rows, columns)

    for y in range(size if blurs else 0):
        entry, line = advance(across, y * pitch), advance(out, channels * size * y)
        _write_row(work, length, entry, line, channels * size, threshold, unit)


def table_pitch(longest_side: int, size: int, sigma: float) -> int:
    """The floats that an entry of any filter table of such a view can need."""
    resize = 4 * max(1, math.ceil(longest_side / size)) + 1
    return HEADER + max(resize, 2 * min(math.ceil(3 * sigma) + 1, size) + 1)


def scratch_size(width: int, size: int, channels: int, pitch: int) -> int:
    """The floats that `_view` needs for an image of this width."""
    length, longest = (channels * side + BLOCK for side in (size, max(width, size)))
    return 2 * (size + LANES) * length + 2 * LANES * longest + 2 * size * pitch + channels


@functools.cache
def compiled(top: int = 255) -> Callable[..., int]:
    """`render(images, rows, out, size, cubic, scratch, pitch, corner)` for levels up to `top`.

    `out` is flat, with BLOCK spare levels. `corner` has room for one image and BLOCK more. Rows
    with more than COLUMNS parameters are those of bands.
    """
    # numba notices edits to this file only, but it also keys its cache by closure variables.
    folder = Path(__file__).parent
    sources = (folder / f"{name}.py" for name in ("simd", "filters", "colour", "draws"))
    revision = zlib.crc32(b"".join(source.read_bytes() for source in sources))
    unit = top / 255

    def render(
        images: Any,
        rows: Any,
        out: Any,
        size: int,
        cubic: bool,
        scratch: Any,
        pitch: int,
        corner: Any,
    ) -> int:
        count, height, width, channels = images.shape
        step, colour = channels * width, rows.shape[1] == draws.COLUMNS
        for number in range(count):
            row = advance(address(rows), number * rows.shape[1])
            start = (number * height + int(row[draws.TOP])) * step + channels * int(row[draws.LEFT])
            span = (int(row[draws.HEIGHT]) - 1) * step + channels * int(row[draws.WIDTH])
            crop = advance(address(images), start)
            if start + span + BLOCK > count * height * step:  # vectors would leave the array
                copy = address(corner)
                for at in range(span):
                    copy[at] = crop[at]
                crop = copy
            target = advance(address(out), number * channels * size * size)
            _view(
                crop,
                step,
                row,
                target,
                size,
                channels,
                colour,
                cubic,
                unit,
                address(scratch),
                pitch,
            )
        return revision

    level = types.uint8 if top == 255 else types.uint16
    pixels = types.Array(level, 4, "C", readonly=True)
    floats, flat, whole = types.float32, level[::1], types.int64
    signature = whole(pixels, floats[:, ::1], flat, whole, types.boolean, floats[::1], whole, flat)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return jit(signature, cache=True, **options)(render)
    except (RuntimeError, OSError):  # there is no folder that the cache can be written to
        return jit(signature, **options)(render)
