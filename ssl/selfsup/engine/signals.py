"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request to save and stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from selfsup.data.batches.workers import STOP_SIGNALS


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint was saved in `work_dir`."""

    def __init__(self, number: int, work_dir: Path) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}; saved in {work_dir}.")
        self.number = number
        self.work_dir = work_dir


@contextlib.contextmanager
def stop_requests(request: Callable[[int], None]) -> Iterator[None]:
    """Call `request` with the number of each stop signal. A second Ctrl-C aborts at once.

    Other signals may repeat: a scheduler sends one to every process, and the launcher passes
    its own on.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        request(number)

    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)
