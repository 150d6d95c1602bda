"""torch's profiler over a range of training steps."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from torch import profiler

from selfsup.console import logger
from selfsup.engine.runner import Runner
from selfsup.errors import SelfsupError
from selfsup.registry import HOOKS
from selfsup.storage.atomic import atomic_path, write_text

_ROWS = 30


@HOOKS.register_module()
class ProfilerHook(Hook):
    """Profiles the steps from `start` up to but not including `stop`, counted from 0.

    The first process writes `profile/operators.txt`, the costliest operators, and
    `profile/trace.json`, which Perfetto and chrome://tracing open.
    """

    priority = "VERY_HIGH"  # stops before the hooks that validate and save

    def __init__(
        self, start: int = 5, stop: int = 10, shapes: bool = False, memory: bool = False
    ) -> None:
        if not 0 <= start < stop:
            raise SelfsupError(f"Profile a range of steps such as 5:10, not {start}:{stop}.")
        self.start, self.stop = start, stop
        self.options = {"record_shapes": shapes, "profile_memory": memory}
        self._profile: profiler.profile | None = None
        self._first = self._last = start

    def before_train(self, runner: Runner) -> None:
        if self.start >= runner.max_iters:
            logger.warning(
                f"Nothing will be profiled: the run ends after {runner.max_iters} steps, "
                f"before step {self.start}."
            )

    def before_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        if self._profile is None and runner.rank == 0 and self.start <= runner.iter < self.stop:
            self._first = runner.iter
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs a missing GPU as an error
            self._profile = profiler.profile(**self.options)  # type: ignore[arg-type]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about schedules of several cycles
                self._profile.start()

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        self._last = runner.iter
        if runner.iter + 1 >= min(self.stop, runner.max_iters):
            self._finish(runner)

    def _finish(self, runner: Runner) -> None:
        if self._profile is None:
            return
        profile, self._profile = self._profile, None
        profile.stop()
        folder = Path(runner.work_dir) / "profile"
        key = "self_device_time_total" if runner.device.type == "cuda" else "self_cpu_time_total"
        averages = profile.key_averages(group_by_input_shape=self.options["record_shapes"])
        write_text(folder / "operators.txt", averages.table(sort_by=key, row_limit=_ROWS))
        with atomic_path(folder / "trace.json") as scratch:
            profile.export_chrome_trace(str(scratch))
        logger.info(f"The profile of steps {self._first} to {self._last} is in {folder}.")

    before_pause = after_train = _finish
