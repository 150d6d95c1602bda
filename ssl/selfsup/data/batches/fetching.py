"""torch's DataLoader, watched from outside, so that no fault of a worker hangs or crashes a run.

Its own timeout misses a worker that stops while it hands a batch over, and it reports a dead one
by an exception wherever the main thread happens to be.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import queue
import re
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


class _Piped:
    """A batch for which shared memory had no room."""

    def __init__(self, batch: Any) -> None:
        self.content = io.BytesIO()
        torch.save(batch, self.content)

    def open(self) -> Any:
        warn_once(
            "Shared memory (/dev/shm) has no room for the batches, so they reach training by a "
            "slower way. Give a container --shm-size=8g, or lower --workers."
        )
        self.content.seek(0)
        return torch.load(self.content, weights_only=False)  # our own worker wrote it


def _share(value: Any) -> None:
    if isinstance(value, torch.Tensor):
        value.share_memory_()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _share(item)


class _Requests(Dataset):
    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._deliver(request)
        except SelfsupError as error:
            return SelfsupError(str(error))  # raised in a worker, it would gain a traceback

    def _deliver(self, request: Any) -> Any:
        try:
            batch = self.make(*request)
            _share(batch)  # left to the worker's queue, a failure would lose the batch
            return batch
        except RuntimeError as error:
            if not (unplaced := re.search(r"</(torch_\w+)>", str(error))):
                raise
            Path("/dev/shm", unplaced[1]).unlink(missing_ok=True)  # which torch leaves behind
        # What knows that it runs in a worker makes its batch in shared memory from the start.
        info, worker_state._worker_info = worker_state._worker_info, None
        try:
            return _Piped(self.make(*request))
        finally:
            worker_state._worker_info = info


def _unchanged(batch: Any) -> Any:
    return batch


class _Watched:
    """Only a thread of its own touches the loader, so that waiting for that can always end."""

    def __init__(self, loader: Any, timeout: float) -> None:
        self.workers, self.timeout = loader._workers, timeout
        signal_handling._remove_worker_pids(id(loader))
        loader._worker_pids_set = False
        self.asked: queue.SimpleQueue[bool] = queue.SimpleQueue()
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
        began = time.monotonic()
        with waiting("the loader workers' next batch", after=30):
            while True:
                try:
                    answer = self.answers.get(timeout=0.5)
                    break
                except queue.Empty:
                    self._check_workers()
                if 0 < self.timeout < time.monotonic() - began:
                    raise SelfsupError(
                        f"No batch arrived within {self.timeout:g} s. Check the storage, or raise "
                        "`timeout`."
                    )
        if isinstance(answer, OSError | EOFError):
            time.sleep(0.2)  # a dying worker's socket closes before it counts as dead
        if isinstance(answer, Exception):
            self._check_workers()
            if "Too many open files" in str(answer) or "items of ancdata" in str(answer):
                raise SelfsupError(
                    "The loader has run out of open files. Raise the limit (ulimit -n 65536), or "
                    "lower --workers."
                ) from answer
            raise answer
        return answer.open() if isinstance(answer, _Piped) else answer

    def _check_workers(self) -> None:
        if any(worker.exitcode for worker in self.workers):
            raise SelfsupError(
                "A loader worker was killed, usually for want of memory or of room in /dev/shm. "
                "Lower --workers or --batch-size, or give a container a larger --shm-size."
            )

    def close(self) -> None:
        self.asked.put(False)
        self.thread.join(_GRACE)
        for worker in self.workers:
            worker.kill()  # a stuck one ignores the SIGTERM that torch sends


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
            generator=torch.Generator(),  # or it would draw from the training stream
        )
        watched = _Watched(iter(loader), timeout)
    with contextlib.closing(watched):
        while (batch := watched.take()) is not _END:
            yield batch
