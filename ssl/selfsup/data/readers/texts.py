"""Reading the text of lists, tables and annotation files."""

from __future__ import annotations

import codecs
import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

from charset_normalizer import from_bytes

from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

FilePath = str | os.PathLike[str]

_UNICODE = ("utf_8", "utf_16", "utf_32")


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

    def raw(self, path: FilePath) -> bytes:
        try:
            if (size_mb := os.path.getsize(path) / 2**20) > self.limit_mb:
                raise SelfsupError(
                    f"{path} is {size_mb:,.3g} MB, over the limit of {self.limit_mb:g} MB for a "
                    "list or annotation file. Raise data.max_annotation_mb if you trust it."
                )
            if not os.path.isfile(path):  # opening a pipe would wait for ever
                raise SelfsupError(f"{path} is not a regular file. Save its content to one.")
            self.opened.setdefault(os.fspath(path), "utf-8")
            with open(path, "rb") as file:
                return file.read()
        except OSError as error:
            raise SelfsupError(f"Cannot read {path}: {error.strerror}.") from None

    def text(self, path: FilePath) -> str:
        other = str(self.encoding or "cp1252")
        matches = from_bytes(
            self.raw(path),
            cp_isolation=[*_UNICODE, other],
            threshold=math.inf,
            preemptive_behaviour=False,
        )
        # The library's own ranking is made for prose, and takes some UTF-8 tables for cp1252.
        for match in sorted(matches, key=lambda match: match.encoding not in _UNICODE):
            if "\0" not in (text := str(match)):
                self.opened[os.fspath(path)] = codecs.lookup(match.encoding).name
                return text
        raise SelfsupError(
            f"{path} is neither an image nor a text file in UTF-8 or {other}. Unpack an archive, "
            "and save a spreadsheet as CSV. For other text, set data.encoding, such as shift_jis "
            "or utf-16-le."
        )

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
