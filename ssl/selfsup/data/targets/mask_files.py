"""Mask files as the values that they hold, before those have a meaning."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from selfsup.data.pixels.decode import Source, opened
from selfsup.data.pixels.levels import missing
from selfsup.data.pixels.picture import Picture
from selfsup.data.pixels.raster import BANDS, SLICES, Bands, Raster, check_size, upright
from selfsup.errors import SelfsupError

COLOUR = 2**40  # A colour's value is this plus 0xRRGGBB. That of a grey is its brightness.
BLANK = -1  # The value of a pixel that is in no one-hot band, or is transparent beside black.
# A picture of many values, of mostly a few, of only one, and of exactly a few.
PHOTOGRAPH, SMOOTHED, PLAIN, DRAWN = range(4)

_JPEG_TINT = 16
_MOST_JUDGED = 2**25  # pixels


class Files(Protocol):
    """The part of an `ImageSet` that masks need."""

    max_pixels: int

    def __len__(self) -> int: ...
    def path(self, index: int) -> str: ...
    def size(self, index: int) -> tuple[int, int]: ...
    def source(self, index: int) -> Source | None: ...


class Stored(NamedTuple):
    """One of a set's images or masks. A mask of a stack is page `page` of `pages`."""

    files: Files
    row: int
    page: int = 0
    pages: int = 1

    @property
    def path(self) -> str:
        return self.files.path(self.row)

    @property
    def size(self) -> tuple[int, int]:
        return self.files.size(self.row)


class Coding(NamedTuple):
    """How all masks of a set store their values.

    Attributes:
        indexed: In a file with a palette, the index is the value, and not its colour.
        one_hot: There is a band for each value.
        clear: Transparent pixels are BLANK, because black is painted too. Otherwise they are 0.
    """

    indexed: bool = True
    one_hot: bool = False
    clear: bool = False


class Runs(NamedTuple):
    """A mask as its runs of equal pixels, which are far fewer than the pixels.

    Attributes:
        pixels: (runs, bands), as the file has them.
        no_data: Which runs the file marks as not measured.
        palette: (256, 3), if `pixels` are indices into one.
        lossy: Compression has changed the values.
    """

    path: str
    shape: tuple[int, ...]
    pixels: np.ndarray
    lengths: np.ndarray
    no_data: np.ndarray
    alpha: bool
    palette: np.ndarray | None
    lossy: bool

    def values(self, coding: Coding) -> np.ndarray:
        """One number for each run."""
        pixels = self.pixels
        if self.palette is not None and not coding.indexed:
            pixels = self.palette[pixels[:, 0]]
        marked = (pixels != 0) & ~self.no_data[:, None]
        if coding.one_hot and marked.sum(1).max() <= 1:
            return np.where(marked.any(1), marked.argmax(1), BLANK).astype(float)
        paint = (pixels[:, :-1] if self.alpha else pixels).astype(float)
        if self.lossy:
            is_grey = np.ptp(paint, axis=1, keepdims=True) <= _JPEG_TINT
            paint = np.where(is_grey, paint[:, :1], paint)
        if paint.shape[1] == 3 and not coding.one_hot and not (paint > 255).any():
            values = colour_values(paint)
        elif not coding.one_hot and not (np.ptp(paint, axis=1) > 0).any():
            values = paint[:, 0].round(6)
        else:
            raise SelfsupError(
                f"{self.path} has {pixels.shape[1]} bands or pages, and a pixel is marked in "
                "several. Save one value for each class. If they are the slices of a stack, the "
                "image needs as many, and data.pages=slices."
            )
        return np.where(marked[:, -1], values, BLANK * coding.clear) if self.alpha else values


def colour_values(colours: np.ndarray) -> np.ndarray:
    """The value of each row of red, green and blue."""
    packed = COLOUR + colours @ np.array([65536.0, 256, 1])
    return np.where(np.ptp(colours, axis=1) > 0, packed, colours[:, 0])


def read_runs(mask: Stored, most_rows: int = 2**31) -> Runs:
    with opened(mask.files.source(mask.row) or b"", mask.path, keep=mask.pages > 1) as raster:
        check_size(raster.width, raster.height, mask.files.max_pixels, raster.bands)
        bands, palette = _bands(raster, mask)
        lossy = isinstance(raster, Picture) and raster.image.format == "JPEG"
    values = np.ascontiguousarray(bands.values[:: len(bands.values) // most_rows + 1])
    flat = values.reshape(-1, values.shape[2])
    bits = flat.view(f"u{flat.itemsize}")  # so that NaN equals NaN
    changes = np.ones(len(flat), bool)
    changes[1:] = bits[1:, 0] != bits[:-1, 0]
    for band in bits.T[1:]:
        changes[1:] |= band[1:] != band[:-1]
    starts = np.flatnonzero(changes)
    pixels, lengths = flat[starts], np.diff(starts, append=len(flat))
    shape, no_data = values.shape[:2], np.asarray(missing(bands, pixels).all(1))
    return Runs(mask.path, shape, pixels, lengths, no_data, bands.alpha, palette, lossy)


def _bands(raster: Raster, mask: Stored) -> tuple[Bands, np.ndarray | None]:
    """The pixels, and their palette. Beside a single image, a mask's pages are its bands."""
    pages = raster.count(SLICES)
    if raster.others:
        raise SelfsupError("Its pages differ in kind, or have 1 bit or a palette. Use 8-bit grey.")
    if mask.pages not in (1, pages):
        raise SelfsupError(
            f"It has {pages} page(s), and its image has {mask.pages}. If the image's pages are "
            "bands of one picture, state data.pages=bands."
        )
    if not isinstance(raster, Picture) or raster.is_deep or len(raster.image.getbands()) > 1:
        return raster.read_as(SLICES if mask.pages > 1 else BANDS, mask.page), None
    # A viewer would show a palette's colours, and white behind a transparent value.
    image = raster.image.convert("L") if raster.image.mode == "1" else raster.image
    bands = Bands(upright(np.atleast_3d(np.asarray(image)), raster.orientation))
    colours = np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)
    return bands, colours if image.mode == "P" else None


def mask_likeness(files: Files, row: int) -> int:
    """How much a file looks like a mask, from PHOTOGRAPH up to DRAWN."""
    try:
        with opened(files.source(row) or b"") as raster:
            pages, is_huge = raster.count(SLICES), raster.width * raster.height > _MOST_JUDGED
        if is_huge:
            return SMOOTHED
        runs = read_runs(Stored(files, row, pages // 2, pages), most_rows=256)
    except SelfsupError:
        return SMOOTHED  # its name is all that is known
    every = slice(None, None, len(runs.lengths) // 4096 + 1)
    kinds = np.unique(np.nan_to_num(runs.pixels[every]), axis=0, return_inverse=True)[1]
    counts = np.bincount(kinds.ravel(), runs.lengths[every])
    if len(counts) <= 32 and not runs.lossy:
        return DRAWN if len(counts) > 1 else PLAIN
    return SMOOTHED if np.sort(counts)[-64:].sum() >= 0.8 * counts.sum() else PHOTOGRAPH
