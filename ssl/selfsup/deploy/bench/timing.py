"""Timing a runtime, alone and with the steps around it."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from selfsup.deploy.bench.meters import Meter
from selfsup.deploy.runtimes.base import Runtime
from selfsup.tasks.pipeline import Pipeline


class Stopwatch:
    """Runs batches of decoded pictures and keeps how long each took."""

    def __init__(self, runtime: Runtime, pipeline: Pipeline, meter: Meter) -> None:
        self.runtime, self.pipeline, self.meter = runtime, pipeline, meter
        self._runtime: list[float] = []
        self._end_to_end: list[float] = []

    def run(self, images: Sequence[np.ndarray], times: int, timed: bool) -> list[dict[str, Any]]:
        """Run `images` as one batch, `times` over. Returns the result for each."""
        results: list[dict[str, Any]] = []
        for _ in range(times):
            start = perf_counter()
            inputs, frames = self.pipeline.prepare(images)
            self.runtime.stage(inputs)
            staged = perf_counter()
            self.runtime.execute()
            executed = perf_counter()
            results = self.pipeline.finish(self.runtime.fetch(), frames)
            end = perf_counter()
            if timed:
                self._runtime.append(executed - staged)
                self._end_to_end.append(end - start)
                self.meter.sample()
        return results

    def figures(self, batch_size: int) -> dict[str, Any]:
        return {
            "iterations": len(self._runtime),
            **latency("runtime", self._runtime),
            **latency("end_to_end", self._end_to_end),
            "runtime_images_per_second": batch_size / float(np.mean(self._runtime)),
            "images_per_second": batch_size / float(np.mean(self._end_to_end)),
        }


def latency(name: str, seconds: Sequence[float]) -> dict[str, float]:
    """The mean and percentiles, in milliseconds for a batch."""
    milliseconds = 1000 * np.asarray(seconds)
    figures = {f"{name}_ms": float(milliseconds.mean())}
    for percent in (50, 90, 99):
        figures[f"{name}_p{percent}_ms"] = float(np.percentile(milliseconds, percent))
    return figures
