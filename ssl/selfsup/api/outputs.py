"""Checking a JSON file that a command is asked to write, before its work begins."""

from __future__ import annotations

import os
from pathlib import Path

from selfsup.data.readers.files import peek
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import check_writable


def _holds(start: bytes) -> str | None:
    """What a file holds, if it cannot be the scores or predictions of an earlier command."""
    if start.strip()[:1] not in (b"", b"{", b"["):
        return "something other than JSON"
    if b'"export_format"' in start:
        return "the description of an export"
    if start.lstrip().startswith(b"{") and (b'"categories"' in start or b'"category_id"' in start):
        return "annotations"
    return None


def check_json_output(target: str | Path, *inputs: str | Path | None) -> None:
    """Refuse a `target` that cannot be written, or that would replace the user's own data."""
    check_writable(target)
    if not os.path.isfile(target):
        return
    is_input = any(p and os.path.exists(p) and os.path.samefile(p, target) for p in inputs)
    if held := "an input of this command" if is_input else _holds(peek(Path(target))):
        raise SelfsupError(f"Will not overwrite {target}: it holds {held}. Name another file.")
