"""Work on every image of a set in threads. Decoders release the interpreter lock."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from selfsup.console import progress
from selfsup.data.pixels.decode import UnreadableImage

T = TypeVar("T")

_CHUNK = 16
# Up to this side, threads spend more time waiting for the interpreter lock than decoding.
_SMALL_IMAGE = 64


def thread_count(typical_side: float) -> int:
    if typical_side <= _SMALL_IMAGE:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 32)


def for_each_image(
    work: Callable[[int], T], count: int, label: str, threads: int
) -> Iterator[T | UnreadableImage]:
    """`work(0)`, `work(1)`, ... in order, with an UnreadableImage yielded, not raised."""

    def attempt(index: int) -> T | UnreadableImage:
        try:
            return work(index)
        except UnreadableImage as error:
            return error

    results = map(attempt, range(count)) if threads <= 1 else _threaded(attempt, count, threads)
    return progress(results, label, count)


def _threaded(work: Callable[[int], T], count: int, threads: int) -> Iterator[T]:
    """Unlike `Executor.map`, this works only a few chunks ahead, which bounds the memory."""

    def chunk(start: int) -> list[T]:
        return [work(index) for index in range(start, min(start + _CHUNK, count))]

    pending: deque[Future[list[T]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, count, _CHUNK):
            pending.append(pool.submit(chunk, start))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
