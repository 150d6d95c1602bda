"""One back end's turn: warm it up, time it and score what it returns."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from selfsup.console import logger, progress
from selfsup.deploy.bench.process import Job, Process
from selfsup.tasks.results import Workload


def build_engine(job: Job, process: Process) -> float:
    """Fill the engine cache in a process of its own, since building takes far more memory."""
    start = time.perf_counter()
    logger.info("tensorrt: building the engine unless it is cached, which can take minutes.")
    with process:
        process.call("open", job)
    return time.perf_counter() - start


def measure(
    process: Process,
    workload: Workload,
    loaded: dict[str, Any],
    iterations: int | None,
    warmup: int | None,
    repeats: int,
) -> dict[str, Any]:
    size = loaded["batch_size"]
    images = workload.images.in_format(loaded["description"].preprocessing.pixels)
    groups = process.call("groups", workload.sizes())
    count = len(groups)
    iterations = iterations or count * repeats
    warmup = max(iterations // 5, 1) if warmup is None else warmup
    if count == 1:  # nothing to decode in between, so pause only to show progress
        repeats = max(repeats, 20)

    def batch(number: int) -> list[np.ndarray]:  # a short one is filled up with repeats
        return ([images.load(index) for index in groups[number]] * size)[:size]

    for number, done in enumerate(range(0, warmup, repeats)):
        process.call("run", batch(number % count), min(repeats, warmup - done), False)
    results: dict[int, dict[str, Any]] = {}
    steps = max(math.ceil(iterations / repeats), count if workload.is_scored else 0)
    for number in progress(range(steps), "measuring", steps):
        times = min(repeats, iterations - number * repeats)
        found = process.call("run", batch(number % count), max(times, 1), times > 0)
        if workload.is_scored and number < count:
            results.update(zip(groups[number], found))
    figures = {
        **process.call("figures"),
        "batch_size": size,
        "warmup": warmup,
        "load_ms": loaded["load_ms"],
        "backend_version": loaded["version"],
    }
    if not workload.is_scored:
        return figures

    def untimed(pictures: list[np.ndarray]) -> list[dict[str, Any]]:
        full = pictures + pictures[:1] * (size - len(pictures))
        return process.call("run", full, 1, False)[: len(pictures)]

    scores = workload.score([results[index] for index in range(len(images))], untimed, size)
    flat = {key: value for key, value in scores.items() if not isinstance(value, dict | list)}
    return figures | {"images": len(images)} | flat
