"""The training loop."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmengine.runner import BaseLoop
from torch import Tensor

from selfsup.console import waiting
from selfsup.data.batches.loading import TrainLoader
from selfsup.engine.base_runner import BaseRunner
from selfsup.engine.randomness import seed_globally
from selfsup.engine.signals import stop_requests
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.ops.device import copied_ahead, to_device
from selfsup.registry import LOOPS

_REQUESTS = (
    "signal",
    "save",
    "report",
    "skipped",
    "bad_step",
    "late",
    "skip_validation",
    "overdue",
)


@LOOPS.register_module()
class TrainLoop(BaseLoop):
    """Runs for `max_iters` if given, else for `max_epochs` but at least `min_iters`.

    It can start at any iteration. With `minutes`, the `Budget` hook sets the length at
    `before_first_step`, which follows `before_train` and so the first validation.

    Besides mmengine's events it fires `between_steps`, when all work for a step (its epoch's end
    included) is done and the counters have moved on. Only a checkpoint taken then is exact.
    Of an iteration in several passes, hooks see the last batch and the mean outputs.
    `before_pause` comes before an early return, and `before_finish` before `after_train`.

    Attributes:
        requests: What this process asks all processes to do, such as `save`. Hooks may add to it.
        agreed: The largest value of each request over all processes, at the current step.
        stop_at_iter: Save and return after this iteration, as if preempted.
        end_at_iter: End the run after this iteration, wherever its schedule stands.
        paused: Whether the loop returned before the run's end.
        log_interval: Steps between the moments at which losses are read from a GPU.
        validation_due: Set by `Budget` at each step, for the validators without an interval.
        batches_changed: A hook sets it between steps, to drop the batches made in advance.
        checkpoint_gap: Set by `Budget`: the fewest steps between checkpoints at epochs' ends.
    """

    runner: BaseRunner
    dataloader: TrainLoader  # type: ignore[assignment]

    def __init__(
        self,
        runner: BaseRunner,
        dataloader: TrainLoader,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        stop_at_iter: int | None = None,
        minutes: float | None = None,
        end_at_iter: int | None = None,
        min_iters: int = 0,
    ) -> None:
        super().__init__(runner, dataloader)  # type: ignore[arg-type]
        self.steps_per_epoch = len(dataloader)
        self.max_iters = max_iters or max(min_iters, (max_epochs or 1) * self.steps_per_epoch)
        self.minutes, self.stop_at_iter, self.end_at_iter = minutes, stop_at_iter, end_at_iter
        self.epoch = self.iter = 0
        self.stop_training = self.paused = self.batches_changed = False
        self.requests: dict[str, int] = {}
        self.agreed: dict[str, int] = {}
        self.signal = 0
        self.skipped: list[tuple[str, str]] = []
        self._unchecked: list[Tensor] = []
        self.log_interval = 50
        self.validation_due: bool | None = None
        self.checkpoint_gap = 0.0
        self._waiting_note = ", which needs every process" if dataloader.world_size > 1 else ""

    @property
    def max_epochs(self) -> int:
        return self.epoch_at(self.max_iters)

    @property
    def finished(self) -> bool:
        return self.iter >= min(self.max_iters, self.end_at_iter or math.inf) or self.stop_training

    @property
    def stopping(self) -> bool:
        """Whether a signal ends the run after this step. Slow work should then wait."""
        return bool(self.signal) and self.runner.optim_wrapper.should_update()

    def epoch_at(self, step: int) -> int:
        """The epoch, counted from 1, that the step belongs to. 0 before training."""
        return math.ceil(step / self.steps_per_epoch)

    def run(self) -> torch.nn.Module:
        runner, start = self.runner, self.iter
        with stop_requests(self._request_stop), contextlib.ExitStack() as held:
            runner.call_hook("before_train")
            runner.call_hook("before_first_step")
            if not self.finished:
                runner.call_hook("between_steps")
            while not self.finished:
                if self.iter == start or self.batches_changed:
                    held.close()
                    stream = self.dataloader.stream(self.iter, self.max_iters)
                    batches, self.batches_changed = copied_ahead(stream, runner.device), False
                    held.callback(batches.close)
                position = self.iter % self.steps_per_epoch
                if position == 0 or self.iter == start:
                    runner.call_hook("before_train_epoch")
                    runner.model.train()
                self._step(position, batches)
                if self.iter % self.steps_per_epoch == 0:
                    runner.call_hook("after_train_epoch")
                    self.epoch += 1
                if self.finished:
                    break
                runner.call_hook("between_steps")
                due = self.stop_at_iter is not None and start < self.stop_at_iter <= self.iter
                if self.stopping or (due and runner.optim_wrapper.should_update()):
                    self.paused = True
                    runner.call_hook("before_pause")
                    return runner.model
            runner.call_hook("before_finish")
            runner.module.after_training()
            runner.call_hook("after_train")
        return runner.model

    def _request_stop(self, number: int) -> None:
        self.requests["signal"] = number

    def _step(self, position: int, batches: Iterator[dict[str, Any]]) -> None:
        runner = self.runner
        seed_globally(runner.device, runner.seed, runner.rank, self.iter)
        began = time.perf_counter()
        taken = list(itertools.islice(batches, self.dataloader.passes))
        loaded = time.perf_counter()
        self.skipped = [entry for batch in taken for entry in batch.pop("skipped", [])]
        self.requests["skipped"] = len(self.skipped)
        taken = [self.prepare(batch) for batch in taken]
        batch = taken[-1]
        runner.module.progress = self.iter / self.max_iters
        runner.call_hook("before_train_iter", batch_idx=position, data_batch=batch)
        with waiting(f"iteration {self.iter + 1}{self._waiting_note}", after=60):
            outputs = self.learn(taken)
            self._exchange_requests(outputs["loss"])
        runner.seconds["data"] += loaded - began
        runner.seconds["training"] += time.perf_counter() - loaded
        runner.call_hook("after_train_iter", batch_idx=position, data_batch=batch, outputs=outputs)
        self.iter += 1

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self.dataloader.dataset.finish(to_device(batch, self.runner.device))

    def learn(self, batches: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        """A forward and backward pass for each batch, and the optimiser's step if one is due."""
        with self.runner.precision.products():
            return self._learn(batches)

    def _learn(self, batches: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        runner, wrapper = self.runner, self.runner.optim_wrapper
        found: dict[str, list[Tensor]] = {}
        for number, batch in enumerate(batches, 1):
            last = number == len(batches)
            synchronise = last and wrapper.should_sync()
            with runner.strategy.forward(synchronise), runner.precision.autocast():
                outputs = runner.model(**batch, mode="loss")
            loss = outputs["loss"] / len(batches) if len(batches) > 1 else outputs["loss"]
            if last:
                wrapper.update_params(loss)
            else:
                wrapper.accumulate(loss)
            for key, value in outputs.items():
                found.setdefault(key, []).append(torch.as_tensor(value).detach())
        if wrapper.should_update():
            with torch.no_grad():
                runner.module.after_step()
        return {key: sum(v[1:], v[0]) / len(v) if v[1:] else v[0] for key, v in found.items()}

    def _exchange_requests(self, loss: Tensor) -> None:
        """Share the requests once a step, so that all processes act on them at the same step."""
        self._unchecked.append(loss)
        step = self.iter + 1
        # Reading a loss waits for the GPU, so do it only at the steps that log anyway.
        logs = step % self.log_interval == 0 or step % self.steps_per_epoch == 0
        if loss.is_cpu or logs or step == self.max_iters:
            losses, self._unchecked = torch.stack(self._unchecked).flatten().tolist(), []
            for age, value in enumerate(reversed(losses), 1):
                if not math.isfinite(value):
                    self.requests["bad_step"] = age  # the oldest wins, here and among processes
        values = ranks.largest([int(self.requests.pop(name, 0)) for name in _REQUESTS])
        self.agreed = dict(zip(_REQUESTS, values))
        self.signal = self.signal or self.agreed["signal"]
        if self.agreed["bad_step"]:
            bad = step + 1 - self.agreed["bad_step"]
            raise SelfsupError(
                f"The loss is not finite (NaN or infinity) at iteration {bad}, in epoch "
                f"{self.epoch_at(bad)}. Earlier checkpoints are kept. Lower "
                "optim_wrapper.optimizer.lr or set optim_wrapper.clip_grad."
            )
