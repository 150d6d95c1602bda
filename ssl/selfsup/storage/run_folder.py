"""A run's folder: who may write to it, and which checkpoint is its last."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import logging
import math
import os
import pprint
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from selfsup.console import logger, warn_once
from selfsup.errors import SelfsupError
from selfsup.storage import auto, metrics
from selfsup.storage.atomic import PARTIAL, atomic_path, write_json, write_text
from selfsup.storage.checkpoint import (
    DamagedFile,
    epochs_done,
    is_sound,
    load_checkpoint,
    plain,
    save_checkpoint,
)
from selfsup.storage.records import check_version, read_json_or_empty
from selfsup.storage.work_folders import check_work_dir, holds_run, owner_of

FORMAT_VERSION = 1
POINTER = "last_checkpoint"
SUMMARY = "run.json"
_NUMBERED = re.compile(r"(epoch|iter)_(\d+)\.pth")


def _numbered(folder: Path) -> list[tuple[str, int, Path]]:
    found = ((_NUMBERED.fullmatch(path.name), path) for path in folder.glob("*.pth"))
    return sorted((match[1], int(match[2]), path) for match, path in found if match)


def _pointed_at(folder: Path) -> Path | None:
    """The file that the pointer names. Its path is ignored, so that a folder can be moved."""
    with contextlib.suppress(OSError, ValueError):
        if name := Path(os.fsdecode((folder / POINTER).read_bytes()).strip()).name:
            return folder / name
    return None


def load_last(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The run's last checkpoint, or the latest sound one if that is damaged."""
    last = _pointed_at(folder)
    others = [path for _, _, path in _numbered(folder) if path != last]
    if last is not None:
        try:
            if last.exists():
                return last, load_checkpoint(last)
            logger.warning(f"{last} is missing.")
        except DamagedFile:
            logger.warning(f"{last} is damaged.")
    latest = None
    for path in sorted(others, key=lambda path: -(epochs_done(path) or math.inf)):
        try:
            latest = path, load_checkpoint(path)
            break
        except DamagedFile:
            logger.warning(f"{path} is damaged.")
    if latest is None and (last is not None or others):
        raise SelfsupError(f"No checkpoint in {folder} can be read. Start in a new --work-dir.")
    if latest is not None and last is not None:
        logger.warning(f"Falling back to {latest[0]}.")
    return latest


def read_summary(folder: Path) -> dict[str, Any]:
    summary = read_json_or_empty(folder / SUMMARY)
    check_version(summary.get("format_version", 1), FORMAT_VERSION, folder)
    return summary


def resolve_checkpoint(folder: str | Path) -> Path:
    """The checkpoint that a run folder stands for: its last sound one.

    Says so if best.pth scored higher.
    """
    folder = Path(folder)
    if owner_of(folder) == "auto":
        auto.Search.open(folder).require_winner()
    path = _pointed_at(folder)
    if path is None or not is_sound(path):
        found = load_last(folder)
        if found is None:
            raise SelfsupError(f"{folder} holds no checkpoint. Is it a run folder?")
        return found[0]  # the summary's scores are another checkpoint's
    summary = read_summary(folder)
    monitor, best = summary.get("monitor"), summary.get("best")
    last = summary.get("scores", {}).get(monitor)
    if best and last is not None and best["score"] != last:
        warn_once(
            f"Using the last checkpoint, {path.name}: {monitor} {last:.4g}. "
            f"{folder / 'best.pth'} scored {best['score']:.4g} at epoch {best['epoch']}, "
            "which is partly luck.",
            logging.INFO,
        )
    return path


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the checkpoint that it stops."""


class RunFolder:
    """The writing side, used by the first process only."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def claim(self, *, continuing: bool, command: str = "train") -> Iterator[RunFolder]:
        """Lock the folder and copy the log into it. The lock dies with the process."""
        check_work_dir(self.path, command)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise SelfsupError(f"Cannot use {self.path} for the run: {error.strerror}.") from None
        with lock:
            self._lock(lock.fileno())
            if not continuing and holds_run(self.path):
                raise SelfsupError(
                    f"{self.path} already holds a run. Continue it with --resume, "
                    "or choose another --work-dir."
                )
            for leftover in filter(Path.is_file, self.path.glob(f"{PARTIAL}*")):
                leftover.unlink()
            log = _LogFile(self.path / "train.log", encoding="utf-8", errors="backslashreplace")
            log.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            logger.addHandler(log)
            try:
                yield self
            finally:
                logger.removeHandler(log)
                with contextlib.suppress(OSError):
                    log.close()

    def _lock(self, descriptor: int) -> None:
        # lockf, because forked loader workers would inherit an flock and outlive a kill with it.
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise SelfsupError(
                    f"Another run is using {self.path}. Stop it, or choose another --work-dir."
                ) from None
            logger.warning(f"{self.path} cannot be locked: keep other runs out of it yourself.")

    def continue_from(self, source: Path) -> None:
        """Copy the files that go with `source` from its folder, or set later ones aside here."""
        if source.parent != self.path:
            for name in ("initial.pth", *(path.name for path in source.parent.glob("best*.pth"))):
                if (source.parent / name).is_file():
                    with atomic_path(self.path / name) as copy:
                        shutil.copyfile(source.parent / name, copy)
            return
        done = epochs_done(source) or 0
        later = [path for *_, path in _numbered(self.path) if (epochs_done(path) or 0) > done]
        write_text(self.path / POINTER, str(source))
        if later:
            folders = (self.path / f"superseded_{number}" for number in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            aside.mkdir()
            for path in (*self.path.glob("best*.pth"), *self.path.glob(metrics.FILE_NAME)):
                shutil.copyfile(path, aside / path.name)
            for path in later:
                path.rename(aside / path.name)
            logger.warning(f"What the run wrote after {source.name} is kept in {aside}.")

    def warn_of_later_best(self, epoch: int) -> None:
        """Warn if best.pth is later than the checkpoint that the run resumes from."""
        with contextlib.suppress(SelfsupError):
            if (own := load_checkpoint(self.path / "best.pth")["meta"]["epoch"]) > epoch:
                logger.warning(
                    f"best.pth is from epoch {own}, after the resumed checkpoint. It stays "
                    f"until a validation beats the best score up to epoch {epoch}."
                )

    def write_config(self, config: Mapping[str, Any]) -> None:
        """config.py starts the same run again; config.json is for readers that run no code."""
        values = plain(config)
        lines = (
            f"{key} = {pprint.pformat(value, width=90, sort_dicts=False)}\n"
            for key, value in values.items()
        )
        write_text(self.path / "config.py", "".join(lines))
        write_json(self.path / "config.json", values)

    def require(self) -> None:
        """Stop if the folder has gone. Writing on would recreate only a part of it."""
        if not self.path.is_dir():
            raise SelfsupError(
                f"The run folder {self.path} was deleted or moved while the run was writing to "
                "it. If it was moved, continue with --resume and its new path."
            )

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.require()
        write_json(self.path / SUMMARY, {"format_version": FORMAT_VERSION, **summary})

    def add_checkpoint(self, content: Mapping[str, Any], kind: str, number: int, keep: int) -> Path:
        """Write, then point, then prune: a crash at any moment leaves a last checkpoint."""
        path = self.path / f"{kind}_{number}.pth"
        save_checkpoint(content, path)
        write_text(self.path / POINTER, str(path.resolve()))
        older = [old for its, n, old in _numbered(self.path) if its == kind and n <= number]
        for old in older[:-keep] if keep > 0 else []:
            old.unlink()
        return path
