"""The cache's folder on disk: where it is, who may write, and what goes when it is full."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from selfsup.console import waiting
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import PARTIAL

_DEFAULT_LIMIT = 20_000 * 2**20
_KEEP_FREE = 2**30  # for checkpoints
_ENTRIES = (".shard", ".npz")
_DAY = 24 * 3600


def cache_root() -> Path:
    return Path(os.environ.get("SELFSUP_CACHE") or "~/.cache/selfsup").expanduser()


def cache_folder() -> Path:
    return cache_root() / "data"


@contextlib.contextmanager
def locked(key: str) -> Iterator[None]:
    """Let one process at a time make the entry `key`. The system frees a killed one's lock.

    Where locks do not work, every process makes the entry: slower, but as safe, since entries
    are renamed into place.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            locks = cache_folder() / "locks"
            locks.mkdir(parents=True, exist_ok=True)
            # Keys share 256 lock files, which therefore never need deleting.
            file = stack.enter_context(open(locks / key[:2], "a"))
            with waiting(f"another process, which is filling the cache in {cache_folder()}"):
                fcntl.flock(file, fcntl.LOCK_EX)
            for leftover in cache_folder().glob(f"{PARTIAL}*-{key}*"):
                leftover.unlink()
        yield


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def _limit(budget: float) -> float:
    stated = os.environ.get("SELFSUP_CACHE_MB")
    try:
        return float(stated) * 2**20 if stated else max(_DEFAULT_LIMIT, 2 * budget)
    except ValueError:
        raise SelfsupError(f"SELFSUP_CACHE_MB must be a number, but is '{stated}'.") from None


def make_room(needed: float, budget: float) -> float:
    """Delete the least recently used entries until `needed` bytes fit. Returns the room there is.

    A run that has a deleted entry open goes on reading it.
    """
    limit, entries = _limit(budget), []
    for path in cache_folder().iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.name.startswith(PARTIAL):
                if status.st_mtime < time.time() - _DAY:
                    path.unlink()
            elif path.suffix in _ENTRIES:
                entries.append((status.st_mtime_ns, status.st_size, path))
    used = sum(size for _, size, _ in entries)
    room = min(limit - used, shutil.disk_usage(cache_folder()).free - _KEEP_FREE)
    if room + used < needed:
        return room
    for _, size, path in sorted(entries):
        if room >= needed:
            break
        with contextlib.suppress(OSError):
            path.unlink()
            room += size
    return room
