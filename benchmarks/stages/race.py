"""Timing two pieces of work in turn."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch


@dataclass(frozen=True)
class Setup:
    """What every stage is given. `quick` shrinks the work to a check that the stages run."""

    data: Path
    scratch: Path
    device: torch.device
    workers: int
    quick: bool = False
    rounds: int | None = None
    ultralytics: Path | None = None

    def count(self, usual: int) -> int:
        """The rounds of a stage that usually takes this many."""
        return self.rounds or (1 if self.quick else usual)

    def clock(self) -> float:
        """Wall-clock seconds, once the device has finished what it was given."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


@dataclass
class Result:
    """The rates of both sides in each round.

    Attributes:
        extras: Further figures, by their key's suffix.
        agrees: Whether both sides reached the same score, where there is one.
    """

    peer: str
    unit: str
    ours: list[float]
    theirs: list[float]
    extras: dict[str, float] = field(default_factory=dict)
    agrees: bool | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def figures(self, key: str) -> dict[str, float]:
        return {
            key: self.ratio,
            f"{key}_min": min(self.ratios),
            f"{key}_max": max(self.ratios),
            f"{key}_rounds": len(self.ratios),
            f"{key}_rate": statistics.median(self.ours),
            f"{key}_peer_rate": statistics.median(self.theirs),
            **{f"{key}_{name}": value for name, value in self.extras.items()},
            **({} if self.agrees is None else {f"{key}_agrees": self.agrees}),
        }


def in_turn(rounds: int, *sides: Callable[[], float]) -> list[list[float]]:
    """Each side's rate in each round. The order flips every round, so that drift cancels."""
    rates: list[list[float]] = [[] for _ in sides]
    for number in range(rounds):
        for side, own in list(zip(sides, rates))[:: -1 if number % 2 else 1]:
            own.append(side())
    return rates


def timed(
    work: Callable[[], object], items: int, clock: Callable[[], float]
) -> Callable[[], float]:
    """A side that does `work` once and gives its items per second."""

    def side() -> float:
        start = clock()
        work()
        return items / (clock() - start)

    return side


@contextmanager
def one_core() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def best_workers(setup: Setup, rate: Callable[[int], float]) -> int:
    """The peer's number of loader processes.

    On a CPU they compete with the model for cores, so the peer gets none if a trial says so.
    """
    if setup.device.type != "cpu" or setup.quick or setup.workers == 0:
        return setup.workers
    return max((setup.workers, 0), key=rate)
