"""Checking a JSON file that a command is asked to write, before its work begins."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.storage.atomic import check_writable

# Each record that we write has one of these sets of keys, or is scores and so only numbers.
_RESULT_KEYS = (
    {"layout", "problems"},  # check
    {"backend", "model", "device"},  # bench
    {"missing_extras", "errors"},  # doctor
    {"weights", "size_mb"},  # probe of several weights
    {"weights", "error"},
    {"image_id", "category_id", "score"},  # saved predictions
)


def check_json_output(target: str | Path, *inputs: Any) -> None:
    """Allow only a new file, an empty one, or an earlier result that is not among `inputs`."""
    check_writable(target)
    if not os.path.isfile(target):
        return
    paths = [each for each in inputs if isinstance(each, str | Path) and os.path.exists(each)]
    if any(os.path.samefile(path, target) for path in paths):
        raise SelfsupError(f"Will not overwrite {target}: this command uses it. Name another file.")
    if not _is_earlier_result(Path(target)):
        raise SelfsupError(
            f"Will not overwrite {target}: it is not an earlier result. Name another file."
        )


def _is_earlier_result(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes().strip() or "[]")
    except (OSError, ValueError):
        return False
    if isinstance(content, dict) and {*map(type, content.values())} <= {int, float, type(None)}:
        return True
    records = content if isinstance(content, list) else [content]
    return all(
        isinstance(record, dict) and any(keys <= record.keys() for keys in _RESULT_KEYS)
        for record in records
    )
