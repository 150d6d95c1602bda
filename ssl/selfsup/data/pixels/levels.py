"""Converts a file's values to levels: the uint8 or uint16 numbers of a PixelFormat."""

from __future__ import annotations

import numpy as np
from PIL import Image

from selfsup.data.pixels.picture import to_rgb
from selfsup.data.pixels.raster import Bands, Refused
from selfsup.storage.pixel_format import WINDOW, PixelFormat

_MAP_NODATA = -9999  # maps often use this, or the largest floats, for "no data" without a tag
_OTHER_UNITS = 100  # values this many times too large or too small are not just bright or dark


def missing(bands: Bands, values: np.ndarray) -> np.ndarray:
    """A mask of the `values`, which are taken from `bands`, that stand for "no data"."""
    marked = np.zeros(values.shape, bool) if bands.nodata is None else values == bands.nodata
    if values.dtype.kind == "f":
        marked |= ~(np.abs(values) <= min(1e38, float(np.finfo(values.dtype).max)))
    if values.dtype.kind != "u" and values.itemsize > 1:
        marked |= values == _MAP_NODATA
    return marked


def to_levels(bands: Bands, pixels: PixelFormat) -> np.ndarray:
    """(H, W, channels) levels. What is outside the range is clipped, and no data is level 0."""
    if pixels.is_rgb:
        return to_picture(bands)
    values = choose_bands(bands, pixels.bands, pixels.channels)
    refuse_blank(bands)
    limits = pixels.limits
    if pixels.value_range == WINDOW:
        limits = _own_limits(bands, values)
    elif pixels.dtype != "uint8" and values.dtype == np.uint8:  # 8 bits span the whole range
        limits = np.array([0, 255])
    elif pixels.dtype == "uint8" and values.dtype != np.uint8:
        raise Refused(f"its values are {values.dtype}, and the model takes {pixels}")
    elif values.dtype.name != pixels.dtype:
        _refuse_other_units(values[~missing(bands, values)], pixels)
    whole = values.dtype == pixels.level_type and np.equal(limits.T, (0, pixels.top)).all()
    if whole and not bands.nodata:
        return np.ascontiguousarray(values)
    return _scaled(bands, values, limits, pixels.level_type)


def refuse_blank(bands: Bands) -> None:
    """An image without data would be all black, and get a confident answer."""
    rows = (missing(bands, row).all() for row in bands.values)
    if not bands.may_be_blank and all(rows):
        raise Refused("it holds no data: all its values are NaN or a mark for no data")


def _refuse_other_units(known: np.ndarray, pixels: PixelFormat) -> None:
    """For values of another type than the format's, such as reflectance in place of counts."""
    sizes, top = np.abs(known.astype(np.float32)), np.abs(pixels.limits).max()
    are_shares = known.dtype.kind == "f" and 0 < sizes.max(initial=0) < min(10, top / _OTHER_UNITS)
    if are_shares or 2 * (sizes > _OTHER_UNITS * top).sum() > sizes.size:
        raise Refused(
            f"its {known.dtype} values, from {known.min():g} to {known.max():g}, are on another "
            f"scale than {pixels}. data.value_range states the range in the images' own units"
        )


def to_picture(bands: Bands) -> np.ndarray:
    """(H, W, 3) RGB bytes of the first bands. Deep values span their window, or their own range."""
    values = bands.values
    if bands.alpha and values.dtype == np.uint8:
        return to_rgb(Image.fromarray(values))
    values = values[..., : 3 if values.shape[2] >= 3 else 1]
    if values.dtype != np.uint8:
        refuse_blank(bands)
        values = _scaled(bands, values, _own_limits(bands, values), np.uint8)
    return np.ascontiguousarray(values) if values.shape[2] == 3 else values.repeat(3, axis=2)


def choose_bands(bands: Bands, chosen: tuple[int, ...] | None, channels: int) -> np.ndarray:
    """The `chosen` bands or else `channels` of them. Grey is converted to and from 3 bands."""
    values, count = bands.values, bands.values.shape[2]
    if chosen is None and bands.alpha and count != channels:
        values, count = values[..., :-1], count - 1
    if count == 1 and (channels == 3 if chosen is None else max(chosen) < 3):
        return values.repeat(channels, axis=2)
    if chosen is not None and max(chosen) < count:
        return values.take(chosen, axis=2)
    if chosen is not None:
        raise Refused(f"it has {count} band(s), and data.channels asks for band {max(chosen)}")
    if count == channels or ((count, channels) == (3, 1) and (values == values[..., :1]).all()):
        return values[..., :channels]
    raise Refused(f"it has {count} band(s), not {channels}. data.channels chooses among them")


def _own_limits(bands: Bands, values: np.ndarray) -> np.ndarray:
    if bands.window is not None:
        return np.array(bands.window)
    known = values[~missing(bands, values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 1.0)
    return np.array([low, high if high > low else low + 1])


def _scaled(bands: Bands, values: np.ndarray, limits: np.ndarray, kind: type) -> np.ndarray:
    top, (low, high) = np.iinfo(kind).max, limits
    exact = np.result_type(values.dtype, np.float32)
    # Scale flattened rows: numpy is slow when it broadcasts over a short last axis.
    offset, gain = (
        np.broadcast_to(each, values.shape[1:]).astype(exact).ravel()
        for each in (low, top / (high - low))
    )
    with np.errstate(over="ignore", invalid="ignore"):
        levels = values.reshape(len(values), -1) - offset
        levels *= gain
    levels = levels.reshape(values.shape)
    if bands.nodata is not None or values.dtype.kind != "u":
        levels[missing(bands, values)] = 0
    return np.rint(levels.clip(0, top, out=levels), out=levels).astype(kind)
