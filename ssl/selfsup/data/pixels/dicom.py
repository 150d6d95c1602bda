"""DICOM, through pydicom. For patients' privacy, no message quotes an attribute."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from selfsup.data.pixels.raster import WHOLE, Bands, Box, Raster, Refused
from selfsup.errors import SelfsupError, missing_extra

HEAD = 132


def looks_like_dicom(head: bytes) -> bool:
    """From the first HEAD bytes. Old files have no preamble, and start with group 2 or 8."""
    return head[128:HEAD] == b"DICM" or (head[:2] in (b"\2\0", b"\x08\0") and head[3:4] == b"\0")


def is_dicom_file(path: str) -> bool:
    """Whether a file is DICOM, by its content. A DICOMDIR index does not count."""
    if os.path.basename(path).upper() == "DICOMDIR" or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(HEAD)[128:] == b"DICM"
    except OSError:
        return False


@contextlib.contextmanager
def _private_errors(step: str) -> Iterator[None]:
    """Replace pydicom's error messages, which quote the values of attributes."""
    try:
        yield
    except (Refused, SelfsupError):
        raise
    except Exception as error:
        raise Refused(f"its DICOM {step} is damaged or unusual ({type(error).__name__})") from None


class Dicom(Raster):
    """Values are rescaled, and inverted where needed so that higher is brighter."""

    def __init__(self, file: BinaryIO) -> None:
        try:
            import pydicom.pixels
        except ImportError:
            raise missing_extra("pydicom 3, which reads DICOM,", "dicom") from None
        logging.getLogger("pydicom").propagate = False
        self._file, self._pydicom = file, pydicom
        with _private_errors("header"):
            self._tags = tags = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            if not (tags.get("Rows") and tags.get("Columns")):
                raise Refused("it is a DICOM file without an image, such as a report or an index")
            self.height, self.width = int(tags.Rows), int(tags.Columns)
            self.frames = int(tags.get("NumberOfFrames") or 1)
        if not 0 < self.frames <= file.seek(0, os.SEEK_END) // 8:  # a compressed frame's header
            raise Refused("its DICOM header claims more frames than the file can hold")

    def read(self, frame: int = 0, box: Box = WHOLE) -> Bands:
        tags, pixels = self._tags, self._pydicom.pixels
        with _private_errors("pixel data"):
            stored = self._stored(frame)[box]
            if tags.PhotometricInterpretation == "PALETTE COLOR":
                return Bands(pixels.apply_color_lut(stored, tags)[..., :3])
            if stored.ndim == 3:
                return Bands(stored)
            scale = self._of_frame(frame, "PixelValueTransformationSequence")
            bits = tags.get("BitsStored", 1)
            lowest = -(2 ** (bits - 1)) if tags.get("PixelRepresentation") else 0
            stored, padding = _with_one_padding(stored, tags)
            # The lowest, highest and padding values, which are converted along with the pixels.
            marks = np.array([lowest, lowest + 2**bits - 1, padding or 0])
            stated = scale.get("RescaleSlope", 1), scale.get("RescaleIntercept", 0)
            if "ModalityLUTSequence" in scale or (stated != (1, 0) and None not in stated):
                stored, marks = (pixels.apply_modality_lut(x, scale) for x in (stored, marks))
            window = _window(self._of_frame(frame, "FrameVOILUTSequence"))
            is_inverse = tags.get("PresentationLUTShape") == "INVERSE"
            if is_inverse or tags.PhotometricInterpretation == "MONOCHROME1":
                mirror = marks[:2].sum().item()
                stored, marks = mirror - stored, mirror - marks
                window = window and (mirror - window[1], mirror - window[0])
            nodata = None if padding is None else marks[2].item()
            return Bands(stored[..., None], False, nodata, window)

    def _stored(self, frame: int) -> np.ndarray:
        pydicom, uid, source = self._pydicom, self._pydicom.uid, self._file
        syntax = self._tags.file_meta.get("TransferSyntaxUID")
        if syntax is not None:
            self._require_decoder(syntax)
        self._file.seek(0)
        # pydicom can read a single frame only if the file states its syntax and is not deflated.
        if self.frames == 1 or syntax in (None, uid.DeflatedExplicitVRLittleEndian):
            whole = source = pydicom.dcmread(source, force=True)
            implicit, little = whole.original_encoding
            explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
            assumed = uid.ImplicitVRLittleEndian if implicit else explicit
            whole.file_meta.TransferSyntaxUID = syntax or assumed
        values = pydicom.pixels.pixel_array(source, index=frame)
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def _require_decoder(self, syntax: Any) -> None:
        decoder = self._pydicom.pixels.get_decoder(syntax)
        is_jpeg = syntax in self._pydicom.uid.JPEGTransferSyntaxes
        too_deep = decoder.available_plugins == ("pillow",) and self._tags.BitsStored > 8
        if is_jpeg and (too_deep or not decoder.is_available):
            raise SelfsupError(
                "DICOM in lossless or 12-bit JPEG needs a decoder that is under the GPL, and so in "
                "no extra. Run: pip install pylibjpeg pylibjpeg-libjpeg"
            )
        if not decoder.is_available:
            raise missing_extra(f"A decoder for DICOM in {syntax.name}", "dicom")

    def _of_frame(self, frame: int, keyword: str) -> Any:
        """Enhanced files keep these attributes for each frame, or once for all of them."""
        for kind, place in (("PerFrame", frame), ("Shared", 0)):
            groups = self._tags.get(f"{kind}FunctionalGroupsSequence") or ()
            if place < len(groups) and groups[place].get(keyword):
                return groups[place].get(keyword)[0]
        return self._tags


def _with_one_padding(stored: np.ndarray, tags: Any) -> tuple[np.ndarray, int | None]:
    """The values with all of the padding range (PS3.3 C.7.5.1.1.2) set to one mark, and that."""
    stated = [tags.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if type(stated[0]) is not int:
        return stored, None
    # The cast mends files that write the padding of signed pixels as an unsigned number.
    ends = np.array([end for end in stated if type(end) is int]).astype(stored.dtype)
    is_padding = (stored >= ends.min()) & (stored <= ends.max())
    return np.where(is_padding, ends[0], stored), int(ends[0])


def _window(tags: Any) -> tuple[float, float] | None:
    """The ends of the first window, by the standard's LINEAR function (PS3.3 C.11.2.1.2)."""
    stated = [tags.get(keyword) for keyword in ("WindowCenter", "WindowWidth")]
    if any(value in (None, "") for value in stated):
        return None
    centre, width = (float(np.ravel(value)[0]) for value in stated)
    exact = tags.get("VOILUTFunction") == "LINEAR_EXACT" or width <= 1
    return (centre - width / 2, centre + width / 2 - (0 if exact else 1)) if width > 0 else None
