"""TIFF, GeoTIFF, OME-TIFF and slides, through tifffile."""

from __future__ import annotations

import itertools
import logging
from typing import Any, BinaryIO

import numpy as np

from selfsup.data.pixels.picture import Picture
from selfsup.data.pixels.raster import WHOLE, Bands, Box, Raster, mapped, name_axes, select, upright
from selfsup.errors import missing_extra

_ORIENTATION, _NODATA = 274, 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_JPEG = (7, 33003, 33005)
_ALPHAS = (1, 2)


def open_tiff(file: BinaryIO, name: str) -> Raster:
    """Pillow reads palette, CMYK and 1-bit files. Without the extra, it reads what else it can."""
    try:
        import tifffile
    except ImportError:
        return _by_pillow(file, "tifffile, which reads this kind of TIFF,")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we report what fails ourselves
    tiff = tifffile.TiffFile(file, name=name, _multifile=False)  # it knows NDPI by the name
    page: Any = tiff.pages.first
    is_direct = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
    is_direct |= page.photometric == _YCBCR and page.compression in _JPEG
    if not is_direct or np.min(page.bitspersample) < 8:
        picture = Picture(file)
        picture.others = len(tiff.series[0].pages) - 1
        return picture
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return _by_pillow(file, "imagecodecs, which this TIFF's compression needs,")
    return Tiff(file, tiff)


def _by_pillow(file: BinaryIO, missing: str) -> Picture:
    """Asks for the `missing` package if Pillow would lose pages, bands or bits."""
    try:
        picture = Picture(file)
    except OSError:
        raise missing_extra(missing, "tiff") from None
    image: Any = picture.image
    samples, bits = image.tag_v2.get(277, 1), max(image.tag_v2.get(258, (1,)))
    if image.is_animated or samples != len(image.getbands()) or (samples > 1 and bits > 8):
        raise missing_extra(missing, "tiff")
    return picture


class Tiff(Raster):
    """The first series of a file, at full resolution."""

    in_parts = True

    def __init__(self, file: BinaryIO, tiff: Any) -> None:
        self._file, self._order, self._series = file, tiff.byteorder, tiff.series[0]
        self._page = page = self._series.keyframe
        shape, axes = self._series.shape, self._series.axes
        if "Q" in axes and "S" not in axes:  # an array saved without names for its axes
            self._lay_out(shape, name_axes(shape))
        else:
            named = (a if a in "YX" else "C" if a in "CSE" else "I" for a in axes)
            self._lay_out(shape, "".join(named))
        self.paged_bands = 1 if "S" in axes else self.paged_bands  # the planes of one page
        self.is_plain = self._series.dtype == np.uint8 and self.bands in (1, 3)
        extras = ("Thumbnail", "Label", "Macro", "Map")
        self.others = sum(series.name not in extras for series in tiff.series[1:])
        turn = page.tags.valueof(_ORIENTATION, 1)
        self.orientation = int(turn) if turn in range(1, 9) else 1

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        series, page = self._series, self._page
        if series.dataoffset is not None:
            dtype = series.dtype.newbyteorder(self._order)
            whole = mapped(self._file, dtype, series.dataoffset, series.shape)
            values = select(whole, self._axes, frame, box)
        elif (self.frames > 1 or box != WHOLE) and self._pages_are_planes():
            values = self._from_pages(frame, box)
        else:
            values = select(series.asarray(maxworkers=1), self._axes, frame, box)
        if page.photometric == _WHITE_IS_ZERO and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHAS
        nodata = (
            float(page.tags.valueof(_NODATA).replace(",", ".")) if _NODATA in page.tags else None
        )
        return Bands(upright(values, self.orientation), alpha and values.shape[2] in (2, 4), nodata)

    def _pages_are_planes(self) -> bool:
        """Whether each page holds exactly the last axes of the series."""
        own = self._page.axes.replace("S", "C")
        return self._axes.endswith(own) and self._series.shape[-len(own) :] == self._page.shape

    def _from_pages(self, frame: int, box: Box) -> np.ndarray:
        leading = len(self._axes) - len(self._page.axes)
        numbers = np.arange(len(self._series.pages)).reshape(*self._series.shape[:leading], 1, 1)
        chosen = select(numbers, self._axes[:leading] + "YX", frame, WHOLE).ravel().tolist()
        return np.concatenate([self._cut(self._series.pages[n], box) for n in chosen], axis=2)

    def _cut(self, page: Any, box: Box) -> np.ndarray:
        """Decode only the tiles or strips of a page that the box touches."""
        key, header = self._page, self._page.jpegheader  # NDPI's tiles share one JPEG header
        planes, _, height, width, samples = key.shaped
        top, bottom, _ = box[0].indices(height)
        left, right, _ = box[1].indices(width)
        tall, wide = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, width)
        down, across = -(-height // tall), -(-width // wide)
        out = np.full((bottom - top, right - left, planes, samples), key.nodata, key.dtype)
        rows = range(top // tall, -(-bottom // tall))
        columns = range(left // wide, -(-right // wide))
        for plane, row, column in itertools.product(range(planes), rows, columns):
            index = (plane * down + row) * across + column
            if not page.databytecounts[index]:  # a sparse file leaves empty tiles out
                continue
            self._file.seek(page.dataoffsets[index])
            data = self._file.read(page.databytecounts[index])
            cell = key.decode(data, index, jpegtables=page.jpegtables, jpegheader=header)[0][0]
            y, x = row * tall, column * wide
            part = cell[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            target = out[max(y - top, 0) :, max(x - left, 0) :, plane]
            target[: part.shape[0], : part.shape[1]] = part
        return out.reshape(*out.shape[:2], -1)
