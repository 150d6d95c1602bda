"""The files that weights came from, which a command that is given them must leave alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.storage import auto
from selfsup.storage.checkpoint import load_checkpoint
from selfsup.storage.export import sidecar_path
from selfsup.storage.records import read_json_or_empty


def files_behind(weights: Any) -> Iterator[Any]:
    """The weights' own files, and the settings that name their run's start, teacher and data."""
    if not isinstance(weights, str | os.PathLike):
        return
    path = Path(weights).expanduser()
    yield path, sidecar_path(path)
    if path.is_dir():
        yield list(path.glob("model.safetensors"))
        yield [read_json_or_empty(path / name) for name in ("config.json", auto.FILE_NAME)]
    else:
        with contextlib.suppress(SelfsupError):
            yield load_checkpoint(path).get("config")
