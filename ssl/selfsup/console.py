"""Messages and progress for people. Only the first process speaks, except for errors."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import shlex
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("selfsup")
_said: set[str] = set()
_quiet = False


class SelfsupWarning(UserWarning):
    """What the command line prints as a warning, a quiet function issues as this."""


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """`text` with escapes for what the console cannot show, such as a name that is not UTF-8."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def quoted(word: object) -> str:
    """`word` as one argument of a shell command. Use it in every line that is meant for pasting."""
    text = str(word)
    # Double quotes are easier to read around single ones, where nothing in them is special.
    return f'"{text}"' if "'" in text and not re.search(r'["$`\\!]', text) else shlex.quote(text)


class _Console(logging.Handler):
    """Looks `sys.stdout` up for each record, so notebooks and redirection see the output."""

    def emit(self, record: logging.LogRecord) -> None:
        everywhere = record.levelno >= logging.ERROR or getattr(record, "every_process", False)
        if not (everywhere or _is_first_process()):
            return
        if _quiet:
            if record.levelno >= logging.WARNING:
                warnings.warn_explicit(record.getMessage(), SelfsupWarning, "selfsup", 0)
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(printable(prefix + record.getMessage()), flush=True)
        except OSError:
            pass  # a closed pipe or a full disk must not end a run


logger.addHandler(_Console(logging.INFO))
logger.setLevel(logging.DEBUG)
logger.propagate = False


def warn_once(message: str, level: int = logging.WARNING) -> None:
    """Log a message only the first time that it comes up in a run."""
    if message not in _said:
        _said.add(message)
        logger.log(level, message)


def forget_warnings() -> None:
    """Let `warn_once` repeat itself: a new run starts."""
    _said.clear()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Print nothing meanwhile. Warnings become Python's, and log files still get every line."""
    global _quiet
    before, _quiet = _quiet, True
    forget_warnings()
    try:
        yield
    finally:
        _quiet = before


def duration(seconds: float) -> str:
    """`seconds` as H:MM:SS."""
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"


@functools.cache
def _bar(terminal: bool) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if terminal:
                return super().display(msg, pos)
            if msg is None:
                print(self, file=sys.stderr, flush=True)
            return False

    Bar.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed run would leak
    return Bar


def progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield `items`, showing how far slow work is: in place on a terminal, else in rare lines."""
    terminal = sys.stderr.isatty()
    lines = "{desc}: {n:,}/{total:,}, {remaining} left"
    yield from _bar(terminal)(
        items,
        label,
        total,
        disable=_quiet or not (total and _is_first_process()),
        delay=2 if terminal else 15,
        mininterval=0.5 if terminal else 15,
        miniters=1,
        leave=False,
        bar_format=None if terminal else lines,
    )


@dataclass(eq=False)
class _Wait:
    what: str
    since: float
    due: float


_waits: list[_Wait] = []
_announcer: threading.Thread | None = None


def _announce_waits() -> None:
    while True:
        time.sleep(0.5)
        for wait in _waits[-1:]:  # the innermost says most
            if (waited := time.monotonic() - wait.since) >= wait.due:
                wait.due = waited + min(max(waited, 30), 600)
                # The second process speaks too, since the first may be the one that is waited for.
                number = os.environ.get("RANK", "0")
                who = "Waiting" if number == "0" else f"Process {number} is waiting"
                logger.info(
                    f"{who} for {wait.what} ({duration(waited)} so far).",
                    extra={"every_process": number == "1"},
                )


@contextlib.contextmanager
def waiting(what: str, after: float = 15) -> Iterator[None]:
    """Say 'Waiting for `what`' once the block has taken `after` seconds, and then now and again."""
    global _announcer
    if _announcer is None or not _announcer.is_alive():
        _announcer = threading.Thread(target=_announce_waits, name="waits", daemon=True)
        _announcer.start()
    wait = _Wait(what, time.monotonic(), after)
    _waits.append(wait)
    try:
        yield
    finally:
        _waits.remove(wait)
