"""Reading JSON records, and checking the format version of any stored file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SelfsupError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise SelfsupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise SelfsupError(f"{path} must hold a JSON object.")
    return content


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """For a record that a command can do without: a missing or damaged one is empty."""
    try:
        return read_json(path)
    except SelfsupError:
        return {}


def check_version(version: Any, newest: int, path: str | Path) -> None:
    if version not in range(1, newest + 1):
        raise SelfsupError(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "It was written by a newer release. Upgrade selfsup."
        )
