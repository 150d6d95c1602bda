"""The one rule for outputs: a command replaces only its own earlier output, if that is unchanged.

A command writes into a hidden draft folder, and its files are moved into place together. A hidden
record beside them holds their checksums, by which the next command recognises them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.storage.atomic import (
    NO_SPACE,
    CannotWrite,
    check_writable,
    flush,
    move_together,
    scratch_folder,
    turn_in,
    write_json,
)
from selfsup.storage.records import check_version, read_json_or_empty
from selfsup.storage.work_folders import is_reserved

FORMAT_VERSION = 1
_drafts: dict[Path, Output] = {}


class Output:
    """The files that one command writes into `folder`.

    Args:
        kind: What they are, such as 'export'. An output never replaces one of another kind.
        name: The main file, if the user named one and not only the folder.
        inputs: What the command reads: paths, in any nesting of lists and dicts.
        adopt: Whether files from before there were records count as this output's own.
    """

    def __init__(
        self, folder: str | Path, kind: str, name: str = "", inputs: Any = (), adopt: bool = False
    ) -> None:
        self.folder, self.kind, self.name = Path(folder).expanduser(), kind, name
        self._inputs, self._adopt = inputs, adopt
        self._record = self.folder / f".{name or kind}.selfsup"

    def recorded(self) -> dict[str, list[str]]:
        """The checksums of what this output has written before, by path inside the folder."""
        record = read_json_or_empty(self._record)
        check_version(record.get("format_version", 1), FORMAT_VERSION, self._record)
        return record.get("files", {}) if record.get("kind") == self.kind else {}

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless all of `names` may be written. One that ends in '/' is a whole folder."""
        with turn_in(self.folder):
            self._check(names)

    def _check(self, names: Iterable[str]) -> None:
        recorded = self.recorded()
        for name in names:
            found = _files_in(self.folder / name, self.folder) if name.endswith("/") else [name]
            for each in found:
                check_writable(self.folder / each)
                if reason := self._objection(self.folder / each, recorded.get(each)):
                    raise SelfsupError(f"Will not overwrite {self.folder / each}: {reason}")

    def _objection(self, path: Path, checksums: list[str] | None) -> str | None:
        if not self._adopt and is_reserved(path):
            return "that name belongs to the run in its folder. Choose another."
        if not os.path.lexists(path):
            return None
        if path.is_symlink() or not path.is_file():
            return "it is a link or a device. Choose another name."
        if _identity(path) in self._read:
            return "it is one of this command's inputs. Choose another name."
        if checksums is not None:
            unchanged = _checksum(path) in checksums
            return None if unchanged else "it has been changed. Move it, or choose another name."
        if self._adopt or _is_placeholder(path):
            return None
        return "this command has no record of writing it. Move it, or choose another name."

    @functools.cached_property
    def _read(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in _paths_in(self._inputs) if os.path.isfile(path)}

    @contextlib.contextmanager
    def draft(self, *names: str, prune: bool = False) -> Iterator[Path]:
        """Yield a folder whose files become the output if the block succeeds.

        `names` are checked now, and whatever was written is checked at the end. With `prune`,
        unchanged files of the earlier output that this one lacks are deleted.
        """
        self.check(names)
        check_writable(self._record)
        try:
            with scratch_folder(self.folder / (self.name or self.kind)) as scratch:
                (draft := scratch / "new").mkdir()
                with self._standing_for_folder(draft):
                    yield draft
                    self._publish(draft, prune)
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise
            raise CannotWrite.of(self.folder / self.name, error) from error

    @contextlib.contextmanager
    def _standing_for_folder(self, draft: Path) -> Iterator[None]:
        _drafts[draft] = self
        try:
            yield
        except SelfsupError as error:  # the user knows the files by their final names
            error.args = (str(error).replace(str(draft), str(self.folder)),)
            raise
        finally:
            del _drafts[draft]

    def _publish(self, draft: Path, prune: bool) -> None:
        written = {name: _checksum(draft / name) for name in _files_in(draft, draft)}
        if not written:
            return
        try:
            for name in written:
                flush(draft / name)
            self.folder.mkdir(parents=True, exist_ok=True)
            with turn_in(self.folder):
                self._check(written)
                files = self.recorded()
                earlier = files.keys() - written.keys() if prune else ()
                stale = [n for n in earlier if not self._objection(self.folder / n, files[n])]
                # The record moves first and keeps the last checksum too, so that after a kill
                # between two moves the command can still be run again.
                files |= {name: [new, *files.get(name, [])[:1]] for name, new in written.items()}
                record = {"format_version": FORMAT_VERSION, "kind": self.kind, "files": files}
                write_json(draft / self._record.name, record)
                move_together([self._record.name, *written], draft, self.folder)
                for name in stale:
                    (self.folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise CannotWrite.of(self.folder / self.name, error) from error


def check_output(
    target: str | os.PathLike[str], kind: str, inputs: Any = (), beside: Iterable[str] = ()
) -> Output:
    """Refuse before the work if the file `target`, or the names `beside` it, cannot be written."""
    target = Path(target).expanduser()
    check_writable(target)
    output = Output(target.parent, kind, target.name, inputs)
    output.check([target.name, *beside])
    return output


@contextlib.contextmanager
def output_file(
    target: str | os.PathLike[str], kind: str, inputs: Any = (), beside: Iterable[str] = ()
) -> Iterator[Path]:
    """`check_output`, and then yield the draft of `target`. Its companions go beside the draft."""
    output = check_output(target, kind, inputs, beside)
    with output.draft() as draft:
        yield draft / output.name


def reserve(draft: Path, names: Iterable[str]) -> None:
    """Refuse now, and not after the work, if `names` in the folder `draft` cannot be published."""
    if draft in _drafts:
        _drafts[draft].check(names)


def final_path(path: Path) -> Path:
    """Where a path inside a draft will be, for a message or for a file that refers to it."""
    for draft in (path, *path.parents):
        if draft in _drafts:
            return _drafts[draft].folder / path.relative_to(draft)
    return path


def _is_placeholder(path: Path) -> bool:
    """An empty file as `mktemp` makes them. Elsewhere one may mean "no objects", as in YOLO."""
    return not path.stat().st_size and path.parent.samefile(tempfile.gettempdir())


def _files_in(folder: Path, root: Path) -> list[str]:
    """The files below `folder` that are not hidden, as paths from `root`."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(p.relative_to(root).as_posix() for p in found if root == folder or _shown(p))


def _shown(path: Path) -> bool:
    return not path.name.startswith(".")  # file managers leave such files in any folder


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.path.expanduser(value)
    elif isinstance(value, Mapping | list | tuple | Iterator):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(each)


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:32]
