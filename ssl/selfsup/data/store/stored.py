"""Large files that are read by offset throughout a run, and their cached indexes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from selfsup.data.fingerprints import Fingerprint, digest, file_state
from selfsup.data.store.cache_folder import cache_folder, locked, mark_used
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path

Arrays = dict[str, np.ndarray]


class StoredFile:
    """A file that must not change during a run. Each read reopens it, as a set can have thousands.

    Attributes:
        name: The path as the user gave it, for messages.
        place: The absolute path.
        state: A string that changes when the file does.
    """

    def __init__(self, path: str) -> None:
        self.name, self.place, self.state = path, os.path.realpath(path), file_state(path)
        if not os.path.isfile(path):
            raise SelfsupError(f"Cannot read {path}: it does not exist, or is not a regular file.")
        status = os.stat(path)
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def open(self) -> BinaryIO:
        try:
            file = open(self.place, "rb")  # noqa: SIM115
        except OSError as error:
            raise SelfsupError(f"Cannot read {self.name}: {error.strerror}.") from None
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            file.close()
            raise self.changed()
        return file

    def read(self, offset: int, length: int) -> bytes:
        with self.open() as file:
            return os.pread(file.fileno(), length, offset)

    def fingerprint(self, rows: np.ndarray, column: str = "") -> Fingerprint:
        """Identifies some of the file's images to the image cache."""
        which = digest([self.place, column, hashlib.sha256(rows.tobytes()).hexdigest()])
        return Fingerprint(which, self.state)

    def changed(self) -> SelfsupError:
        return SelfsupError(
            f"{self.name} was changed or replaced while it was being read, so its images would no "
            "longer match their labels. Put the old one back and resume, or start a new run."
        )


def indexed(kind: str, file: StoredFile, scan: Callable[[StoredFile], Arrays]) -> Arrays:
    """`scan(file)`, kept in the cache until the file changes. Change `kind` when `scan` does."""
    return remembered(digest([kind, file.place, file.state]), lambda: scan(file))


def remembered(key: str, make: Callable[[], Arrays]) -> Arrays:
    """`make()`, kept in the cache under the digest `key`."""
    with locked(key):
        if (arrays := read_entry(key)) is None:
            write_entry(key, arrays := make())
        return arrays


def entry_path(key: str) -> Path:
    return cache_folder() / f"{key}.npz"


def read_entry(key: str) -> Arrays | None:
    """None if the cache lacks the entry, or it is damaged."""
    entry, unusable = entry_path(key), (OSError, ValueError, EOFError, zipfile.BadZipFile)
    with contextlib.suppress(*unusable), open(entry, "rb") as stream, np.load(stream) as saved:
        mark_used(entry)
        return dict(saved)
    return None


def write_entry(key: str, arrays: Arrays) -> None:
    """A cache that cannot be written is no error."""
    with contextlib.suppress(SelfsupError), atomic_path(entry_path(key)) as scratch:
        np.savez(scratch, **arrays)  # type: ignore[arg-type]
