"""Reading the text of lists, tables and annotation files."""

from __future__ import annotations

import codecs
import json
import logging
import os
from dataclasses import dataclass, field
from typing import Any, TextIO

from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

FilePath = str | os.PathLike[str]

_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass
class Texts:
    """Reads a set's text files, and remembers which and in what encoding.

    Attributes:
        encoding: That of files which are not Unicode. None: Windows-1252.
        opened: The encoding of each file that was read.
    """

    limit_mb: float = DataSettings.max_annotation_mb
    encoding: str | None = None
    opened: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: DataSettings) -> Texts:
        return cls(settings.max_annotation_mb, settings.encoding)

    @property
    def notes(self) -> list[str]:
        notes = []
        for encoding in sorted(set(self.opened.values()) - {"utf-8"}):
            first, *more = (path for path, own in self.opened.items() if own == encoding)
            which = f"{first} and {len(more):,} more files" if more else first
            notes.append(f"Read {which} as {encoding}, not UTF-8.")
            if encoding == "cp1252" and not self.encoding:
                notes[-1] += " If names look wrong, set data.encoding (such as cp1251)."
        return notes

    def text(self, path: FilePath, declared: str | None = None) -> str:
        """A file's content. `declared` is the encoding that the file itself names."""
        from bs4.dammit import UnicodeDammit

        if (raw := self._bytes(path)) in _EMPTY:
            raw = b"\n"
        unicode, other = json.detect_encoding(raw), _codec(self.encoding or declared or "cp1252")
        logging.getLogger("bs4.dammit").disabled = True  # its warning would precede our error
        found = UnicodeDammit(raw, user_encodings=[unicode, other])
        used = _codec(found.original_encoding or "utf-8")
        text = (found.unicode_markup or "").rstrip("\x1a\0")
        if "\0" in text or raw.startswith(b"PK\3\4"):
            raise SelfsupError(
                f"{path} is neither an image nor a text file. Unpack an archive first, and save a "
                "spreadsheet as CSV."
            )
        if found.contains_replacement_characters or (used != other and used[:5] != unicode[:5]):
            raise SelfsupError(
                f"{path} is not text in UTF-8 or {other}. Save it as UTF-8, or name its encoding "
                "with data.encoding, such as data.encoding=shift_jis."
            )
        self.opened[os.fspath(path)] = used
        return text

    def open(self, path: FilePath) -> TextIO:
        """The same as a stream, so that a long list is not held in memory while it is parsed."""
        if os.fspath(path) not in self.opened:
            self.text(path)
        return open(path, encoding=self.opened[os.fspath(path)])

    def lines(self, path: FilePath) -> list[tuple[int, str]]:
        """The numbered lines of a file that are neither blank nor comments."""
        lines = enumerate((line.strip() for line in self.text(path).splitlines()), 1)
        return [(number, line) for number, line in lines if line and not line.startswith("# ")]

    def json(self, path: FilePath) -> Any:
        try:
            return json.loads(self.text(path))
        except json.JSONDecodeError as error:
            raise SelfsupError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Fix it or export it again."
            ) from None
        except (RecursionError, ValueError) as error:
            raise SelfsupError(f"{path} is not valid JSON: {error}.") from None

    def _bytes(self, path: FilePath) -> bytes:
        try:
            if (size_mb := os.path.getsize(path) / 2**20) > self.limit_mb:
                raise SelfsupError(
                    f"{path} is {size_mb:,.3g} MB, over the limit of {self.limit_mb:g} MB for a "
                    "list or annotation file. Raise data.max_annotation_mb if you trust it."
                )
            if not os.path.isfile(path):  # opening a pipe would wait for ever
                raise SelfsupError(f"{path} is not a regular file. Save its content to one.")
            with open(path, "rb") as file:
                return file.read()
        except OSError as error:
            raise SelfsupError(f"Cannot read {path}: {error.strerror}.") from None


def _codec(name: str) -> str:
    try:
        return codecs.lookup(str(name)).name
    except LookupError:
        raise SelfsupError(
            f"'{name}' is not an encoding. Set data.encoding to one such as cp1251 or gbk."
        ) from None
