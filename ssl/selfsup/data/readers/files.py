"""Finding a set's files and split folders, for every kind of set."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from selfsup.data.names import is_hidden, is_paper, preferred, split_word
from selfsup.errors import SelfsupError


class Listing(NamedTuple):
    """The sorted names of a folder's files and of its subfolders."""

    files: list[str]
    folders: list[str]


_listings: ContextVar[dict[str, Listing] | None] = ContextVar("listings", default=None)


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Remember what folders hold: each format asks, and a folder may have a million files."""
    known = _listings.get()
    token = _listings.set({} if known is None else known)
    try:
        yield
    finally:
        _listings.reset(token)


def list_folder(folder: str | Path, hidden: bool = False) -> Listing:
    found = Listing([], [])
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if hidden or not is_hidden(entry.name):
                    (found.folders if _is_folder(entry) else found.files).append(entry.name)
    except OSError as error:
        raise SelfsupError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return Listing(sorted(found.files), sorted(found.folders))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def look_into(folder: str | Path) -> Listing:
    """For recognising a layout: what a folder holds, or nothing if it cannot be listed."""
    known, key = _listings.get(), os.path.abspath(folder)
    if known is not None and key in known:
        return known[key]
    try:
        found = list_folder(folder)
    except SelfsupError:
        found = Listing([], [])
    if known is not None:
        known[key] = found
    return found


def walk(
    root: str | Path,
    prefix: str = "",
    above: frozenset[str] = frozenset(),
    lister: Callable[[str], Listing] = list_folder,
) -> Iterator[tuple[str, Listing]]:
    """Each folder below `root`, as a prefix such as `a/b/`, and what it holds.

    Links are followed, but not back into a folder that the walk is inside. A subfolder that the
    caller removes from the listing is passed over.
    """
    folder = os.path.join(root, prefix)
    real = os.path.realpath(folder)
    if real not in above:
        files, folders = lister(folder)
        yield prefix, (found := Listing(files, list(folders)))
        for name in found.folders:
            yield from walk(root, f"{prefix}{name}/", above | {real}, lister)


def files_in(folder: Path, *suffixes: str, deep: bool = False) -> list[Path]:
    places = walk(folder, lister=look_into) if deep else [("", look_into(folder))]
    names = [prefix + name for prefix, found in places for name in preferred(found.files)]
    if deep:  # a subfolder's files stand where its name does
        names.sort(key=lambda name: name.split("/"))
    return [folder / name for name in names if name.lower().endswith(suffixes)]


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in look_into(folder).folders]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that is a folder here, as spelled or in lower, title or upper case."""
    for name in names:
        for spelling in (name, name.lower(), name.title(), name.upper()):
            if (folder / spelling).is_dir():
                return folder / spelling
    return None


def split_folders(folder: Path) -> dict[str, list[Path]]:
    """The folders such as `train`, `valid` and `val2017` in `folder`, by split."""
    found: dict[str, list[Path]] = {}
    for inner in subfolders(folder):
        if word := split_word(inner.name):
            found.setdefault(word, []).append(inner)
    return found


def wrapped(folder: str | Path) -> str | None:
    """The one subfolder, if a folder has nothing else but papers: unpacking leaves such ones."""
    files, folders = look_into(folder)
    if len(folders) != 1 or split_word(folders[0]) == folders[0].lower():
        return None
    return os.path.join(folder, folders[0]) if all(map(is_paper, files)) else None


def tails(written: str) -> Iterator[str]:
    """A path as written, then ever shorter ends of it: it may come from another machine."""
    written = written.strip().replace("\\", "/")
    yield written
    parts = [part for part in written.split("/") if part not in ("", ".")]
    for start in range(len(parts)):
        if (tail := "/".join(parts[start:])) != written and parts[start] != "..":
            yield tail


def peek(path: Path, size: int = 65536) -> bytes:
    """The start and end of a file, comparable with ASCII even if the file is UTF-16."""
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            start = file.read(size)
            file.seek(max(file.tell(), path.stat().st_size - size))
            return (start + file.read(size)).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except OSError:
        return b""
