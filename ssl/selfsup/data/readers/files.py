"""Finding a set's files and split folders, for every kind of set."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from selfsup.data.names import is_document, is_hidden, preferred, split_word
from selfsup.data.readers.texts import Texts
from selfsup.errors import SelfsupError


class Listing(NamedTuple):
    """The sorted names of a folder's files and of its subfolders."""

    files: list[str]
    folders: list[str]


def list_folder(folder: str | Path, hidden: bool = False) -> Listing:
    found = Listing([], [])
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if hidden or not is_hidden(entry.name):
                    # DirEntry.is_dir is faster, but raises for a link that leads to itself.
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (found.folders if is_folder else found.files).append(entry.name)
    except OSError as error:
        raise SelfsupError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return Listing(sorted(found.files), sorted(found.folders))


def _list_if_possible(folder: str) -> Listing:
    try:
        return list_folder(folder)
    except SelfsupError:
        return Listing([], [])


_lister: ContextVar[Callable[[str], Listing]] = ContextVar("lister", default=_list_if_possible)


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Cache `look_into`: each format asks about the same folders, which may be huge."""
    token = _lister.set(functools.lru_cache(maxsize=128)(_lister.get()))
    try:
        yield
    finally:
        _lister.reset(token)


def look_into(folder: str | Path) -> Listing:
    """For recognising a layout: what a folder holds, or nothing if it cannot be listed."""
    return _lister.get()(os.path.abspath(folder))


def walk(
    root: str | Path,
    prefix: str = "",
    above: frozenset[str] = frozenset(),
    lister: Callable[[str], Listing] = list_folder,
) -> Iterator[tuple[str, Listing]]:
    """Each folder below `root`, as a prefix such as `a/b/`, and what it holds.

    Links are followed, but not back into a folder that the walk is inside. A subfolder that the
    caller removes from the listing is skipped.
    """
    folder = os.path.join(root, prefix)
    real = os.path.realpath(folder)
    if real not in above:
        files, folders = lister(folder)
        yield prefix, (found := Listing(files, list(folders)))
        for name in found.folders:
            yield from walk(root, f"{prefix}{name}/", above | {real}, lister)


def files_in(folder: Path, *suffixes: str, deep: bool = False) -> list[Path]:
    """The files with one of `suffixes`, sorted by path. `deep` includes the subfolders."""
    places = walk(folder, lister=look_into) if deep else [("", look_into(folder))]
    names = (prefix + name for prefix, found in places for name in preferred(found.files))
    chosen = [name for name in names if name.lower().endswith(suffixes)]
    return [folder / name for name in sorted(chosen, key=lambda name: name.split("/"))]


def by_stem(paths: Iterable[Path], root: Path | None = None) -> dict[str, list[Path]]:
    """Files by their name without its extension, or by such a path from `root`."""
    found: dict[str, list[Path]] = {}
    for path in paths:
        stem = str(path.relative_to(root).with_suffix("")) if root else path.stem
        found.setdefault(stem, []).append(path)
    return found


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in look_into(folder).folders]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that is a folder here, as spelled or in lower, title or upper case."""
    spellings = (s for name in names for s in (name, name.lower(), name.title(), name.upper()))
    return next((folder / name for name in spellings if (folder / name).is_dir()), None)


def split_folders(folder: Path) -> dict[str, list[Path]]:
    """The folders such as `train`, `valid` and `val2017` in `folder`, by split."""
    found: dict[str, list[Path]] = {}
    for inner in subfolders(folder):
        if word := split_word(inner.name):
            found.setdefault(word, []).append(inner)
    return found


def wrapped(folder: str | Path) -> str | None:
    """The only subfolder, ignoring READMEs and archives. A split's folder does not count."""
    files, folders = look_into(folder)
    if len(folders) != 1 or split_word(folders[0]) == folders[0].lower():
        return None
    return os.path.join(folder, folders[0]) if all(map(is_document, files)) else None


def tails(written: str) -> list[str]:
    """A path as written, then without ever more of its folders: it may be another machine's."""
    written = written.strip().replace("\\", "/")
    parts = [part for part in written.split("/") if part not in ("", ".")]
    return [written, *("/".join(parts[at:]) for at, part in enumerate(parts) if part != "..")]


def listed_names(listing: Path, known: Container[str], texts: Texts) -> list[str]:
    """Those of `known` that a list file names. A line may add folders, an extension or columns."""
    found = {}
    for number, line in texts.lines(listing):
        written = (line.strip('"'), line.split()[0])
        names = (*written, *(os.path.splitext(name)[0] for name in reversed(written)))
        if name := next((tail for own in names for tail in tails(own) if tail in known), None):
            found[name] = number
        elif not line.startswith("#"):
            raise SelfsupError(
                f"{listing}, line {number}: '{line}' does not name one image of the set. Correct "
                "the line, or rename the list to go by the folders alone."
            )
    return list(found)


def locate(written: str, homes: Sequence[Path]) -> Path | None:
    """The file or folder that an annotation names: its longest tail that one of `homes` holds."""
    places = (os.path.join(home, tail) for tail in tails(written) for home in homes)
    return next((Path(os.path.abspath(p)) for p in places if os.path.exists(p)), None)
