"""Large files that are read by offset for a whole run, and the indexes kept of them."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from selfsup.data.fingerprints import digest, file_state
from selfsup.data.store.cache_folder import cache_folder, locked, make_room, mark_used
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path

Arrays = dict[str, np.ndarray]


class StoredFile:
    """A file that must stay as it was found. None is held open: a set can have thousands.

    Attributes:
        name: What messages call it.
        place: Where it is, from any folder.
        state: Differs from run to run if the file does.
    """

    def __init__(self, path: str) -> None:
        self.name, self.place, self.state = path, os.path.realpath(path), file_state(path)
        try:
            status = os.stat(path)
        except OSError as error:
            raise SelfsupError(f"Cannot read {path}: {error.strerror}.") from None
        if not os.path.isfile(path):
            raise SelfsupError(f"Cannot read {path}: it is not a regular file.")
        self.size, self._written = status.st_size, status.st_mtime_ns

    def open(self) -> BinaryIO:
        try:
            file = open(self.place, "rb")  # noqa: SIM115
        except OSError as error:
            raise SelfsupError(f"Cannot read {self.name}: {error.strerror}.") from None
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self._written):
            file.close()
            raise self.changed()
        return file

    def read(self, offset: int, length: int) -> bytes:
        with self.open() as file:
            return os.pread(file.fileno(), length, offset)

    def changed(self) -> SelfsupError:
        return SelfsupError(
            f"{self.name} was changed or replaced while it was being read, so its images would no "
            "longer match their labels. Put the old one back and resume, or start a new run."
        )


def has_room(needed: int) -> bool:
    """Make room in the cache for `needed` more bytes, if that can be done."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return os.access(cache_folder(), os.W_OK) and make_room(needed, 0) >= needed
    except OSError:
        return False


def indexed(kind: str, file: StoredFile, scan: Callable[[StoredFile], Arrays]) -> Arrays:
    """Scan a file once, and keep what was found in the cache. `kind` names the scan's version."""
    key = digest([kind, file.place])
    entry = cache_folder() / f"{key}.npz"
    with locked(key):
        unusable = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
        with contextlib.suppress(*unusable), open(entry, "rb") as stream, np.load(stream) as saved:
            if saved["state"] == file.state:
                mark_used(entry)
                return dict(saved)
        index = scan(file)
        with contextlib.suppress(SelfsupError), atomic_path(entry) as scratch:
            np.savez(scratch, state=file.state, **index)  # type: ignore[arg-type]
        return index
