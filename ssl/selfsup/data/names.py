"""File names: which ones are images, and a compact table for millions of them."""

from __future__ import annotations

import hashlib
import os
import re
from array import array
from collections.abc import Iterable, Iterator

EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif"),
    *("ppm", "pgm", "pbm", "jp2", "avif", "mpo", "svs", "ndpi", "btf", "tf8"),
    *("heic", "heif", "dcm", "dicom", "ima", "npy"),
)
IMAGE_SUFFIXES = tuple(f".{extension}" for extension in EXTENSIONS)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv")
TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".jsonl")
SHARD_SUFFIXES = (".tar", ".parquet")
ARCHIVE_SUFFIXES = (".gz", ".tgz", ".xz", ".bz2", ".zst", ".zip", ".7z", ".rar")
UNREAD_SUFFIXES = (
    *(".jxl", ".exr", ".hdr", ".psd", ".svg", ".tga", ".dng", ".cr2"),
    *(".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
_SECOND_CHOICES = (*UNREAD_SUFFIXES, ".heic", ".heif", ".dcm", ".dicom", ".ima", ".npy")
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "validation": "val",
    "dev": "val",
    "valid": "valid",
    "test": "test",
    "testing": "test",
    "unlabeled": "unlabelled",
    "unlabelled": "unlabelled",
}
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train[-_]?val|train|val|test)(?:ing|id|idation)?(?:set)?(?![a-z])"
)
_TABLE_FOLDER = re.compile(
    r"meta(data)?|anno(tations?)?|labels?|splits?|lists?|eval|imagesets|.*ground.?truths?", re.I
)
_IMAGE_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?", re.I)
_DOCUMENT = re.compile(r"(?i)readme|licen[cs]e|citation|copying|changelog|.*\.(md|pdf|html?|bib)$")


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_unread_picture(name: str) -> bool:
    """Whether a file is a picture of a type that selfsup cannot decode."""
    return name.lower().endswith(UNREAD_SUFFIXES)


def is_url(path: str) -> bool:
    return "://" in path


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    """An HTTP address without what follows its file's name, such as `?download=true`."""
    return path.partition("?")[0] if is_http(path) else path


def is_video_name(name: str) -> bool:
    return without_query(name).lower().endswith(VIDEO_SUFFIXES)


def is_document(name: str) -> bool:
    """Whether a file is about a set, such as its licence, or is the archive that it came in."""
    is_about = bool(_DOCUMENT.match(name)) and not is_image_name(name)
    return is_about or name.lower().endswith(ARCHIVE_SUFFIXES)


def preferred(listed: list[str]) -> list[str]:
    """A folder's files, without any raw file, HEIC or array that has a JPEG of the same name."""
    second = {name for name in listed if name.lower().endswith(_SECOND_CHOICES)}
    if not second:
        return listed
    first = {
        name.rpartition(".")[0] for name in listed if name not in second and is_image_name(name)
    }
    return [name for name in listed if name not in second or name.rpartition(".")[0] not in first]


def is_image_folder(name: str) -> bool:
    return bool(_IMAGE_FOLDER.fullmatch(name))


def is_table_folder(name: str) -> bool:
    """Whether a folder is one in which sets keep their lists, beside that of the images."""
    return bool(_TABLE_FOLDER.fullmatch(name))


def is_hidden(name: str) -> bool:
    """Whether a file or folder belongs to the operating system, and is not the user's data."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def split_name(word: str) -> str | None:
    """The split that a folder, file or cell called `word` stands for, if any."""
    return _SPLITS.get(word.lower())


def split_word(name: str) -> str | None:
    """`train`, `val`, `test` or `trainval` if a name like `instances_val2017` says so."""
    spellings = (name, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))  # also `trainLabels`
    words = next(filter(None, (_SPLIT_WORD.findall(each.lower()) for each in spellings)), None)
    return re.sub("[-_]", "", words[-1]) if words else None


def without_split_words(name: str) -> str:
    """The letters of a name that say no split: `masks` for `Train_masks2`."""
    return re.sub(r"train(ing)?|val(id(ation)?)?|test(ing)?|[\W\d_]", "", name.lower())


def printable(name: str) -> str:
    """A file's name as valid text, with bytes that are not UTF-8 written as `\\xe9`."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def group_number(name: str) -> int:
    """A number for a patient or site, which is the same in every list of a set."""
    digest = hashlib.blake2b(name.encode("utf-8", "surrogateescape"), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def class_order(names: Iterable[str]) -> tuple[str, ...]:
    """Distinct class names, by value when all are numbers and alphabetically otherwise."""
    ordered = sorted(set(names))
    if all(name.isdecimal() and len(name) < 100 for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


class NameTable:
    """Strings in two flat buffers.

    Reading from a list of `str` writes reference counts, which makes every forked worker copy
    the whole list. Reading from this table writes nothing.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        self._text += name.encode("utf-8", "surrogateescape")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        if index < 0:
            index = range(len(self))[index]
        text = self._text[self._ends[index] : self._ends[index + 1]]
        return text.decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))
