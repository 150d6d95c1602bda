"""Running one back end after another on the same images: warm-up, timing and scores."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.console import logger, progress, warn_once
from selfsup.deploy.bench.files import ModelFiles
from selfsup.deploy.bench.machine import describe_machine
from selfsup.deploy.bench.process import BackendFailed, Process
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.samples import SampleImage
from selfsup.errors import SelfsupError
from selfsup.models.input_scale import check_scale
from selfsup.tasks.base import task_for
from selfsup.tasks.results import Workload


@dataclasses.dataclass(kw_only=True)
class Turns:
    """What all back ends of one `bench` share. The fields are its arguments."""

    files: ModelFiles
    device: str | None
    device_id: int
    threads: int
    stream: bool
    batch_size: int | None
    normalisation: dict[str, Any]
    imports: Sequence[str]
    evaluate: bool
    class_ids: str | None
    iterations: int | None
    warmup: int | None
    repeats: int
    _workload: Workload | None = dataclasses.field(default=None, init=False)

    def take(self, backend: str) -> dict[str, Any]:
        """The back end's figures, or the `error` that kept it from running."""
        where = self.device or ("cuda" if backend == "tensorrt" else "cpu")
        row = {"device": where if where == "cpu" else f"{where}:{self.device_id}"}
        try:
            self._fill(row, backend, where)
        except BackendFailed as error:
            row["error"] = str(error)
        return row | describe_machine()

    def _fill(self, row: dict[str, Any], backend: str, device: str) -> None:
        files = self.files
        options = RuntimeOptions(device, self.device_id, self.threads, files.precision, self.stream)
        try:
            job = files.job(backend, options)
        except SelfsupError as error:
            raise BackendFailed(str(error)) from error
        job = dataclasses.replace(job, batch_size=self.batch_size, normalisation=self.normalisation)
        if backend == "tensorrt" and job.signature is not None:
            logger.info("tensorrt: building the engine unless it is cached. This can take minutes.")
            start = time.perf_counter()
            with Process(self.threads) as builder:  # building takes far more memory than running
                builder.call("open", job)
            row["build_s"] = time.perf_counter() - start
        with Process(self.threads) as process:
            if job.needs_plugins:
                process.call("import_plugins", self.imports)
            loaded = process.call("open", job)
            self._workload = work = self._workload or self._open_data(loaded)
            row |= self._measure(process, work, loaded)
        row |= {"threads": self.threads, "requested_precision": files.precision}
        expected = files.precision or (job.signature and job.signature.precision)
        if expected not in (None, "auto") and row["precision"] not in (expected, "unknown"):
            warn_once(f"{backend} ran this model in {row['precision']}, not in {expected}.")
        if "note" in row:
            warn_once(row["note"])

    def _measure(
        self, process: Process, workload: Workload, loaded: dict[str, Any]
    ) -> dict[str, Any]:
        size = loaded["batch_size"]
        images = workload.images.in_format(loaded["description"].preprocessing.pixels)
        groups = process.call("groups", workload.sizes)
        count = len(groups)
        iterations = self.iterations or count * self.repeats
        warmup = max(iterations // 5, 1) if self.warmup is None else self.warmup
        # A single batch needs no decoding between runs, so pause only to show progress.
        repeats = max(self.repeats, 20) if count == 1 else self.repeats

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
        figures = process.call("figures") | {"warmup": warmup}
        if workload.score is None:
            return figures

        def untimed(pictures: list[np.ndarray]) -> list[dict[str, Any]]:
            full = pictures + pictures[:1] * (size - len(pictures))
            return process.call("run", full, 1, False)[: len(pictures)]

        scores = workload.score([results[index] for index in range(len(images))], untimed, size)
        flat = {key: value for key, value in scores.items() if not isinstance(value, dict | list)}
        return figures | {"images": len(images)} | flat

    def _open_data(self, loaded: dict[str, Any]) -> Workload:
        """The images to run on. Without data, one generated picture of the model's usual size."""
        description, data = loaded["description"], self.files.data
        if data is None:
            return Workload(SampleImage(loaded["size"], description.preprocessing.pixels))
        task = task_for(description)
        options = task.options(task.workload, class_ids=self.class_ids)
        workload = task.workload(description, data, self.evaluate, **options)
        if workload.score is not None:
            remedy = "Score them with `selfsup evaluate` and data.value_range, or add --no-eval."
            check_scale(description.preprocessing.pixels, workload.images, remedy)
        return workload
