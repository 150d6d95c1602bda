"""A run's length from a time budget: `train_cfg.minutes`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.hooks import Hook

from selfsup.console import duration, logger
from selfsup.data.batches.loading import Request, TrainLoader
from selfsup.engine.hooks.pool import PoolHook
from selfsup.engine.hooks.refit import RefitHook
from selfsup.engine.runner import Runner
from selfsup.engine.thawing import steps_within
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.ops.shards import local
from selfsup.tasks.teaching.settings import labelling_limits

# Shares of the budget.
_TRIAL = 0.04  # for timing steps
_PLANNED_END = 1.01  # a late run can catch up, but an early one cannot be made longer
_VALIDATIONS = 0.1  # for the validations between the first and the last
_VALIDATIONS_WHEN_LATE = 0.03  # for those validations, even when the run is late
_LATE = 0.03  # this far behind plan, a run skips validations and checkpoints
_CUT_OFF = 1.07  # where the command ends even with steps left

_IN_BFLOAT16 = 0.6  # the time of a validation, over that in fp32
_LONGEST_TRIAL = 30.0  # seconds
_MAX_VALIDATIONS = 10
_CHECKPOINTS = 4
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, spread evenly however many there are


class Budget(Hook):
    """Fixes the number of steps from timed ones, and then keeps the run to its plan.

    Once fitted, the run learns exactly as an ordinary one of that length. A late run catches up
    by leaving out validations and checkpoints, and as a last resort the end of its schedule.
    A resumed run has no deadline.

    Args:
        began: When the command began, as `time.time()` counts.
    """

    priority = "HIGHEST"

    def __init__(self, minutes: float, began: float) -> None:
        self.minutes, self._seconds, self._began = minutes, 60 * minutes, began
        self._points = _MAX_VALIDATIONS
        self._plan: tuple[float, float] | None = None  # when the steps start and end
        self._closing = self._validation = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"minutes": self.minutes, "points": self._points}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._points = state["points"]

    def _elapsed(self) -> float:
        return time.time() - self._began

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        runner.minutes = self.minutes

    def before_first_step(self, runner: Runner) -> None:
        if runner.train_loop.minutes is not None:
            runner.set_length(self._fit(runner))

    def _fit(self, runner: Runner) -> int:
        """The number of steps that fit. The first validation gives the cost of the later ones."""
        loop, seconds = runner.train_loop, runner.seconds
        costs = _time_steps(runner, min(_TRIAL * self._seconds, _LONGEST_TRIAL))
        pace = _mean_over_run(costs)
        # Without a first validation to go by: a forward pass costs a sixth of a step on two views.
        one_pass = pace * loop.steps_per_epoch / 6 if runner.validators else 0.0
        timed = (hook.expected_seconds(runner) for hook in runner.validators)
        self._validation = seconds["validation"] or sum(timed) or one_pass
        planning = (hook.plan for hook in runner.hooks if isinstance(hook, PoolHook))
        labelling = sum(plan(runner, self._seconds, self._validation) for plan in planning)
        checkpoint = 2 * seconds["checkpoints"]  # so far: the first weights, without an optimiser
        report = 2.0 + min(self._validation, 5.0) if runner.config["report"] else 0.0
        left = self._seconds - self._elapsed()
        refits = (h.seconds(runner, pace, left) for h in runner.hooks if isinstance(h, RefitHook))
        self._closing = self._validation + 2 * checkpoint + report + sum(refits)
        start, end = self._elapsed(), _PLANNED_END * self._seconds - self._closing
        self._plan = start, end

        quicker = runner.device.type == "cpu" and runner.precision.dtype is not None
        quicker &= runner.config["amp"]["enable"] is not True  # see `Runner.train`
        each = self._validation * (_IN_BFLOAT16 if quicker else 1) + checkpoint / 2  # with best.pth
        wanted = max(_VALIDATIONS * self._seconds, min(2 * each, (end - start) / 4))
        paced = any(hook.interval is None for hook in runner.validators)
        self._points = min(_MAX_VALIDATIONS, 1 + int(wanted / each)) if paced else 1
        spare = end - start - (self._points - 1) * each - (_CHECKPOINTS - 1) * checkpoint
        spare -= labelling
        for hook in runner.validators:
            if hook.interval:
                period = hook.interval * (loop.steps_per_epoch if hook.by_epoch else 1)
                pace += each / len(runner.validators) / period
        unit = loop.dataloader.accumulation
        fitting = steps_within(spare, pace, costs, runner.module.thaw)
        steps, self._points = ranks.from_first(
            lambda: (max(1, int(fitting / unit)) * unit, self._points)
        )
        if spare < pace * unit:
            logger.warning(
                f"{self.minutes:g} minutes leave no time to train: starting took "
                f"{duration(start)}, and ending will take about {duration(self._closing)}. "
                "Raise --minutes."
            )
        logger.info(
            f"{self.minutes:g} minutes allow {steps:,} iterations "
            f"({steps / loop.steps_per_epoch:.3g} epochs). {_flags(runner, steps)} repeats this "
            "run."
        )
        return steps

    def before_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        if self._plan is None or runner.rank != 0:
            return
        loop, (start, end), now = runner.train_loop, self._plan, self._elapsed()
        planned = start + (end - start) * loop.iter / loop.max_iters
        loop.requests["late"] = now > planned + _LATE * self._seconds
        cheap = runner.seconds["validation"] < _VALIDATIONS_WHEN_LATE * self._seconds
        loop.requests["skip_validation"] = loop.requests["late"] and not cheap
        ahead = min(2 * loop.dataloader.accumulation, loop.max_iters - loop.iter)
        next_stop = now + ahead * (now - start) / max(1, loop.iter)
        loop.requests["overdue"] = next_stop + self._closing > _CUT_OFF * self._seconds

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        loop, step = runner.train_loop, runner.iter + 1
        due = _crosses(step, loop.max_iters, self._points) and not loop.agreed["skip_validation"]
        if (
            loop.agreed["overdue"]
            and step < loop.max_iters
            and runner.optim_wrapper.should_update()
        ):
            due = False
            loop.end_at_iter = runner.config["train_cfg"]["end_at_iter"] = step
            runner.write_config()
            logger.warning(
                f"The machine has slowed down, so the run ends at iteration {step} of "
                f"{loop.max_iters} to keep to {self.minutes:g} minutes. To repeat it, pass "
                f"{_flags(runner, loop.max_iters, f'train_cfg.end_at_iter={step}')}."
            )
        loop.validation_due = due
        loop.checkpoint_gap = loop.max_iters / _CHECKPOINTS * (2 if loop.agreed["late"] else 1)


def budget_of(
    length: dict[str, Any], checkpoint: Mapping[str, Any] | None, began: float
) -> Budget | None:
    """The hook for the config section `length`. Resuming puts the fitted length into it."""
    minutes = length.get("minutes")
    if minutes is not None and not (type(minutes) in (int, float) and 0 < minutes < math.inf):
        raise SelfsupError(f"--minutes must be a number above 0, not {minutes!r}.")
    if checkpoint is None:
        return None if minutes is None else Budget(minutes, began)
    state = checkpoint["resume"]
    fitted = state["hooks"].get("Budget.1", {}).get("minutes")
    if minutes not in (None, fitted):
        raise SelfsupError(
            f"This run's length is fixed at {state['max_iters']} iterations, so --minutes "
            f"{minutes:g} cannot apply. Leave it out, or change the length with --iters."
        )
    if minutes is not None:
        ended = checkpoint["config"]["train_cfg"].get("end_at_iter")
        length.update(minutes=None, max_iters=state["max_iters"], end_at_iter=ended)
    return None if fitted is None else Budget(fitted, began)


def _flags(runner: Runner, steps: int, *keys: str) -> str:
    """What takes the place of `--minutes` in the command that repeats the run."""
    limits = (f"{key}={count}" for key, count in labelling_limits(runner.config).items())
    options = " ".join([*keys, *limits])
    return f"--iters {steps} --cfg-options {options}" if options else f"--iters {steps}"


def _crosses(step: int, total: int, parts: int) -> bool:
    """Whether `step` completes one of `parts` equal shares of `total`."""
    return step * parts // total > (step - 1) * parts // total


def _time_steps(runner: Runner, seconds: float) -> dict[float, float]:
    """Seconds per step by progress, from real steps that are then undone. No hooks are called."""
    loop, module = runner.train_loop, runner.module
    unit, marks = loop.dataloader.accumulation, [time.perf_counter()]
    batches = loop.dataloader.load(_trial_requests(loop.dataloader))
    with _restored(module), contextlib.closing(batches):
        runner.optim_wrapper.initialize_count_status(runner.model, 0, -1)
        runner.model.train()
        for number in itertools.count():
            taken = list(itertools.islice(batches, loop.dataloader.passes))
            for batch in taken:
                batch.pop("skipped", None)
            module.progress = _progress(number // unit)
            loop.learn([loop.prepare(batch) for batch in taken])["loss"].item()  # waits for GPU
            if (number + 1) % unit == 0:
                marks.append(time.perf_counter())
                enough = len(marks) > 3 and marks[-1] - marks[1] > seconds
                if ranks.largest([enough])[0]:
                    break
    # The first steps choose kernels and touch memory, and their batches were made in advance.
    steps = range(max(1, len(marks) // 4), len(marks) - 1)
    return {_progress(n): (marks[n + 1] - marks[n]) / unit for n in steps}


def _mean_over_run(costs: dict[float, float]) -> float:
    """The mean of costs keyed by progress, each weighted by the part of the run nearest to it."""
    points = sorted(costs)
    borders = [0.0, *((a + b) / 2 for a, b in itertools.pairwise(points)), 1.0]
    return sum(costs[at] * (b - a) for at, (a, b) in zip(points, itertools.pairwise(borders)))


def _progress(number: int) -> float:
    """The progress, 0 to 1, that a trial step simulates: a step's cost can change during a run."""
    return (0.5 + number * _GOLDEN) % 1


def _trial_requests(loader: TrainLoader) -> Iterator[Request]:
    for number, (indices, moment) in enumerate(loader.requests(0, 2**62)):
        progress = _progress(number // (loader.accumulation * loader.passes))
        yield indices, dataclasses.replace(moment, progress=progress)


@contextlib.contextmanager
def _restored(module: torch.nn.Module) -> Iterator[None]:
    def tensors() -> dict[str, torch.Tensor]:
        named = itertools.chain(module.named_parameters(), module.named_buffers())
        return {name: local(value) for name, value in named}

    kept = {name: value.detach().to("cpu", copy=True) for name, value in tensors().items()}
    yield
    with torch.no_grad():
        for name, value in tensors().items():
            value.copy_(kept[name])
    module.zero_grad()
    module.progress = 0.0  # type: ignore[assignment]
