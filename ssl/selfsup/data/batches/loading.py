"""Which samples make up each step, and the workers that turn them into batches."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.fetching import fetch
from selfsup.errors import SelfsupError

Request = tuple[Sequence[int], Moment]
Batches = Generator[Any, None, None]


def load(
    dataset: BatchSet,
    requests: Iterable[Request],
    workers: int,
    *,
    pin: bool = False,
    timeout: float = 0,
) -> Batches:
    """The batches for `requests`, in order. Closing the generator ends the workers."""
    if workers == 0:
        yield from (dataset.batch(*request) for request in requests)
    else:
        yield from fetch(dataset.batch, requests, workers, pin=pin, timeout=timeout)


def in_order(count: int, batch_size: int) -> list[Request]:
    return [
        (range(start, min(start + batch_size, count)), Moment())
        for start in range(0, count, batch_size)
    ]


@dataclass
class TrainLoader:
    """Batches as a function of the iteration, so a run can start at any step.

    An epoch drops the samples that do not fill its last optimiser step. One stream of batches
    spans all epochs, so workers never pause between them.

    Attributes:
        accumulation: Iterations in an optimiser step.
        passes: Batches that each process takes in an iteration.
    """

    dataset: BatchSet
    batch_size: int
    workers: int = 0
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    accumulation: int = 1
    pin: bool = False
    timeout: float = 0
    passes: int = 1

    def __post_init__(self) -> None:
        if len(self) == 0:
            total = self.total_batch * self.accumulation
            parts = f"batch size {self.batch_size}"
            parts += f" x {self.world_size} processes" if self.world_size > 1 else ""
            parts += f" x {self.accumulation} accumulated" if self.accumulation > 1 else ""
            raise SelfsupError(
                f"There are {len(self.dataset)} training images, but one step takes {total} "
                f"({parts}). Lower --batch-size or add images."
            )

    @property
    def total_batch(self) -> int:
        return self.batch_size * self.world_size * self.passes

    def __len__(self) -> int:
        """Iterations in an epoch."""
        return len(self.dataset) // (self.total_batch * self.accumulation) * self.accumulation

    def requests(self, start: int, stop: int) -> Iterator[Request]:
        steps, order = len(self), None
        for iteration in range(start, stop):
            epoch, step = divmod(iteration, steps)
            if order is None or step == 0:
                order = self.dataset.order(self.seed, epoch)
            moment = Moment(self.seed, epoch, iteration, iteration / stop)
            for share in range(self.rank, self.passes * self.world_size, self.world_size):
                first = step * self.total_batch + share * self.batch_size
                yield order[first : first + self.batch_size].tolist(), moment

    def stream(self, start: int, stop: int) -> Batches:
        """This process's batches from iteration `start` to the run's end at `stop`."""
        return self.load(self.requests(start, stop))

    def load(self, requests: Iterable[Request]) -> Batches:
        return load(self.dataset, requests, self.workers, pin=self.pin, timeout=self.timeout)
