"""Log back ends for TensorBoard, Weights & Biases and MLflow.

mmengine's own lose the step (W&B), start a new run after a resume, and end a run when a
server is away, so these replace them.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import math
import os
import queue
import re
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.visualization import BaseVisBackend

from selfsup.console import waiting, warn_once
from selfsup.errors import SelfsupError, missing_extra
from selfsup.registry import VISBACKENDS, argument_names
from selfsup.storage.atomic import write_json
from selfsup.storage.checkpoint import plain
from selfsup.storage.flat import flatten
from selfsup.storage.records import read_json_or_empty

_BACKLOG = 10_000  # writes that may wait for a slow server
_RETRY_AFTER = 60.0  # seconds between attempts to start a logger
_CLOSING_TIME = 30.0  # seconds that a run's end waits for a logger that makes no progress


class Backend(BaseVisBackend):
    """Writes from a thread of its own, so that training never waits for a server."""

    library: str
    imported: str | None = None
    remedy = ""

    def __init__(self, save_dir: str, run_name: str | None = None) -> None:
        super().__init__(str(save_dir))
        if importlib.util.find_spec(self.library) is None:
            raise missing_extra(self.library, self.library)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # Not in the thread: a loader worker forked meanwhile would inherit its import locks.
        importlib.import_module(self.imported or self.library)
        self.folder = Path(save_dir).absolute() / self.library
        self.run_name = run_name or self.folder.parent.name
        self._config: dict[str, Any] = {}
        self._first_new_step: int | None = None
        self._handle: Any = None
        self._opening = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._writer: threading.Thread | None = None
        self._next_start = 0.0

    def _open(self) -> Any:
        raise NotImplementedError

    def _scalars(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _picture(self, name: str, image: np.ndarray, step: int) -> None:
        raise NotImplementedError

    def _close(self, status: str) -> None:
        raise NotImplementedError

    @property
    def experiment(self) -> Any:
        self._init_env()
        return self._handle

    def _init_env(self) -> None:
        with self._opening:
            if self._handle is not None:
                return
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._handle = self._open()
            except Exception as error:  # each library has errors of its own
                problem = str(error).rstrip(".")
                message = f"Cannot start {self.library}: {problem}. {self.remedy}"
                raise SelfsupError(message) from error

    def _warn(self, problem: str) -> None:
        warn_once(f"{problem} Training goes on, and metrics.jsonl has every figure.")

    def _work(self, jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
        for job in iter(jobs.get, None):
            try:
                if time.monotonic() >= self._next_start:
                    self._init_env()
                    job()
            except SelfsupError as error:
                self._next_start = time.monotonic() + _RETRY_AFTER
                self._warn(str(error))
            except Exception as error:
                self._warn(f"Writing to {self.library} failed ({type(error).__name__}).")

    def _write(self, action: Callable[..., None], *content: Any, step: int) -> None:
        if self._first_new_step is None:
            self._first_new_step = step
        if self._writer is None:
            self._writer = threading.Thread(target=self._work, args=[self._jobs], daemon=True)
            self._writer.start()
        if self._jobs.qsize() < _BACKLOG:
            self._jobs.put(functools.partial(action, *content, step))
        else:
            self._warn(f"{self.library} cannot keep up, so it misses some figures.")

    def resume_after(self, step: int) -> None:
        """Mark what an earlier run logged after `step` as replaced. Call before the first write."""
        self._first_new_step = step + 1 if step else 0

    def add_config(self, config: Any, **kwargs: Any) -> None:
        self._config = flatten(plain(config.to_dict() if hasattr(config, "to_dict") else config))

    def add_scalar(self, name: str, value: Any, step: int = 0, **kwargs: Any) -> None:
        self.add_scalars({name: value}, step)

    def add_scalars(
        self, scalar_dict: dict, step: int = 0, file_path: str | None = None, **kwargs: Any
    ) -> None:
        values = {key: float(v) for key, v in scalar_dict.items() if hasattr(v, "__float__")}
        self._write(self._scalars, values, step=step)

    def add_image(self, name: str, image: np.ndarray, step: int = 0, **kwargs: Any) -> None:
        self._write(self._picture, name, np.array(image), step=step)

    def close(self, status: str = "finished") -> None:
        """`status` is `finished`, `interrupted` or `failed`."""
        writer, jobs = self._writer, self._jobs
        if writer is None:
            return
        jobs.put(functools.partial(self._close, status))
        jobs.put(None)
        self._writer, self._jobs = None, queue.SimpleQueue()
        with waiting(f"{self.library} to take the last figures", after=5):
            left = math.inf
            while writer.is_alive() and jobs.qsize() < left:
                left = jobs.qsize()
                writer.join(_CLOSING_TIME)
        if writer.is_alive():
            self._next_start = math.inf  # the thread drops what is left
            warn_once(f"{self.library} does not answer. metrics.jsonl has the figures it missed.")
        else:
            self._handle = self._first_new_step = None

    def _earlier_id(self) -> str | None:
        """The id under which an earlier run in this folder logged."""
        return read_json_or_empty(self.folder / "run_id.json").get("id")

    def _keep_id(self, run_id: str) -> None:
        write_json(self.folder / "run_id.json", {"format_version": 1, "id": run_id})


@VISBACKENDS.register_module(["tensorboard", "TensorboardVisBackend"])
class TensorBoard(Backend):
    library = "tensorboard"
    imported = "torch.utils.tensorboard"

    def _open(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # Files are read in the order of their names, which start with the second they were made.
        if any(self.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        writer = SummaryWriter(str(self.folder), purge_step=self._first_new_step, flush_secs=10)
        if self._config:
            lines = (f"    {key} = {value!r}" for key, value in self._config.items())
            writer.add_text("config", "\n".join(lines), self._first_new_step)
        return writer

    def _scalars(self, values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            self._handle.add_scalar(key, value, step)

    def _picture(self, name: str, image: np.ndarray, step: int) -> None:
        self._handle.add_image(name, image, step, dataformats="HWC")

    def _close(self, status: str) -> None:
        self._handle.close()


@VISBACKENDS.register_module(["wandb", "WandbVisBackend"])
class WeightsAndBiases(Backend):
    """`init_kwargs` go to `wandb.init`: project, entity, tags, mode and so on."""

    library = "wandb"
    remedy = "Run `wandb login`, or set WANDB_MODE=offline to log to local files."

    def __init__(self, init_kwargs: Mapping[str, Any] | None = None, **common: Any) -> None:
        super().__init__(**common)
        self.init_kwargs = dict(init_kwargs or {})

    def _open(self) -> Any:
        import wandb

        mode = self.init_kwargs.get("mode") or os.environ.get("WANDB_MODE")
        options = {
            "project": os.environ.get("WANDB_PROJECT", "selfsup"),
            "name": os.environ.get("WANDB_NAME", self.run_name),
            "dir": str(self.folder.parent),
            "id": self._earlier_id(),
            "resume": None if mode == "offline" else "allow",
            "config": self._config,
            "allow_val_change": True,
            "settings": {"console": "off", "quiet": True},
        }
        run = wandb.init(**{**options, **self.init_kwargs})
        self._keep_id(run.id)
        run.define_metric("iter")
        run.define_metric("*", step_metric="iter")
        self._next_row = run.step
        return run

    def _scalars(self, values: dict[str, Any], step: int) -> None:
        # W&B drops rows whose step goes back, as it does when a resume repeats some steps.
        # Those take the next free rows; charts place them by `iter`.
        if step >= self._next_row:
            self._handle.log({**values, "iter": step}, step=step)
            self._next_row = step
        else:
            self._handle.log({**values, "iter": step}, step=self._next_row, commit=True)
            self._next_row += 1

    def _picture(self, name: str, image: np.ndarray, step: int) -> None:
        import wandb
        from PIL import Image

        self._scalars({name: wandb.Image(Image.fromarray(image))}, step)

    def _close(self, status: str) -> None:
        self._handle.finish(exit_code=int(status != "finished"))


@VISBACKENDS.register_module(["mlflow", "MLflowVisBackend"])
class MLflow(Backend):
    """Logs to `tracking_uri`, else to $MLFLOW_TRACKING_URI, else to files in the run folder."""

    library = "mlflow"
    remedy = "Check MLFLOW_TRACKING_URI, or unset it to log to files in the run folder."

    def __init__(
        self,
        tracking_uri: str | None = None,
        exp_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.exp_name = exp_name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "selfsup")
        self.tags = dict(tags or {})

    def _open(self) -> Any:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # it recommends a database
            client = MlflowClient(self.tracking_uri or (self.folder / "store").as_uri())
        run = None
        if earlier := self._earlier_id():
            try:
                run = client.get_run(earlier)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        if run is None or run.info.lifecycle_stage != "active":
            found = client.get_experiment_by_name(self.exp_name)
            experiment = found.experiment_id if found else client.create_experiment(self.exp_name)
            run = client.create_run(experiment, tags=self.tags, run_name=self.run_name)
            self._keep_id(run.info.run_id)
        self._run_id = run.info.run_id
        client.update_run(self._run_id, status="RUNNING")
        # MLflow can delete nothing, so points that a resume repeats exactly are not sent again.
        self._known = {
            (key, point.step, point.value)
            for key in run.data.metrics
            for point in client.get_metric_history(self._run_id, key)
            if point.step >= (self._first_new_step or 0)
        }
        # Nor can it change a parameter.
        settings = {_mlflow_name(key): str(value)[:500] for key, value in self._config.items()}
        params = [Param(k, v) for k, v in settings.items() if k not in run.data.params]
        client.log_batch(self._run_id, params=params)
        return client

    def _scalars(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        points = [Metric(_mlflow_name(key), value, now, step) for key, value in values.items()]
        new = [point for point in points if (point.key, step, point.value) not in self._known]
        self._handle.log_batch(self._run_id, metrics=new)

    def _picture(self, name: str, image: np.ndarray, step: int) -> None:
        self._handle.log_image(self._run_id, image, key=name, step=step, synchronous=True)

    def _close(self, status: str) -> None:
        final = {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED")
        self._handle.set_terminated(self._run_id, final)


def _mlflow_name(key: str) -> str:
    """MLflow stores a key as a path, and allows few characters in it."""
    return re.sub(r"[^\w\-. /]|(?<=/)/|/$|^/", "_", key)[:200]


def build_backends(
    specs: Sequence[str | Mapping[str, Any]], work_dir: str | Path, run_name: str | None = None
) -> list[BaseVisBackend]:
    """Back ends from names and configs. Of duplicates, the one with most keys is used."""
    configs: dict[Any, Mapping[str, Any]] = {}
    for spec in [specs] if isinstance(specs, str | Mapping) else specs:
        config = spec if isinstance(spec, Mapping) else {"type": spec}
        kind = VISBACKENDS.lookup(config.get("type"))
        configs[kind] = max(configs.get(kind, {}), config, key=len)
    backends = []
    for kind, config in configs.items():
        defaults = {"save_dir": str(work_dir), "run_name": run_name}
        taken = argument_names(kind) or {"save_dir"}
        backends.append(VISBACKENDS.build(config, {k: defaults[k] for k in taken & set(defaults)}))
    return backends


def close_backends(backends: Sequence[BaseVisBackend], status: str) -> None:
    for backend in backends:
        if isinstance(backend, Backend):
            backend.close(status)
        else:
            backend.close()
