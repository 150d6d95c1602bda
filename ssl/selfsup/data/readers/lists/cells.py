"""What one cell of a table says."""

from __future__ import annotations

import re
import unicodedata

PADDING = " \t\r\n\xa0\ufeff\u200b\u200e\u200f\u202f\u3000\x1a"
ABSENT, PRESENT, IGNORED, BLANK = 0, 1, -1, -2

# Column titles, as `title` spells them. Of several label columns, the first here is read.
PATH_TITLES = (
    *("path", "file", "filename", "filepath", "filepaths", "fname", "image", "imagepath"),
    *("imagename", "imagefile", "imageid", "img", "imgpath", "imgname", "photo", "picture"),
    "video",
)
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "labelname", "category", "categoryname"),
    *("target", "classid", "labelid", "categoryid", "classindex", "classes", "tags"),
)
MASK_TITLES = (
    *("mask", "maskpath", "maskfile", "maskname", "maskfilename", "masks", "segmentation"),
    *("annotation", "labelpath", "annotationpath", "maskfilepath", "segmentationpath"),
    *("seg", "segpath", "gt", "gtpath", "groundtruth"),
)
KNOWN_TITLES = {*PATH_TITLES, *LABEL_TITLES, "mask", "id", "name"}

_MISSING = {"", "-", "--", "–", "—", "?", "n/a", "#n/a", "na", "nan", "null", "<na>", "\\n"}
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y"), PRESENT),
    **dict.fromkeys(("0", "false", "no", "n"), ABSENT),
    **dict.fromkeys(_MISSING, BLANK),
    "-1": IGNORED,
}
_WHOLE = re.compile(r"([+-]?)0*(\d{1,18})(?:[.,]0+)?")
_EXPONENT = re.compile(r"[+-]?\d([.,]\d+)?[eE]\+0\d")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s]\d{3})+")
_SEVERAL = re.compile(r"-?\d+( -?\d+)+")
_NUMBER = re.compile(r"-\d+|[+-]?(\d+[.,]\d*|[.,]\d+|\d+(?=[eE][+-]))([eE][+-]\d+)?")


class BadCell(Exception):
    """What is wrong with a cell, raised where the line is not known."""


def clean(cell: str) -> str:
    """A cell without the spaces, invisible marks and quotes around it."""
    cell = cell.strip(PADDING)
    if len(cell) > 1 and cell[0] == cell[-1] in "\"'":
        return cell[1:-1].strip(PADDING)
    return cell


def title(cell: str) -> str:
    """A column's title without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.lower())


def plain(cell: str) -> str:
    """A cell's text, with whole numbers in one spelling."""
    text = " ".join(unicodedata.normalize("NFC", clean(cell)).replace("−", "-").split())
    if _EXPONENT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))  # as numpy.savetxt writes it
    whole = None if _THOUSANDS.fullmatch(text) else _WHOLE.fullmatch(text)
    return text if whole is None else str(int(whole[1] + whole[2]))


def is_missing(cell: str) -> bool:
    return clean(cell).lower() in _MISSING


def class_name(cell: str) -> str | None:
    """The class in a cell. None: it has none."""
    text = plain(cell)
    if text.lower() in _MISSING or text == "-1":
        return None
    if _SEVERAL.fullmatch(text):
        raise BadCell(
            f"the label '{text}' is several numbers. If each is a class, add separator=' ' to "
            "data.columns."
        )
    if _NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text):
        raise BadCell(
            f"the label '{text}' is not a plain whole number. Write one or a name, or choose "
            "another column with data.columns."
        )
    return text


def flag(cell: str) -> int | None:
    """PRESENT, ABSENT, IGNORED or BLANK, or None for any other cell."""
    return _FLAGS.get(plain(cell).lower())
