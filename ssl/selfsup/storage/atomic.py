"""Writes that either complete or leave the old file as it was."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError

PARTIAL = ".partial-"


def check_writable(target: str | Path) -> None:
    """Refuse a file that cannot be written, before the work that would fill it."""
    if os.path.isdir(target):
        raise SelfsupError(f"Cannot write {target}: it is a folder. Give a file's name.")
    folder = next(parent for parent in Path(target).absolute().parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SelfsupError(f"Cannot write {target}: {folder} is not a writable folder.")


@contextlib.contextmanager
def atomic_path(target: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `target`, flushed to disk, if the block succeeds."""
    target = Path(target)
    if not target.name:
        check_writable(target)
    scratch = target.with_name(f"{PARTIAL}{os.getpid()}-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        _flush(scratch)
        os.replace(scratch, target)
        with contextlib.suppress(OSError):  # some file systems cannot flush a folder
            _flush(target.parent)
    except OSError as error:
        raise SelfsupError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(target: str | Path, text: str) -> None:
    with atomic_path(target) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="surrogateescape")  # as file names


def write_json(target: str | Path, value: Any) -> None:
    write_text(target, json.dumps(strict_json(value), indent=2) + "\n")


def strict_json(value: Any) -> Any:
    """`value` with NaN and infinity as None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
