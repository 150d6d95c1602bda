"""The interface of the image file readers, what they share, and the reader of .npy files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

Box = tuple[slice, slice]  # rows and columns, as stored
WHOLE: Box = (slice(None), slice(None))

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
    """

    values: np.ndarray
    alpha: bool = False
    nodata: float | None = None
    window: tuple[float, float] | None = None


class Raster:
    """An open file, of which only the header has been read.

    Attributes:
        height, width: As stored, before `orientation` (EXIF's 1 to 8) is applied.
        frames: How many images of this size it holds: slices, time points or pages.
        others: How many further images it holds that are not read.
        in_parts: Whether a box costs less to read than the whole.
        is_plain: Whether it is surely 8-bit grey or colour, with at most transparency besides.
    """

    height: int
    width: int
    frames = 1
    others = 0
    orientation = 1
    in_parts = False

    @property
    def is_plain(self) -> bool:
        return False

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        raise NotImplementedError

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) when upright."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise Refused(
            f"{width:,} x {height:,} pixels exceed the limit of {max_pixels:,} (data.max_pixels). "
            "data.tile cuts a large scene into tiles"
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


def count_frames(shape: tuple[int, ...], axes: str) -> int:
    return int(np.prod([length for length, axis in zip(shape, axes) if axis == "I"]))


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
        self._axes = name_axes(shape)
        self._array = mapped(file, dtype, file.tell(), shape, "F" if fortran else "C")
        self.height, self.width = (shape[self._axes.index(axis)] for axis in "YX")
        self.frames = count_frames(shape, self._axes)

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        return Bands(select(self._array, self._axes, frame, box))
