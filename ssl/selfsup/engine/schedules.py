"""Schedules as functions of the iteration. They are never saved: a resumed run rebuilds them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.optim import OptimWrapper, _ParamScheduler

from selfsup.errors import SelfsupError
from selfsup.registry import PARAM_SCHEDULERS

_RESTART = 0.5  # of the first part's values: the full rate would undo much of what was learned


class _WarmupSchedule(_ParamScheduler):
    """A linear rise over the first `warmup` share of the run, or `warmup_iters`, then `decay`.

    The steps of `restarts` divide the run into parts, and each gets a whole schedule. A run
    of fewer than `full_rate_iters` gets that share of the learning rate.
    """

    def __init__(
        self,
        optimizer: OptimWrapper,
        end: int,
        warmup: float = 0.0,
        warmup_iters: int | None = None,
        param_name: str = "lr",
        restarts: Sequence[int] = (),
        full_rate_iters: int = 0,
    ) -> None:
        if not 0 <= warmup <= 1:
            raise SelfsupError(f"warmup is a share of the run, not {warmup}. See warmup_iters.")
        self.warmup, self.warmup_iters, self.restarts = warmup, warmup_iters, restarts
        self.share = end / full_rate_iters if param_name == "lr" and end < full_rate_iters else 1
        super().__init__(optimizer, param_name, end=end, by_epoch=False)

    def decay(self, step: int, rise: int, end: int) -> float:
        raise NotImplementedError

    def _get_value(self) -> list[float]:
        first = max((at for at in self.restarts if at <= self.last_step), default=0)
        last = min((at for at in self.restarts if at > self.last_step), default=self.end)
        step, end = self.last_step - first, last - first
        rise = min(
            round(self.warmup * end) if self.warmup_iters is None else self.warmup_iters, end
        )
        factor = (step + 1) / rise if step < rise else self.decay(step, rise, end)
        factor *= self.share * (_RESTART if first else 1)
        return [
            base if self.param_name == "lr" and group.get("fixed_lr") else base * factor
            for base, group in zip(self.base_values, self.optimizer.param_groups)
        ]

    def seek(self, step: int) -> None:
        self.last_step = self._global_step = step - 1
        self.step()


@PARAM_SCHEDULERS.register_module()
class WarmupCosine(_WarmupSchedule):
    """Half a cosine from the start value to `final` times it."""

    def __init__(self, final: float = 0.0, **kwargs: Any) -> None:
        self.final = final
        super().__init__(**kwargs)

    def decay(self, step: int, rise: int, end: int) -> float:
        done = (step - rise) / max(1, end - rise)
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * done)) / 2


@PARAM_SCHEDULERS.register_module()
class WarmupSteps(_WarmupSchedule):
    """Multiplied by `gamma` at each of `milestones`, which are shares of the run."""

    def __init__(self, milestones: Sequence[float] = (), gamma: float = 0.1, **kwargs: Any) -> None:
        if not all(0 < share <= 1 for share in milestones):
            raise SelfsupError(f"milestones are shares of the run, 0 to 1, not {milestones}.")
        self.milestones, self.gamma = milestones, gamma
        super().__init__(**kwargs)

    def decay(self, step: int, rise: int, end: int) -> float:
        return self.gamma ** sum(step >= round(share * end) for share in self.milestones)


def build_schedules(
    configs: Sequence[Mapping[str, Any]],
    optimizer: OptimWrapper,
    epoch_length: int,
    max_iters: int,
    restarts: Sequence[int] = (),
    full_rate_iters: int = 0,
) -> list[_ParamScheduler]:
    """Build selfsup's or mmengine's schedules, at iteration 0."""
    schedules = []
    for config in configs:
        kind: Any = PARAM_SCHEDULERS.lookup(config["type"])
        by_epoch = not issubclass(kind, _WarmupSchedule) and config.get("by_epoch", True)
        end = math.ceil(max_iters / epoch_length) if by_epoch else max_iters
        arguments = {"optimizer": optimizer, "end": end, **config}
        if issubclass(kind, _WarmupSchedule):
            arguments = {"restarts": restarts, "full_rate_iters": full_rate_iters} | arguments
        if arguments.pop("convert_to_iter_based", False):
            del arguments["type"]
            schedules.append(kind.build_iter_from_epoch(epoch_length=epoch_length, **arguments))
        else:
            schedules.append(PARAM_SCHEDULERS.build(arguments))
        if getattr(schedules[-1], "need_val_args", False):
            raise SelfsupError(
                f"{config['type']} depends on scores, so it could not be resumed. Use a schedule "
                "that follows the iteration, and ValidateHook's `patience`."
            )
    # Otherwise mmengine warns about the order of calls under accumulation and on resuming.
    optimizer._global_step = 0  # type: ignore[attr-defined]
    return schedules


def advance(schedules: Sequence[_ParamScheduler], iteration: int, epoch_length: int) -> None:
    """Bring new schedules to `iteration`. mmengine's are recursive, so their steps are replayed."""
    if all(isinstance(schedule, _WarmupSchedule) for schedule in schedules):
        for schedule in schedules:
            schedule.seek(iteration)  # type: ignore[attr-defined]
        return
    for step in range(1, iteration + 1):
        for by_epoch in (False, True) if step % epoch_length == 0 else (False,):
            for schedule in schedules:
                if schedule.by_epoch == by_epoch:
                    schedule.step()
