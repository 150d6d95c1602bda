"""Each back end in its turn, on the same pictures."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from selfsup.console import warn_once
from selfsup.deploy.bench.files import ModelFiles
from selfsup.deploy.bench.machine import describe_machine
from selfsup.deploy.bench.measure import build_engine, measure
from selfsup.deploy.bench.process import BackendFailed, Process
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.samples import SampleImage
from selfsup.tasks.base import task_for
from selfsup.tasks.results import Workload


@dataclasses.dataclass(kw_only=True)
class Turns:
    """What all back ends of one `bench` share. Its arguments say what these mean."""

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
        job = dataclasses.replace(
            files.job(backend, options),
            batch_size=self.batch_size,
            image_size=files.image_size,
            normalisation=self.normalisation,
            detr=files.detr,
        )
        if backend == "tensorrt" and job.signature is not None:
            row["build_s"] = build_engine(job, Process(self.threads))
        with Process(self.threads) as process:
            if job.needs_plugins:
                process.call("import_plugins", self.imports)
            loaded = process.call("open", job)
            self._workload = work = self._workload or self._open_data(loaded)
            files.check_calibration(work)
            row |= measure(process, work, loaded, self.iterations, self.warmup, self.repeats)
        row |= {"threads": self.threads, "requested_precision": files.precision}
        expected = files.precision or (job.signature and job.signature.precision)
        if expected not in (None, "auto") and row["precision"] not in (expected, "unknown"):
            warn_once(f"{backend} ran this model in {row['precision']}, not in {expected}.")
        if "note" in row:
            warn_once(row["note"])

    def _open_data(self, loaded: dict[str, Any]) -> Workload:
        """The data as suits the model. Without data, one generated picture of its usual size."""
        description, data = loaded["description"], self.files.data
        if data is None:
            return Workload(SampleImage(loaded["size"], description.preprocessing.pixels))
        task = task_for(description)
        options = task.options(task.workload, class_ids=self.class_ids)
        return task.workload(description, data, self.evaluate, **options)
