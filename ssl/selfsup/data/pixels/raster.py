"""The interface of the image file readers, what they share, and the reader of .npy files."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

Box = tuple[slice, slice]  # rows and columns, as stored
WHOLE: Box = (slice(None), slice(None))
BANDS, SLICES = "bands", "slices"  # what the pages of a file can be

_MOST_BANDS = 32  # an unnamed axis that is longer than this counts frames


class Refused(Exception):
    """The reason for an UnreadableImage, raised where the path is not known."""


@dataclass(frozen=True)
class Bands:
    """An image as its file holds it.

    Attributes:
        values: (H, W, bands), upright, of any real type.
        alpha: Whether the file calls the last band transparency.
        nodata: The value that the file states for "not measured".
        window: The (low, high) that the file asks viewers to show.
        may_be_blank: Whether it is in order to have no data at all, as for a tile of a scene.
    """

    values: np.ndarray
    alpha: bool = False
    nodata: float | None = None
    window: tuple[float, float] | None = None
    may_be_blank: bool = False


class Raster:
    """An open file, of which only the header has been read.

    Attributes:
        height, width: As stored, before `orientation` (EXIF's 1 to 8) is applied.
        bands: How many values a pixel has. It may be left at 1 where there are four at most.
        frames: How many images of this size it holds: slices, time points or pages.
        paged_bands: How many bands it has, if each is a page, and so might be a slice instead.
        others: How many further images it holds that are not read.
        in_parts: Whether a box costs less to read than the whole.
        is_plain: Whether it is surely 8-bit grey or colour, with at most transparency besides.
    """

    height: int
    width: int
    bands = frames = paged_bands = 1
    others = 0
    orientation = 1
    in_parts = is_plain = False

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        raise NotImplementedError

    def count(self, pages: str | None) -> int:
        """How many images it holds if its pages are BANDS, SLICES, or what the file says."""
        return 1 if pages == BANDS else self.frames * (self.paged_bands if pages else 1)

    def read_as(self, pages: str | None, image: int = 0, box: Box = WHOLE) -> Bands:
        """One of the `count(pages)` images."""
        if pages == BANDS and self.frames > 1:
            frames = [self.read(frame, box) for frame in range(self.frames)]
            return replace(frames[0], values=np.dstack([own.values for own in frames]), alpha=False)
        if pages == SLICES and self.paged_bands > 1:
            frame, band = divmod(image, self.paged_bands)
            whole = self.read(frame, box)
            return replace(whole, values=whole.values[..., [band]], alpha=False)
        return self.read(image, box)

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) when upright."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def _lay_out(self, shape: tuple[int, ...], axes: str) -> None:
        """Take the sizes from an array whose axes are named as in `name_axes`."""
        self._axes = axes
        self.height, self.width, self.bands, self.frames = (
            math.prod(length for length, own in zip(shape, axes) if own == axis) for axis in "YXCI"
        )
        self.paged_bands = self.bands if axes.endswith("CYX") else 1


def check_size(width: int, height: int, max_pixels: int, bands: int = 1) -> None:
    """A pixel counts once for every four of its bands."""
    if width * height * max(bands, 4) > 4 * max_pixels:
        raise Refused(
            f"{width:,} x {height:,} pixels{f' of {bands:,} bands' if bands > 4 else ''} exceed "
            f"the limit of {max_pixels:,} (data.max_pixels). data.tile cuts a scene into tiles"
        )


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """(H, W, bands) pixels that were stored in this EXIF orientation."""
    if orientation == 1:
        return pixels
    down = -1 if orientation in (3, 4, 6, 7) else 1
    across = -1 if orientation in (2, 3, 7, 8) else 1
    # View each pixel as one element: copying those is several times faster than copying bands.
    cells = np.ascontiguousarray(pixels).view(f"V{pixels.shape[2] * pixels.itemsize}")
    cells = cells[::down, ::across]
    return np.ascontiguousarray(cells.swapaxes(0, 1) if orientation > 4 else cells).view(
        pixels.dtype
    )


def name_axes(shape: tuple[int, ...]) -> str:
    """Y, X, C (bands) or I (frames) for each axis of a bare array. C is the shorter end axis."""
    if len(shape) < 2 or 0 in shape:
        raise Refused(f"an array of shape {shape} is not an image")
    if len(shape) == 2:
        return "YX"
    first, middle, last = shape[-3:]
    if last <= min(first, _MOST_BANDS) or first == middle != last:
        own = "YXC"
    else:
        own = "CYX" if first <= _MOST_BANDS else "IYX"
    return own.rjust(len(shape), "I")


def select(array: np.ndarray, axes: str, frame: int, box: Box) -> np.ndarray:
    """(h, w, bands) of an array with named axes, in the machine's byte order."""
    lengths = [length for length, axis in zip(array.shape, axes) if axis == "I"]
    places = iter(np.unravel_index(frame, lengths) if lengths else ())
    cuts = {"Y": box[0], "X": box[1], "C": slice(None)}
    part = array[tuple(next(places) if axis == "I" else cuts[axis] for axis in axes)]
    left = axes.replace("I", "")
    part = np.moveaxis(part, (left.index("Y"), left.index("X")), (0, 1))
    if part.dtype.kind not in "buif":
        raise Refused(f"its values are {part.dtype}, not real numbers")
    if part.dtype.kind == "b":
        part = part * np.uint8(255)
    return np.array(part.reshape(*part.shape[:2], -1), part.dtype.newbyteorder("="), order="C")


def mapped(file: Any, dtype: Any, offset: int, shape: tuple[int, ...], order: Any = "C") -> Any:
    """Map an uncompressed array in an open file or a BytesIO, without reading it."""
    if hasattr(file, "getvalue"):
        values = np.frombuffer(file.getvalue(), dtype, int(np.prod(shape)), offset)
        return values.reshape(shape, order=order)
    return np.memmap(file, dtype, "r", offset, shape, order)


class ArrayFile(Raster):
    """A .npy file."""

    in_parts = True

    def __init__(self, file: BinaryIO) -> None:
        npy = np.lib.format
        first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = header(file)
        if dtype.hasobject:
            raise Refused("it holds pickled objects, not an array of numbers")
        self._lay_out(shape, name_axes(shape))
        self._array = mapped(file, dtype, file.tell(), shape, "F" if fortran else "C")

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        return Bands(select(self._array, self._axes, frame, box))
