"""How many loader processes to start, and how they start and end."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

from selfsup.ops.orphans import exit_with

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)


def cores_per_process() -> int:
    """This process's share of the cores that the job may use on this machine."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    return max(1, (usable or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def default_workers(device_type: str) -> int:
    """All spare cores feed a GPU. On a CPU the model needs most of them itself."""
    cores = cores_per_process()
    return cores // 8 if device_type == "cpu" else min(16, max(1, cores - 1))


@contextlib.contextmanager
def starting_workers() -> Iterator[BaseContext]:
    """The multiprocessing context for workers. Stop signals are blocked until they have started.

    A terminal or a scheduler signals every process of the job. Workers must survive that, because
    the training process needs one more batch before it can save. `forkserver` is replaced with
    `spawn`: a fork server would die of the signal, and would outlive a run that is killed.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if not forks:
            resource_tracker.ensure_running()  # this unblocks the signals as a side effect
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield multiprocessing.get_context("fork" if forks else "spawn")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _print_unless_disconnected(kind: type[BaseException], *details: Any) -> None:
    """A worker loses its connection if the training process dies, which is reported elsewhere."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)


def start_worker(parent: int, _: int) -> None:
    import cv2

    cv2.setNumThreads(0)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    sys.excepthook = _print_unless_disconnected
    exit_with(parent)
