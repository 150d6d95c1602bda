"""CSV files that spreadsheets open rightly, and in which no cell becomes a formula."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from selfsup.storage.atomic import atomic_path

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def path_cell(path: str) -> str:
    """`path` in a spelling that still names the same file."""
    return f"./{path}" if _FORMULA.match(path) else path


def text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_csv(target: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Text is quoted, so that a locale that splits at semicolons keeps each cell whole."""
    body = io.StringIO()
    csv.writer(body, lineterminator="\n").writerow(map(text_cell, header))
    csv.writer(body, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    text = body.getvalue()
    # Excel needs a byte order mark to read UTF-8, but it trips up scripts: add it only if needed.
    encoding = "utf-8" if text.isascii() else "utf-8-sig"
    with atomic_path(target) as scratch:
        scratch.write_bytes(text.encode(encoding, "surrogateescape"))
