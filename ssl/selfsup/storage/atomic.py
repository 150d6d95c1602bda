"""Writes that either complete or leave the old file as it was."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError

PARTIAL = ".partial-"
NO_LOCK = (OSError, NotImplementedError)  # filelock's errors, also where locks do not work
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CannotWrite(SelfsupError):
    """The disk refused a write, as a full one does. The same command may succeed later."""

    @classmethod
    def of(cls, target: str | Path, error: OSError) -> CannotWrite:
        return cls(f"Cannot write {target}: {error.strerror or error}.")


def _nearest_existing(target: str | Path) -> Path:
    return next(parent for parent in Path(target).absolute().parents if os.path.exists(parent))


def check_writable(target: str | Path) -> None:
    """Refuse a file that cannot be written, before the work that would fill it."""
    if os.path.isdir(target):
        raise SelfsupError(f"Cannot write {target}: it is a folder. Give a file's name.")
    folder = _nearest_existing(target)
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
        flush(scratch)
        os.replace(scratch, target)
        with contextlib.suppress(OSError):  # some file systems cannot flush a folder
            flush(target.parent)
    except OSError as error:
        raise CannotWrite.of(target, error) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Let one process at a time into the block, where `folder` exists and can be locked."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A hidden folder on the disk of `target`, which is deleted after the block.

    It holds a lock. One without a held lock was left by a killed process, and is deleted first.
    """
    from filelock import FileLock

    parent, suffix = _nearest_existing(target), f"-{target.name}"
    with contextlib.ExitStack() as stack:
        with turn_in(parent):
            for leftover in parent.glob(f"{PARTIAL}*{glob.escape(suffix)}"):
                with contextlib.suppress(*NO_LOCK), FileLock(leftover / "lock", timeout=0):
                    shutil.rmtree(leftover)
            scratch = Path(tempfile.mkdtemp(suffix, PARTIAL, parent))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            with contextlib.suppress(*NO_LOCK):
                stack.enter_context(FileLock(scratch / "lock"))
        yield scratch


def move_together(names: Sequence[str], source: Path, target: Path) -> None:
    """Move all of `names` from one folder to the other or, after an error, none of them."""
    with contextlib.ExitStack() as undo:
        for number, name in enumerate(names):
            place, aside = target / name, source / f"{PARTIAL}{number}"
            place.parent.mkdir(parents=True, exist_ok=True)
            # The last move has nothing after it to fail, so a single file is never missing.
            if place.exists() and name != names[-1]:
                os.replace(place, aside)
                undo.callback(os.replace, aside, place)
            os.replace(source / name, place)
            undo.callback(place.unlink)
        undo.pop_all()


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
