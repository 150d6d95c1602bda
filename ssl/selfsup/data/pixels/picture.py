"""JPEG, PNG and the other formats that Pillow reads, decoded as an image viewer shows them."""

from __future__ import annotations

import contextlib
import functools
import io
import threading
import warnings
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import Image, ImageFile, PngImagePlugin

from selfsup.data.pixels.raster import WHOLE, Bands, Box, Raster, Refused, check_size, upright
from selfsup.errors import missing_extra

JPEG_START = b"\xff\xd8\xff"

_ORIENTATION_TAG, _PHOTOMETRIC_TAG = 0x0112, 0x0106
# Only these formats: Pillow hands some others, such as PostScript, to external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# Pillow's global settings while we decode. lightly, for one, makes truncated files load on import.
_PILLOW_SETTINGS = (
    (Image, "MAX_IMAGE_PIXELS", None),
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    (PngImagePlugin, "MAX_TEXT_CHUNK", 2**26),
)
_READER_MODULES = r"PIL\.|pydicom|tifffile|selfsup\.data\.pixels"
# A PNG may keep these after its pixels, where Pillow sees them only by decoding it.
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


class Picture(Raster):
    """A file opened by Pillow. Use it inside `with strict_and_quiet`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.image = image = _open(file)
        self.width, self.height = image.size  # Pillow itself turns a TIFF upright

    @functools.cached_property
    def orientation(self) -> int:  # type: ignore[override]
        if self.image.format == "TIFF":
            return 1
        if self.image.format == "PNG" and not any(map(self._bytes.__contains__, _PNG_METADATA)):
            return 1
        if self.image.format == "PNG":
            self.image.load()  # raise damage to the pixels here, where it is not caught
        try:
            turn = self.image.getexif().get(_ORIENTATION_TAG, 1)
        except Exception:  # viewers show a picture with broken EXIF as stored
            return 1
        return int(turn) if turn in range(1, 9) else 1

    @functools.cached_property
    def _bytes(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    @property
    def is_deep(self) -> bool:
        """Whether it has more than 8 bits."""
        return is_deep_grey(self.image) or (self.image.format == "PNG" and self._bytes[24] == 16)

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return not self.is_deep and (self.image.format, self.image.mode) != ("TIFF", "RGBA")

    def rgb(self, min_side: int | None = None) -> np.ndarray:
        """(H, W, 3) RGB bytes."""
        image, n = self.image, _jpeg_reduction(self.width, self.height, min_side)
        if n > 1:
            image.draft(None, (image.width // n, image.height // n))
        image.load()
        return upright(to_rgb(image), self.orientation)

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        image = self.image
        if is_deep_grey(image):
            values = np.array(image)
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
            if _white_is_zero(image) and values.dtype.kind == "u":
                values = ~values
        elif self.is_deep:
            values = _deep_colour(self._bytes)
        elif image.mode in ("L", "LA", "RGB", "RGBA") and "transparency" not in image.info:
            values = np.array(image)
        else:
            values = to_rgb(image)
        values = np.atleast_3d(values)
        return Bands(upright(values[box], self.orientation), alpha=values.shape[2] in (2, 4))


def _open(file: BinaryIO) -> Image.Image:
    file.seek(0)
    head = file.read(32)
    if head[4:8] != b"ftyp" or head[8:12] not in _HEIF_BRANDS or b"avif" in head:
        return Image.open(file, formats=_FORMATS)
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise missing_extra("pillow-heif, which reads HEIC,", "heic") from None
    file.seek(0)
    return HeifImageFile(file)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _white_is_zero(image: Image.Image) -> bool:
    return getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == 0


def _deep_colour(png: bytes) -> np.ndarray:
    """A 16-bit colour PNG, read by OpenCV because Pillow would drop the lower 8 bits."""
    import cv2

    values = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise Refused("its PNG data is damaged")
    return values.take([0, 3] if png[25] == 4 else [2, 1, 0, 3][: values.shape[2]], axis=2)


def _jpeg_reduction(width: int, height: int, min_side: int | None) -> int:
    """How many times smaller to decode. Only powers of two are fast in libjpeg-turbo."""
    side = min(width, height)
    return next((n for n in (8, 4, 2) if min_side and side // n >= min_side), 1)


def decode_jpeg(data: bytes, min_side: int | None, max_pixels: int) -> np.ndarray | None:
    """The fast path. None leaves an unusual file to Pillow."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    check_size(width, height, max_pixels)
    if colours in ("CMYK", "YCCK"):
        return None
    n = _jpeg_reduction(width, height, min_side)
    least = (-(-height // n), -(-width // n)) if n > 1 else (0, 0)
    try:
        pixels = simplejpeg.decode_jpeg(data, "RGB", min_height=least[0], min_width=least[1])
    except ValueError as error:
        # Pillow would fill a hole with grey, and libjpeg's message is the only sign of one.
        if "premature end of data segment" in str(error):
            raise Refused("part of the JPEG data is missing") from None
        return None
    return upright(pixels, _jpeg_orientation(data))


def _jpeg_orientation(data: bytes) -> int:
    """The EXIF orientation, from 1 (upright) to 8.

    Asking Pillow takes as long as decoding a small file, so first look for an APP1 segment (0xE1),
    which holds EXIF and XMP, before the pixels (0xDA).
    """
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] not in (0xE1, 0xFF):
        if data[at + 1] == 0xDA:
            return 1
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    with strict_and_quiet:
        return Picture(io.BytesIO(data)).orientation


def to_rgb(image: Image.Image) -> np.ndarray:
    """A Pillow image of any mode as (H, W, 3) uint8, with white behind what is transparent."""
    if is_deep_grey(image):
        grey = _to_8_bits(np.asarray(image))
        if _white_is_zero(image):
            grey = 255 - grey
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _through_profile(image: Image.Image) -> Image.Image:
    """Convert a CMYK image to sRGB with its own colour profile."""
    try:
        from PIL import ImageCms

        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    except Exception:  # a damaged profile, or a Pillow built without colour management
        return image


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Rescale deep greys, which Pillow's own conversion would clip to white."""
    if values.dtype.itemsize == 2:
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    # 32-bit files do not state their range: take the smallest usual one that holds the values.
    finite = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
    finite[(finite == -9999) | (abs(finite) > 1e38)] = 0  # the marks for "no data" in maps
    low, high = min(float(finite.min()), 0.0), float(finite.max())
    # Resizing or sharpening leaves some floats a little outside their range.
    usual, slack = ((1, 255, 65535), 0.25) if values.dtype.kind == "f" else ((255, 65535), 0)
    fitting = (top for top in usual if max(-low, high - top) <= slack * min(top, high))
    low, high = next(((0, top) for top in fitting), (low, high))
    return np.rint((finite.clip(low, high) - low) * (255 / ((high - low) or 1))).astype(np.uint8)


class _StrictAndQuiet:
    """Applies _PILLOW_SETTINGS, and hides the readers' warnings, while any thread decodes."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=_READER_MODULES)
                for module, name, value in _PILLOW_SETTINGS:
                    self._undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


strict_and_quiet = _StrictAndQuiet()
