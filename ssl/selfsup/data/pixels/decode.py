"""Image files to pixels, whatever their format."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from selfsup.console import warn_once
from selfsup.data.names import without_query
from selfsup.data.pixels import dicom
from selfsup.data.pixels.levels import refuse_blank, to_picture
from selfsup.data.pixels.picture import JPEG_START, Picture, decode_jpeg, strict_and_quiet
from selfsup.data.pixels.raster import (
    BANDS,
    WHOLE,
    ArrayFile,
    Bands,
    Box,
    Raster,
    Refused,
    check_size,
)
from selfsup.data.pixels.tiff import open_tiff
from selfsup.errors import SelfsupError

MAX_PIXELS = 500_000_000

Source = str | os.PathLike[str] | bytes

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SAMPLES_TAG = 277
_LARGE_FILE = 2**26  # bytes above which the header is checked before the file is read


class UnreadableImage(SelfsupError):
    """A file that does not decode to a whole picture."""

    def __init__(self, path: str, reason: str = "") -> None:
        # A loader rebuilds a worker's exception from its message alone.
        super().__init__(*([path, reason] if reason else [path]))
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.reason}." if self.reason else self.path


@contextlib.contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turns whatever a decoder raises on bad data into an UnreadableImage called `name`."""
    try:
        yield
    except UnreadableImage as error:
        raise UnreadableImage(name, error.reason) from None
    except SelfsupError as error:  # a missing extra: stop, rather than skip every such file
        raise SelfsupError(f"Cannot read {name}. {error}") from None
    except Image.UnidentifiedImageError:
        reason = "it is not an image of a kind that selfsup reads, or its header is damaged"
        raise UnreadableImage(name, reason) from None
    except Exception as error:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(name, text[0].lower() + text[1:].rstrip(".")) from None


def _open(source: Source) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not stat.S_ISREG(os.stat(source).st_mode):  # opening a pipe would wait for ever
        raise Refused("it is not a regular file")
    return open(source, "rb")


def _raster(file: BinaryIO, name: str) -> Raster:
    head = file.read(dicom.HEAD)
    file.seek(0)
    if not head:
        raise Refused("the file is empty")
    if dicom.looks_like_dicom(head):  # before TIFF, since its preamble may be a TIFF's header
        return dicom.Dicom(file)
    if head.startswith(_TIFF_STARTS):
        return open_tiff(file, os.path.basename(without_query(name)))
    return ArrayFile(file) if head.startswith(b"\x93NUMPY") else Picture(file)


def _name(source: Source, name: str | None) -> str:
    return name or ("in memory" if isinstance(source, bytes) else str(source))


@contextlib.contextmanager
def opened(source: Source, name: str | None = None, keep: bool = False) -> Iterator[Raster]:
    """A file or its bytes, with the header read. Whatever fails inside is an UnreadableImage.

    With `keep`, a file stays open for further tiles or frames, so its header is parsed only once.
    """
    with blamed_on(name := _name(source, name)), strict_and_quiet:
        if keep and not isinstance(source, bytes):
            status = os.stat(source)
            reader = os.getpid(), threading.get_ident()  # each needs its own file position
            yield _open_raster(os.fspath(source), (status.st_size, status.st_ctime_ns, *reader))
        else:
            with _open(source) as file:
                yield _raster(file, name)


def read_file(
    path: str | os.PathLike[str], max_pixels: int = MAX_PIXELS, name: str | None = None
) -> bytes:
    """The bytes of an image file. A large one is refused if it is far larger than its pixels."""
    with blamed_on(_name(path, name)), _open(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > _LARGE_FILE:
            with opened(path) as raster:
                area = raster.width * raster.height
                check_size(raster.width, raster.height, max_pixels, raster.bands)
            if isinstance(raster, Picture) and size > 16 * area + 4 * _LARGE_FILE:
                raise Refused(f"{size:,} bytes are too many for its {area:,} pixels")
        return file.read()


def read_bands(
    source: Source,
    max_pixels: int = MAX_PIXELS,
    *,
    name: str | None = None,
    frame: int | None = None,
    box: Box = WHOLE,
    pages: str | None = None,
) -> Bands:
    """The values of a file, or of its bytes, in all their bands and at their own depth."""
    with opened(source, name, keep=frame is not None) as raster:
        if frame is None and not pages:
            _warn_of_frames(raster, _name(source, name))
        cut = box if raster.in_parts else WHOLE
        height, width = len(range(raster.height)[cut[0]]), len(range(raster.width)[cut[1]])
        stacked = raster.frames if pages == BANDS else 1
        check_size(width, height, max_pixels, raster.bands * stacked)
        return raster.read_as(pages, frame or 0, box)


def _warn_of_frames(raster: Raster, name: str) -> None:
    if raster.frames > 1:
        warn_once(
            f"Some files in {os.path.dirname(name) or '.'} hold several frames, and only their "
            "first is used. If they are the bands of one image, state data.pages=bands."
        )


@functools.lru_cache(64)
def _open_raster(path: str, state: tuple[int, ...]) -> Raster:
    """`state` only serves as a key of the cache."""
    with contextlib.ExitStack() as stack:
        raster = _raster(stack.enter_context(_open(path)), path)
        weakref.finalize(raster, stack.pop_all().close)
        return raster


def decode(
    source: Source,
    min_side: int | None = None,
    max_pixels: int = MAX_PIXELS,
    *,
    name: str | None = None,
) -> np.ndarray:
    """A file, or its bytes, as upright (H, W, 3) RGB bytes.

    With `min_side`, a JPEG may come at a half, a quarter or an eighth of its size, which is
    several times faster, as long as its shorter side stays at least that long.
    """
    name = _name(source, name)
    with blamed_on(name):
        data = source if isinstance(source, bytes) else read_file(source, max_pixels)
        picture = decode_jpeg(data, min_side, max_pixels) if data[:3] == JPEG_START else None
        if picture is None:
            with strict_and_quiet:
                picture = _decode_rgb(data, min_side, max_pixels, name)
        return picture


def _decode_rgb(data: bytes, min_side: int | None, max_pixels: int, name: str) -> np.ndarray:
    raster: Raster | None = None
    if data.startswith(_TIFF_STARTS) and not dicom.looks_like_dicom(data):
        # Prefer Pillow to tifffile here: saved RGB models were trained on its pixels.
        with contextlib.suppress(Image.UnidentifiedImageError):
            raster = Picture(io.BytesIO(data))
        if isinstance(raster, Picture) and _pillow_may_misread(raster.image):
            with contextlib.suppress(SelfsupError):
                bands = read_bands(data, max_pixels, name=name)
                if bands.values.dtype == np.uint8 and bands.values.shape[2] == 3 + bands.alpha:
                    return to_picture(bands)
    raster = raster or _raster(io.BytesIO(data), name)
    check_size(raster.width, raster.height, max_pixels, raster.bands)
    _warn_of_frames(raster, name)
    if isinstance(raster, Picture) and raster.image.mode == "F":
        refuse_blank(raster.read())
    return raster.rgb(min_side) if isinstance(raster, Picture) else to_picture(raster.read())


def _pillow_may_misread(tiff: Any) -> bool:
    """Where colours are separate pages or planes, Pillow reads only the first. It lacks WebP."""
    has_planes = tiff.tag_v2.get(_SAMPLES_TAG, 1) > len(tiff.getbands())
    return tiff.is_animated or has_planes or tiff.info.get("compression") == "webp"


def image_size(source: Source, *, name: str | None = None) -> tuple[int, int]:
    """(width, height) of the upright picture, read from the header."""
    with opened(source, name) as raster:
        return raster.size


def is_plain(source: Source, name: str | None = None) -> bool:
    """Whether the header shows an 8-bit picture that can hold no further bands."""
    with opened(source, name) as raster:
        return raster.is_plain
