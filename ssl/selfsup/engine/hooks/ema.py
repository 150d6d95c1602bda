"""An exponential moving average of any model's weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.engine.runner import Runner
from selfsup.errors import SelfsupError, suggest
from selfsup.ops.momentum import update_average
from selfsup.registry import HOOKS

_SCHEDULES = ("warmup", "exponential", "constant")


@HOOKS.register_module()
class EMAHook(Hook):
    """Averages parameters and buffers. Validation and a checkpoint's `state_dict` use the average.

    The trained weights go into the checkpoint under `ema`, so a resumed run has both. With
    `adapt.keep_start`, that share of the backbone's starting weights is mixed into the average.

    Args:
        decay: Share of the average that survives an optimiser step. 0: no average over time.
        schedule: How the decay rises over the first steps t: `warmup` is min(decay,
            (1 + t) / (10 + t)), `exponential` is decay * (1 - exp(-(1 + t) / tau)); or `constant`.
        reset_interval: Restart the average from the trained weights every this many epochs.
        exclude: Weights whose names contain one of these are not averaged.
    """

    # Before the hooks that validate and save, which must see this step's average.
    priority = "VERY_HIGH"

    def __init__(
        self,
        decay: float = 0.9998,
        schedule: str = "warmup",
        tau: float = 2000,
        reset_interval: int | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        if not 0 <= decay < 1 or tau <= 0:
            raise SelfsupError("EMAHook needs a decay from 0 to below 1, and a positive tau.")
        if schedule not in _SCHEDULES:
            raise SelfsupError(
                f"Unknown EMA schedule '{schedule}'. {suggest(schedule, _SCHEDULES)}"
            )
        if reset_interval is not None and reset_interval < 1:
            raise SelfsupError(f"reset_interval is a number of epochs, not {reset_interval}.")
        self.decay, self.schedule, self.tau = decay, schedule, tau
        self.reset_interval = reset_interval
        self.exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        self.reset()

    def reset(self) -> None:
        """Forget an earlier run."""
        self.steps = self.cycle = 0
        self._average: dict[str, Tensor] | None = None
        self._start: dict[str, Tensor] | None = None
        self._trained: dict[str, Tensor] | None = None  # set while the model holds the average

    def decay_at(self, step: int) -> float:
        if self.schedule == "warmup":
            return min(self.decay, (1 + step) / (10 + step))
        if self.schedule == "exponential":
            return self.decay * -math.expm1(-(1 + step) / self.tau)
        return self.decay

    def _weights(self, runner: Runner) -> dict[str, Tensor]:
        """The model's own tensors that are averaged."""
        state = runner.module.state_dict()
        for part in self.exclude:
            if not any(part in name for name in state):
                words = {word for name in state for word in name.split(".") if not word.isdigit()}
                raise SelfsupError(
                    f"EMA exclude '{part}' matches no weight. {suggest(part, words)}"
                )
        return {
            name: value
            for name, value in state.items()
            if value.is_floating_point() and not any(part in name for part in self.exclude)
        }

    def _averages(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._average is None:
            self._average = {name: value.clone() for name, value in weights.items()}
        return self._average

    def _result(self, runner: Runner, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights to validate and save: the average, mixed with the starting weights."""
        averages = self._averages(weights) if self.decay else self._trained or weights
        share, starts = _start_share(runner), self._start or {}
        return averages | {name: averages[name].lerp(starts[name], share) for name in starts}

    def before_train(self, runner: Runner) -> None:
        weights = self._weights(runner)
        if self.decay:
            self._averages(weights)
        if self._start is None and _start_share(runner):
            module = runner.module
            learning = (n for n, p in module.backbone.named_parameters() if p.requires_grad)
            names = [f"{module.result_key}.{name}" for name in learning]
            self._start = {name: weights[name].clone() for name in names if name in weights}

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        if not self.decay or not runner.optim_wrapper.should_update():
            return
        weights = self._weights(runner)
        cycle = runner.epoch // self.reset_interval if self.reset_interval else 0
        if cycle != self.cycle:
            self.cycle, self.steps, self._average = cycle, 0, None
        averages = self._averages(weights)
        update_average(list(averages.values()), list(weights.values()), self.decay_at(self.steps))
        self.steps += 1

    def before_val(self, runner: Runner) -> None:
        weights = self._weights(runner)
        self._trained = {name: value.clone() for name, value in weights.items()}
        _copy(weights, self._result(runner, weights))

    def after_val(self, runner: Runner) -> None:
        if self._trained is not None:
            _copy(self._weights(runner), self._trained)
            self._trained = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        weights = self._weights(runner)
        checkpoint["state_dict"] = {**checkpoint["state_dict"], **self._result(runner, weights)}
        trained = self._trained or weights
        checkpoint["ema"] = {"trained": trained, "steps": self.steps, "cycle": self.cycle}
        if self._start:
            checkpoint["ema"] |= {"start": self._start, "average": self._average}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        weights = self._weights(runner)
        saved = checkpoint.get("ema") or {}
        if self.decay:
            _copy(self._averages(weights), saved.get("average") or checkpoint["state_dict"])
        if "start" in saved:
            self._start = {name: weights[name].clone() for name in saved["start"]}
            _copy(self._start, saved["start"])
        if saved:
            self.steps, self.cycle = saved["steps"], saved["cycle"]
            checkpoint["state_dict"] = {**checkpoint["state_dict"], **saved["trained"]}
            runner.module.load_state_dict(checkpoint["state_dict"])


def _start_share(runner: Runner) -> float:
    return (runner.config["adapt"] or {}).get("keep_start", 0.0)


@torch.no_grad()
def _copy(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
