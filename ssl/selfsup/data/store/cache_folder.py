"""The cache's folder on disk: its location, its locks, and eviction when it is full."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from selfsup.console import waiting
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import NO_LOCK, PARTIAL

_DEFAULT_LIMIT = 20_000 * 2**20
_KEEP_FREE = 2**30  # bytes of the disk that are left for checkpoints
_ENTRIES = (".shard", ".npz")
_DAY = 24 * 3600


def cache_root() -> Path:
    return Path(os.environ.get("SELFSUP_CACHE") or "~/.cache/selfsup").expanduser()


def cache_folder() -> Path:
    return cache_root() / "data"


@contextlib.contextmanager
def locked(key: str) -> Iterator[None]:
    """Let one process at a time make the entry `key`, and remove what a killed one left of it.

    If the lock cannot be taken, each process makes the entry. That is safe, because entries are
    renamed into place.
    """
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*NO_LOCK):
            with waiting(f"another process, which is filling the cache in {cache_folder()}"):
                # All keys share 256 lock files, so that these never need deleting.
                stack.enter_context(FileLock(cache_folder() / "locks" / key[:2]))
            for leftover in cache_folder().glob(f"{PARTIAL}*-{key}*"):
                leftover.unlink()
        yield


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def _size_limit(budget: float) -> float:
    stated = os.environ.get("SELFSUP_CACHE_MB")
    try:
        return float(stated) * 2**20 if stated else max(_DEFAULT_LIMIT, 2 * budget)
    except ValueError:
        raise SelfsupError(f"SELFSUP_CACHE_MB must be a number, but is '{stated}'.") from None


def make_room(needed: float, budget: float) -> float:
    """Delete the least recently used entries until `needed` bytes fit. Returns the room there is.

    A run that has a deleted entry open goes on reading it.
    """
    limit, entries = _size_limit(budget), []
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
    if room + used < needed:  # even an empty cache would be too small
        return room
    for _, size, path in sorted(entries):
        if room >= needed:
            break
        with contextlib.suppress(OSError):
            path.unlink()
            room += size
    return room


def make_room_for(entries: Mapping[Path, int]) -> bool:
    """Make room for those of the entries (path: bytes) that do not exist. False if that fails."""
    for entry in entries:
        mark_used(entry)
    try:
        missing = [size for entry, size in entries.items() if not entry.exists()]
        cache_folder().mkdir(parents=True, exist_ok=True)
        writable = os.access(cache_folder(), os.W_OK)
        return not missing or (writable and make_room(sum(missing), 0) >= sum(missing))
    except OSError:
        return False
