"""The training figures: into the message hub at intervals, and onto the console."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.console import duration, logger, warn_once
from selfsup.engine.runner import Runner
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.registry import HOOKS

_LINE_EVERY = (2.0, 20.0)  # seconds between console lines, at least and about at most
_STARVED = 0.4  # share of the time spent waiting for batches
_STARVED_AFTER = 20.0  # seconds of training before that share means anything


@HOOKS.register_module()
class ProgressHook(Hook):
    """Logs every `interval` iterations and at each epoch's end.

    A logged loss is the mean over all processes and over the steps since the last one. Between
    those moments losses stay on their device, so a GPU is never waited for.
    """

    priority = "HIGH"

    def __init__(self, interval: int = 50) -> None:
        if not isinstance(interval, int) or interval < 1:
            raise SelfsupError(f"ProgressHook's interval must be 1 or more, not {interval!r}.")
        self.interval = interval
        self._pending: list[dict[str, Tensor]] = []
        self._window: dict[str, list[float]] = {}
        self._shown_at = -math.inf

    def state_dict(self) -> dict[str, Any]:
        self._average_pending()
        return {"window": self._window}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = state["window"]

    def before_train(self, runner: Runner) -> None:
        self._start = self._mark = self._counters(runner, runner.iter)
        self._began: float | None = None
        runner.train_loop.log_interval = self.interval

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._began is None:  # start timing here, to leave the first validation out of the ETA
            self._began = time.monotonic()
        runner.message_hub.update_info("iter", runner.iter)
        runner.message_hub.update_info("epoch", runner.epoch)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loop, step = runner.train_loop, runner.iter + 1
        self._pending.append(outputs)
        quiet_for = time.monotonic() - self._shown_at
        last = step == loop.max_iters
        if last or step % self.interval == 0 or step % loop.steps_per_epoch == 0:
            self._report(runner, step, log=True, show=last or quiet_for > _LINE_EVERY[0])
        elif loop.agreed["report"]:
            self._report(runner, step, log=False, show=True)
        elif quiet_for > _LINE_EVERY[1] and runner.rank == 0:
            loop.requests["report"] = 1

    def after_train(self, runner: Runner) -> None:
        if self._pending or self._window:  # stopped early
            self._report(runner, runner.iter, log=True, show=True)

    def _average_pending(self) -> None:
        """Move the pending outputs into the window, averaged over the processes."""
        own: dict[str, list[Tensor]] = {}
        for outputs in self._pending:
            for key, value in outputs.items():
                own.setdefault(key, []).append(value.float().mean())
        self._pending = []
        parts = ranks.from_all({key: torch.stack(own[key]).tolist() for key in own})
        for key in parts[0]:
            steps = zip(*(part[key] for part in parts if key in part))
            self._window.setdefault(key, []).extend(sum(step) / len(step) for step in steps)

    @staticmethod
    def _counters(runner: Runner, step: int) -> tuple[int, float, float]:
        return step, runner.seconds["data"], runner.seconds["data"] + runner.seconds["training"]

    def _report(self, runner: Runner, step: int, *, log: bool, show: bool) -> None:
        began = time.perf_counter()
        self._average_pending()
        runner.seconds["training"] += time.perf_counter() - began  # the GPU catches up here
        now = self._counters(runner, step)
        steps, waited, spent = (a - b for a, b in zip(now, self._mark))
        spent = spent or math.inf  # a run can end right after it was resumed
        figures = {key: sum(values) / len(values) for key, values in self._window.items()}
        figures["lr"] = runner.optim_wrapper.param_groups[-1]["lr"]
        figures["images_per_second"] = steps * runner.train_dataloader.total_batch / spent
        figures["data_wait"] = waited / spent
        if log:
            self._window, self._mark = {}, now
            for key, value in figures.items():
                runner.message_hub.update_scalar(f"train/{key}", value)
        if show:
            self._show(runner, step, figures)
            self._warn_if_starved(runner, now)

    def _show(self, runner: Runner, step: int, figures: dict[str, float]) -> None:
        loop = runner.train_loop
        self._shown_at = time.monotonic()
        left = 0 if loop.stop_training else loop.max_iters - step
        pace = (self._shown_at - (self._began or 0)) / max(1, step - self._start[0])
        logger.info(
            f"epoch {loop.epoch_at(step)}/{loop.max_epochs}  iter {step}/{loop.max_iters} "
            f"({step * 100 // loop.max_iters}%)  loss {figures['loss']:.4f}  "
            f"lr {figures['lr']:.3g}  {figures['images_per_second']:,.0f} images/s  "
            f"data wait {figures['data_wait']:.0%}  ETA {duration(left * pace)}"
        )

    def _warn_if_starved(self, runner: Runner, now: tuple[int, float, float]) -> None:
        steps, waited, spent = (a - b for a, b in zip(now, self._start))
        if steps >= 20 and spent > _STARVED_AFTER and waited > _STARVED * spent:
            warn_once(
                f"Training is starved by data loading: it waits for batches over {_STARVED:.0%} "
                f"of the time. Raise --workers (now {runner.train_dataloader.workers}) if there "
                "are idle cores, raise data.cache_mb so that the decoded images fit, or train on "
                "the output of `selfsup pack`."
            )
