"""The process that measures one back end, and the handle that `bench` keeps on it.

It holds the runtime and little else, so its memory is the runtime's: pictures are decoded and
results are scored by the caller, which waits while the clock runs. ONNX Runtime and OpenVINO
are measured without torch loaded, so imports here stay light.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.deploy import libraries
from selfsup.deploy.bench.meters import Meter
from selfsup.deploy.bench.timing import Stopwatch
from selfsup.deploy.runtimes.backends import open_runtime
from selfsup.deploy.runtimes.base import Runtime, RuntimeOptions, brief
from selfsup.errors import SelfsupError
from selfsup.plugins import import_plugins
from selfsup.tasks.description import Description
from selfsup.tasks.foreign import completed
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.ports import Signature


class BackendFailed(SelfsupError):
    """One back end cannot run. The others may."""


@dataclass(frozen=True)
class Job:
    """What to load. `model` is WEIGHTS for torch, and a file for the others.

    Attributes:
        pipeline: The class that the model's task names. Asking the task here would load torch.
    """

    backend: str
    model: str
    options: RuntimeOptions
    signature: Signature | None = None
    description: Description | None = None
    batch_size: int | None = None
    image_size: int | tuple[int, int] | None = None
    normalisation: dict[str, Any] = dataclasses.field(default_factory=dict)
    detr: str | None = None
    pipeline: type[Pipeline] | None = None

    @property
    def needs_plugins(self) -> bool:
        """Whether a user's own code runs. Importing it loads torch, which counts as memory."""
        return self.pipeline is None or not self.pipeline.__module__.startswith("selfsup.")


class Measurement:
    """The measuring side. `Process.call` reaches its public methods."""

    def import_plugins(self, names: Sequence[str]) -> None:
        import_plugins(names)

    def open(self, job: Job) -> dict[str, Any]:
        self._job, options = job, job.options
        self._meter = Meter(options.device_id if options.device == "cuda" else None)
        if job.signature is not None:
            self._plan(job.signature, job.description)
            # One TensorRT engine also serves every smaller batch.
            smallest = 1 if job.backend == "tensorrt" else self._batch_size
            shapes = self._pipeline.shapes(smallest, self._batch_size)
            options = dataclasses.replace(options, shapes=shapes)
        runtime, description, self._load_seconds = _load(job, options)
        if job.signature is None:
            self._plan(runtime.signature, description)
        self._watch = Stopwatch(runtime, self._pipeline, self._meter)
        return {
            "description": self._pipeline.description,
            "batch_size": self._batch_size,
            "size": self._pipeline.usual_size,
        }

    def _plan(self, signature: Signature, description: Description | None) -> None:
        job = self._job
        description = completed(description, signature, job.detr)
        preprocessing = dataclasses.replace(description.preprocessing, **job.normalisation)
        for key, values in job.normalisation.items():
            if len(values) != preprocessing.channels:
                raise SelfsupError(f"--{key} takes {preprocessing.channels} values for this model.")
        description = dataclasses.replace(description, preprocessing=preprocessing)
        if job.pipeline is None:
            from selfsup.tasks.base import build_pipeline
        self._pipeline: Pipeline = (job.pipeline or build_pipeline)(
            signature, description, job.image_size
        )
        self._batch_size = job.batch_size or signature.batch_size or 1
        if signature.batch_size not in (None, self._batch_size):
            raise SelfsupError(
                f"The model's batch size is fixed at {signature.batch_size}, so it cannot run "
                f"with --batch-size {self._batch_size}."
            )

    def groups(self, sizes: list[tuple[int, int]]) -> list[list[int]]:
        return list(self._pipeline.groups(sizes, self._batch_size))

    def run(self, images: list[np.ndarray], times: int, timed: bool) -> list[dict[str, Any]]:
        return self._watch.run(images, times, timed)

    def figures(self) -> dict[str, Any]:
        figures = self._watch.figures(self._batch_size) | self._meter.figures()
        usage = self._watch.runtime.usage()  # after the meter, because it uses memory
        layers = ", ".join(f"{n} {name}" for name, n in usage.layers.most_common() if n)
        return {
            "provider": usage.provider,
            "precision": usage.precision,
            "precision_layers": layers,
            "input_shape": "x".join(map(str, self._pipeline.last_shape)),
            **figures,
            "batch_size": self._batch_size,
            "load_ms": 1000 * self._load_seconds,
            "backend_version": self._watch.runtime.version,
        }


def _load(job: Job, options: RuntimeOptions) -> tuple[Runtime, Description | None, float]:
    """The runtime, and how long the model took to load once its library was imported."""
    if job.backend != "torch":
        getattr(libraries, job.backend)()
        if job.backend == "tensorrt":
            import torch  # noqa: F401
        start = time.perf_counter()
        runtime = open_runtime(job.backend, Path(job.model), job.signature, options)
        return runtime, job.description, time.perf_counter() - start
    from selfsup.deploy.loading import load_deployed
    from selfsup.deploy.runtimes.eager import TorchRuntime
    from selfsup.tasks.base import task_for, task_of

    start = time.perf_counter()
    wanted = task_for(job.description) if job.description else None
    model = load_deployed(job.model, backbone_only=wanted is not None and not wanted.has_head)
    task = task_of(model)
    if wanted is not None and wanted.kind != task.kind:
        raise SelfsupError(f"The ONNX model is a {wanted.kind}, but {job.model} is a {task.kind}.")
    return TorchRuntime(model, options), task.describe(model), time.perf_counter() - start


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller gets Ctrl-C too, and ends this
    measurement = Measurement()
    while True:
        try:
            method, arguments = connection.recv()
            reply = (True, getattr(measurement, method)(*arguments))
        except EOFError:
            return
        except SelfsupError as error:
            reply = (False, str(error))
        except Exception as error:
            if os.environ.get("SELFSUP_DEBUG"):
                traceback.print_exc()
            reply = (False, f"{type(error).__name__}: {brief(error)}")
        with contextlib.suppress(BrokenPipeError):
            connection.send(reply)


class Process:
    """A fresh interpreter running a `Measurement`, for the length of a `with` block."""

    def __init__(self, threads: int) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OMP_NUM_THREADS": str(threads),
            # Idle pools of NumPy and OpenCV would spin on the cores that the runtime needs.
            "OPENBLAS_NUM_THREADS": "1",
            "OPENCV_FOR_THREADS_NUM": "1",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML and nvidia-smi count
        }
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self._child = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
            )

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            code = self._child.wait()
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            killed = code == -signal.SIGKILL
            hint = " It may be out of memory: lower --batch-size." if killed else ""
            raise BackendFailed(f"Its process ended with {how}.{hint}") from None
        if not succeeded:
            raise BackendFailed(value)
        return value

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *error: Any) -> None:
        self._connection.close()
        self._child.kill()
        self._child.wait()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
