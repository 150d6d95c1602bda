"""Files at an fsspec URL: read with retries, and kept in the cache folder where there is room."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

import numpy as np

from selfsup.console import progress, warn_once
from selfsup.data.fingerprints import Fingerprint, digest
from selfsup.data.images import ImageSet
from selfsup.data.names import NameTable, is_url
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.store.cache_folder import cache_folder, locked, mark_used
from selfsup.data.store.stored import StoredFile, has_room
from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.atomic import atomic_path

T = TypeVar("T")

_RETRIES = 7
_FIRST_WAIT = 0.5  # seconds, doubled each time up to a minute
_BLOCK = 2**23
_FREE_SHARE = 0.1
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "Last-Modified", "created")


class Missing(SelfsupError):
    """The server answered, and has no such file."""


def _file_system(url: str) -> tuple[Any, str]:
    """Asked for at each use, since a forked worker needs connections of its own."""
    try:
        import fsspec

        return fsspec.core.url_to_fs(url)
    except ImportError as error:
        if url.startswith("s3"):
            raise missing_extra("s3fs, which reads s3:// URLs,", "s3") from None
        if url.startswith("http") or error.name == "fsspec":
            raise missing_extra("fsspec with aiohttp, which reads URLs,", "remote") from None
        raise SelfsupError(f"Cannot read {url}: {error}. Add it with pip install.") from None
    except ValueError as error:
        raise SelfsupError(f"Cannot read {url}: {error}.") from None


def _status(error: BaseException) -> int:
    """The HTTP status that an error stands for. fsspec calls any failed HEAD a missing file."""
    cause = error.__cause__
    if isinstance(status := getattr(error, "status", getattr(cause, "status", None)), int):
        return status
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return 403
    is_hidden_failure = type(cause).__module__.startswith("aiohttp") or isinstance(cause, OSError)
    return 404 if isinstance(error, FileNotFoundError) and not is_hidden_failure else 500


def _retries() -> int:
    stated = os.environ.get("SELFSUP_RETRIES") or str(_RETRIES)
    if not stated.isdecimal():
        raise SelfsupError(f"SELFSUP_RETRIES must be a whole number, but is '{stated}'.")
    return int(stated)


def ask(url: str, request: Callable[[Any, str], T]) -> T:
    """`request(file system, path)`, tried again while the fault may pass."""
    retries = _retries()
    for attempt in range(retries + 1):
        system, path = _file_system(url)
        try:
            return request(system, path)
        except SelfsupError:
            raise
        except Exception as error:  # each store's library has errors of its own
            status = _status(error)
            reason = str(error.__cause__ or error).rstrip(".") or type(error).__name__
        if status in (404, 410):
            raise Missing(f"{url} does not exist.")
        if status < 500 and status not in (408, 429):
            raise SelfsupError(f"Cannot read {url}: {reason}. Check your credentials and rights.")
        if attempt < retries:
            warn_once(f"Requests to {'/'.join(url.split('/')[:3])} are failing, and are retried.")
            time.sleep(min(_FIRST_WAIT * 2**attempt, 60))
    raise SelfsupError(
        f"Cannot read {url} after {retries + 1} tries: {reason}. Resume when the server is back, "
        "or raise SELFSUP_RETRIES."
    )


def _details(system: Any, path: str) -> dict[str, Any]:
    system.invalidate_cache()
    return system.info(path)


def exists(url: str) -> bool:
    try:
        return ask(url, _details)["type"] == "file"
    except Missing:
        return False


def find(url: str, pattern: bool = False) -> list[str]:
    """The URLs of the files that match a pattern, or that lie below a folder."""

    def request(system: Any, path: str) -> list[str]:
        system.invalidate_cache()
        found = system.glob(path) if pattern else system.find(path)
        start = len(path.partition("*")[0].partition("?")[0].partition("[")[0].rstrip("/"))
        return [url[: url.rindex(path[:start].lstrip("/"))] + name.lstrip("/") for name in found]

    return sorted(ask(url, request))


class RemoteFile(StoredFile):
    """Read from its copy in the cache if there is one, and otherwise in ranges."""

    def __init__(self, url: str) -> None:
        self.name = self.place = url
        self.size, self.state = self._version()
        self.copy = cache_folder() / f"{digest([url, self.state])}.shard"

    def _version(self) -> tuple[int, str]:
        details = ask(self.name, _details)
        mark = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
        return details.get("size") or 0, f"{details.get('size')}:{mark}"

    def is_kept(self) -> bool:
        with contextlib.suppress(OSError):
            return self.size in (0, self.copy.stat().st_size)
        return False

    def download(self) -> str:
        def request(system: Any, path: str) -> None:
            system.get_file(path, str(scratch))
            if self.size and scratch.stat().st_size != self.size:
                self._check()
                raise OSError("the download was cut short")

        with locked(self.copy.stem):
            if not self.is_kept():
                with atomic_path(self.copy) as scratch:
                    ask(self.name, request)
                    self._check()
        mark_used(self.copy)
        return str(self.copy)

    def _check(self) -> None:
        if self._version()[1] != self.state:
            raise self.changed()

    def open(self) -> BinaryIO:
        with contextlib.suppress(OSError):
            if self.is_kept():
                return open(self.copy, "rb")
        return io.BufferedReader(_Ranges(self), _BLOCK)

    def read(self, offset: int, length: int) -> bytes:
        with contextlib.suppress(OSError), open(self.copy, "rb") as file:
            if len(data := os.pread(file.fileno(), length, offset)) == length:
                return data

        def request(system: Any, path: str) -> bytes:
            try:
                data = system.cat_file(path, start=offset, end=offset + length)
            finally:
                self._check()
            if len(data) > length:
                raise SelfsupError(
                    f"{self.name} does not fit in the cache, and its server sends no parts of "
                    "files. Raise SELFSUP_CACHE_MB."
                )
            if len(data) < length:
                raise OSError("the answer was cut short")
            return data

        return ask(self.name, request) if length else b""


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, max(min(len(buffer), self._file.size - self._at), 0))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def fetch(urls: Sequence[str], notes: list[str]) -> list[RemoteFile]:
    """The files of one set. They are downloaded if all of them fit in the cache."""
    files = [RemoteFile(url) for url in progress(urls, "Finding files", len(urls))]
    for file in files:
        mark_used(file.copy)
    wanted = [file for file in files if not file.is_kept()]
    if not wanted or has_room(sum(file.size for file in wanted)):
        for file in progress(wanted, "Downloading", len(wanted)):
            file.download()
    else:
        notes.append(
            f"The set's {sum(file.size for file in files) / 2**20:,.0f} MB do not fit in the "
            "cache (SELFSUP_CACHE_MB), so each image is fetched whenever it is read."
        )
    return files


class UrlSet(ImageSet):
    """Image files at URLs. Their copies are good for as long as the list's `state` holds."""

    def __init__(self, names: NameTable, root: str, state: str, max_pixels: int) -> None:
        self._names, self._root, self._state, self.max_pixels = names, root, state, max_pixels

    def __len__(self) -> int:
        return len(self._names)

    def path(self, index: int) -> str:
        name = self._names[index]
        return name if is_url(name) else f"{self._root}/{name}"

    def encoded(self, index: int) -> bytes:
        url = self.path(index)
        key = digest([url, self._state])
        copy = cache_folder() / "images" / key[:2] / key[2:]
        with contextlib.suppress(OSError):
            kept = copy.read_bytes()
            if kept[-16:] == hashlib.sha256(kept[:-16]).digest()[:16]:
                return kept[:-16]
        try:
            data = ask(url, lambda system, path: system.cat_file(path))
        except Missing:
            raise UnreadableImage(url, "the server has no such file") from None
        with contextlib.suppress(OSError):  # the checksum makes a partial copy harmless
            copy.parent.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(copy.parent)
            if disk.free > _FREE_SHARE * disk.total:
                copy.write_bytes(data + hashlib.sha256(data).digest()[:16])
        return data

    def fingerprint(self, indices: np.ndarray) -> Fingerprint:
        return Fingerprint(digest(map(self.path, indices.tolist())), self._state)
