"""Files at an fsspec URL: read with retries, and copied to the cache folder if there is room."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import shutil
import string
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import numpy as np

from selfsup.console import progress, warn_once
from selfsup.data.fingerprints import Fingerprint, digest
from selfsup.data.images import ImageSet
from selfsup.data.names import NameTable, is_http, is_url, without_query
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.store.cache_folder import cache_folder, locked, make_room_for, mark_used
from selfsup.data.store.stored import StoredFile
from selfsup.data.threads import for_each_image
from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.atomic import atomic_path

T = TypeVar("T")

_RETRIES = 7
_FIRST_WAIT = 0.5  # seconds, doubled each time up to a minute
_BLOCK = 2**23  # bytes to request at once when a file is read from start to end
_FREE_SHARE = 0.1  # of the disk, below which no more images of a list are kept
_REQUESTS = 16  # at once, when asking for the versions of a list's images
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "Last-Modified", "created")


class Missing(SelfsupError):
    """The server answered that it has no such file."""


class Forbidden(SelfsupError):
    """The server refused. S3 does that for a missing file too, if the bucket cannot be listed."""


async def _http_client(**stated: Any) -> Any:
    """Unlike aiohttp's default, it uses proxies, and lets a download last while bytes arrive."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
    usual: dict[str, Any] = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return aiohttp.ClientSession(**usual | stated)


def _file_system(url: str) -> tuple[Any, str]:
    """Called for each request, because a forked worker needs connections of its own."""
    import fsspec

    try:
        if not is_http(url):
            return fsspec.core.url_to_fs(url)
        as_written = "?" in url  # a signature holds only for that spelling
        system = fsspec.filesystem("http", get_client=_http_client, encoded=as_written)
        return system, quote(url, string.punctuation) if as_written else url
    except ImportError as error:
        if url.startswith(("s3", "http")):
            extra = "s3" if url.startswith("s3") else "remote"
            raise missing_extra(f"The package that reads {url}", extra) from None
        raise SelfsupError(f"Cannot read {url}: {error}. Add it with pip install.") from None
    except ValueError as error:
        raise SelfsupError(f"Cannot read {url}: {error}.") from None


def _with_retries(url: str, request: Callable[[Any, str], T]) -> T:
    """Call `request(file system, path)`. Retry unless the file is missing or forbidden."""
    retries = os.environ.get("SELFSUP_RETRIES") or str(_RETRIES)
    if not retries.isdecimal():
        raise SelfsupError(f"SELFSUP_RETRIES must be a whole number, but is '{retries}'.")
    name = without_query(url)  # which may be a secret
    for attempt in range(int(retries) + 1):
        try:
            return request(*_file_system(url))
        except SelfsupError:
            raise
        except Exception as error:  # each store's library has its own exception types
            failure = error
        status = getattr(failure, "status", None)  # only errors of plain HTTP have one
        kind = type(failure).__name__
        reason = f"status {status}" if status else str(failure).replace(url, name).rstrip(".")
        if isinstance(failure, FileNotFoundError) or status == 410:
            raise Missing(f"{name} does not exist.")
        if isinstance(failure, PermissionError) or status in (401, 403):
            raise Forbidden(f"Cannot read {name}: {reason}. Check your credentials and rights.")
        if kind in ("NoCredentialsError", "PartialCredentialsError"):  # botocore's
            raise SelfsupError(
                f"Cannot read {name}: {reason}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or FSSPEC_S3_ANON=true for a public bucket."
            )
        if attempt < int(retries):
            server = "/".join(name.split("/")[:3])
            warn_once(f"Requests to {server} are failing ({kind}), and are retried.")
            time.sleep(min(_FIRST_WAIT * 2**attempt, 60))
    raise SelfsupError(
        f"Cannot read {name} after {attempt + 1} tries: {reason or kind}. Resume when the server "
        "is back, or raise SELFSUP_RETRIES."
    )


def _details(system: Any, path: str) -> dict[str, Any]:
    system.invalidate_cache()
    try:
        return system.info(path)
    except FileNotFoundError:
        if not is_http(path):
            raise
        # Over HTTP, `info` reports every failure as a missing file. A read raises the true error.
        system.cat_file(path, start=0, end=1)
        raise ConnectionError("the server did not give the file's size") from None


def _version(details: dict[str, Any]) -> Any:
    return next((details[key] for key in _VERSION_KEYS if details.get(key)), "")


def joined(root: str, name: str) -> str:
    """The URL of a file in a folder. In its name, `#`, `%` and `?` are ordinary characters."""
    return name if is_url(name) else f"{root}/{quote(name) if is_http(root) else name}"


def exists(url: str) -> bool:
    try:
        return _with_retries(url, _details)["type"] == "file"
    except (Missing, Forbidden):
        return False


def find(url: str, pattern: bool = False) -> list[str]:
    """The URLs of the files that match a pattern, or that are anywhere below a folder."""

    def request(system: Any, path: str) -> list[str]:
        system.invalidate_cache()
        found = system.glob(path) if pattern else system.find(path)
        # fsspec lists paths without the start of the URL, such as `s3://`. Put that back.
        fixed = path.partition("*")[0].partition("?")[0].partition("[")[0].strip("/")
        return [url[: url.rindex(fixed)] + name.lstrip("/") for name in found]

    return sorted(_with_retries(url, request))


class RemoteFile(StoredFile):
    """A large file that is read from its copy in the cache, or without one in byte ranges."""

    def __init__(self, url: str) -> None:
        self.name, self.place = without_query(url), url
        self.size, self.state = self._size_and_state()
        self.copy = cache_folder() / f"{digest([url, self.state])}.shard"
        with contextlib.suppress(OSError):
            if self.size and self.copy.stat().st_size != self.size:
                self.copy.unlink()

    def _size_and_state(self) -> tuple[int, str]:
        details = _with_retries(self.place, _details)
        return details.get("size") or 0, f"{details.get('size')}:{_version(details)}"

    def _check_unchanged(self) -> None:
        if self._size_and_state()[1] != self.state:
            raise self.changed()

    def download(self) -> str:
        """Make sure that the cache has a copy, and return its path."""

        def request(system: Any, path: str) -> None:
            system.get_file(path, str(scratch))
            self._check_unchanged()
            if self.size and scratch.stat().st_size != self.size:
                raise OSError("the download was cut short")

        with locked(self.copy.stem):
            if not self.copy.exists():
                with atomic_path(self.copy) as scratch:
                    _with_retries(self.place, request)
        mark_used(self.copy)
        return str(self.copy)

    def open(self) -> BinaryIO:
        from fsspec.spec import AbstractBufferedFile

        with contextlib.suppress(OSError):
            return open(self.copy, "rb")
        # fsspec seeks and buffers, and `read` adds the retries.
        file = AbstractBufferedFile(None, self.name, block_size=_BLOCK, size=self.size)
        file.cache.fetcher = lambda start, end: self.read(start, end - start)
        return file

    def read(self, offset: int, length: int) -> bytes:
        with contextlib.suppress(OSError), open(self.copy, "rb") as file:
            if len(data := os.pread(file.fileno(), length, offset)) == length:
                return data

        def request(system: Any, path: str) -> bytes:
            try:
                data = system.cat_file(path, start=offset, end=offset + length)
            finally:
                self._check_unchanged()
            if len(data) > length:
                raise SelfsupError(
                    f"{self.name} does not fit in the cache, and its server cannot send parts of "
                    "a file. Raise SELFSUP_CACHE_MB."
                )
            if len(data) < length:
                raise OSError("the answer was cut short")
            return data

        return _with_retries(self.place, request) if length else b""


def fetch(urls: Sequence[str], notes: list[str]) -> list[RemoteFile]:
    """The files of one set. They are downloaded if all of them fit in the cache."""
    files = [RemoteFile(url) for url in progress(urls, "Finding files", len(urls))]
    if make_room_for({file.copy: file.size for file in files}):
        for file in progress(files, "Downloading", len(files)):
            file.download()
    else:
        notes.append(
            f"The set's {sum(file.size for file in files) / 2**20:,.0f} MB do not fit in the "
            "cache (SELFSUP_CACHE_MB), so each image is fetched whenever it is read."
        )
    return files


class UrlSet(ImageSet):
    """The image files of a list. Each is downloaded again only if the server's has changed."""

    def __init__(self, names: NameTable, root: str, max_pixels: int) -> None:
        self._names, self._root, self.max_pixels = names, root, max_pixels
        # Forked workers share this mapping, so that a command asks once about each image.
        self._versions = np.frombuffer(mmap.mmap(-1, 8 * len(names) + 8), np.uint64)[1:]

    def __len__(self) -> int:
        return len(self._names)

    def path(self, index: int) -> str:
        return joined(self._root, self._names[index])

    def _request(self, index: int, request: Callable[[Any, str], T]) -> T:
        try:
            return _with_retries(self.path(index), request)
        except Missing:
            raise UnreadableImage(self.path(index), "the server has no such file") from None

    def _version_of(self, index: int) -> int:
        def request(system: Any, path: str) -> str:
            details = _details(system, path)
            return digest([details.get("size"), _version(details) or system.cat_file(path)])

        if not self._versions[index]:
            self._versions[index] = int(self._request(index, request)[:15], 16)
        return int(self._versions[index])

    def encoded(self, index: int) -> bytes:
        key, version = digest([self.path(index)]), b"%d" % self._version_of(index)
        # A copy ends with a checksum, so an outdated or partly written one is never used.
        copy = cache_folder() / "images" / key[:2] / key[2:]
        with contextlib.suppress(OSError):
            kept = copy.read_bytes()
            if kept[-32:] == hashlib.sha256(version + kept[:-32]).digest():
                return kept[:-32]
        data = self._request(index, lambda system, path: system.cat_file(path))
        with contextlib.suppress(OSError):
            copy.parent.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(copy.parent)
            if disk.free > _FREE_SHARE * disk.total:
                copy.write_bytes(data + hashlib.sha256(version + data).digest())
        return data

    def fingerprint(self, indices: np.ndarray) -> Fingerprint:
        rows = indices.tolist()
        versions = for_each_image(
            lambda place: self._version_of(rows[place]), len(rows), "Finding images", _REQUESTS
        )
        return Fingerprint(digest(map(self.path, rows)), digest(versions))
