"""Runs torch's DataLoader in a thread, so that a failing worker cannot hang or crash a run.

DataLoader's own timeout misses a worker that stalls while it sends a batch. And it reports a dead
worker from a signal handler, which raises wherever the main thread happens to be.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import queue
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as worker_state

from selfsup.console import waiting, warn_once
from selfsup.data.batches.workers import start_worker, starting_workers
from selfsup.errors import SelfsupError

_END = object()
_GRACE = 2.0  # seconds for workers to end by themselves


class _Serialised(bytes):
    """A batch saved with `torch.save`, because shared memory had no room for it."""


def _share(value: Any) -> None:
    if isinstance(value, torch.Tensor):
        value.share_memory_()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _share(item)


class _Requests(Dataset):
    """Runs in a worker, and makes the batch for a request."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._shared_or_serialised(request)
        except SelfsupError as error:
            return SelfsupError(str(error))  # if raised here, torch would add a traceback to it

    def _shared_or_serialised(self, request: Any) -> Any:
        try:
            batch = self.make(*request)
            _share(batch)  # the worker's queue would do this too, but lose the batch if it failed
            return batch
        except RuntimeError:  # /dev/shm may be full. Any other cause raises again below.
            if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
                for leftover in Path("/dev/shm").glob(f"torch_{os.getpid()}_*"):
                    leftover.unlink(missing_ok=True)  # the file of the failed allocation
        # Hide the worker info, so that batches use ordinary memory.
        info, worker_state._worker_info = worker_state._worker_info, None
        try:
            torch.save(self.make(*request), saved := io.BytesIO())
            return _Serialised(saved.getvalue())
        finally:
            worker_state._worker_info = info


def _unchanged(batch: Any) -> Any:
    return batch


class _LoaderThread:
    """Takes batches from a DataLoader's iterator in a thread, so that the caller can give up."""

    def __init__(self, loader: Any, timeout: float) -> None:
        self.workers, self.timeout = loader._workers, timeout
        # Take the workers off torch's signal handler. `_check_workers` reports a dead one instead.
        signal_handling._remove_worker_pids(id(loader))
        loader._worker_pids_set = False
        self.asked: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: a batch. False: stop.
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, args=[loader], daemon=True)
        self.thread.start()

    def _serve(self, loader: Any) -> None:
        while self.asked.get():
            try:
                self.answers.put(next(loader, _END))
            except Exception as error:
                self.answers.put(error)
        loader._shutdown_workers()

    def take(self) -> Any:
        self.asked.put(True)
        with waiting("the loader workers' next batch", after=30):
            answer = self._wait()
        if isinstance(answer, Exception):
            if isinstance(answer, OSError | EOFError):
                time.sleep(0.2)  # a dying worker's socket closes before it has an exit code
            self._check_workers()
            if isinstance(answer, OSError) and answer.errno == errno.EMFILE:
                raise SelfsupError(
                    "The loader has run out of open files. Raise the limit (ulimit -n 65536), or "
                    "lower --workers."
                ) from answer
            raise answer
        if isinstance(answer, _Serialised):
            warn_once(
                "Shared memory (/dev/shm) has no room for the batches, so they are copied, which "
                "is slower. Give a container --shm-size=8g, or lower --workers."
            )
            return torch.load(io.BytesIO(answer), weights_only=False)  # our own worker wrote it
        return answer

    def _wait(self) -> Any:
        began = time.monotonic()
        while not 0 < self.timeout < time.monotonic() - began:
            with contextlib.suppress(queue.Empty):
                return self.answers.get(timeout=0.5)
            self._check_workers()
        raise SelfsupError(
            f"No batch arrived within {self.timeout:g} s. Check the storage, or raise `timeout`."
        )

    def _check_workers(self) -> None:
        if any(worker.exitcode for worker in self.workers):
            raise SelfsupError(
                "A loader worker was killed, usually because memory or /dev/shm ran out. "
                "Lower --workers or --batch-size, or give a container a larger --shm-size."
            )

    def close(self) -> None:
        self.asked.put(False)
        self.thread.join(_GRACE)
        for worker in self.workers:
            worker.kill()  # workers ignore the SIGTERM that torch sends


def fetch(
    make: Callable[..., Any], requests: Iterable[Any], workers: int, *, pin: bool, timeout: float
) -> Generator[Any, None, None]:
    """`make(*request)` for each request, in order, from worker processes."""
    with warnings.catch_warnings(), starting_workers() as context:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Requests(make),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=pin,
            multiprocessing_context=context,
            worker_init_fn=functools.partial(start_worker, os.getpid()),
            generator=torch.Generator(),  # leave the training loop's random state alone
        )
        thread = _LoaderThread(iter(loader), timeout)
    with contextlib.closing(thread):
        while (batch := thread.take()) is not _END:
            yield batch
