"""What the engine costs: its steps against a bare torch loop's, with one model and loader.

The model is the small conv net at a small batch, so that the steps are short and overhead shows.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.hooks import Hook

from selfsup.engine.hooks.metrics import MetricsHook
from selfsup.ops.device import to_device
from stages.race import Result, Setup
from stages.training import train_simclr

BATCH_SIZE = 64
BLOCK = 50  # steps of each side in a round: the default logging interval, so a round logs once
TURN = 5  # steps before the other side has its turn: a machine's pace drifts within seconds
LONG_RUN = 500_000


class Alternate(Hook):
    """Runs bare steps in turn with the engine's, before and after ageing it."""

    priority = "LOWEST"

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.turns, self.age = (1, 500) if setup.quick else (BLOCK // TURN, LONG_RUN)
        self.rates: list[tuple[list[float], list[float]]] = []

    def before_train(self, runner: Any) -> None:
        self._script = self._measure(runner)

    def between_steps(self, runner: Any) -> None:
        runner.train_loop.stop_training = next(self._script, True)

    def _measure(self, runner: Any) -> Iterator[bool]:
        """Each value yielded lets the engine take one step."""
        model = copy.deepcopy(runner.module).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        batches = runner.train_dataloader.stream(0, runner.max_iters)

        def bare() -> Iterator[bool]:
            for _ in range(TURN):
                inputs = to_device(next(batches)["inputs"], runner.device)
                model(inputs, mode="loss")["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
            yield from ()

        def engine() -> Iterator[bool]:
            yield from [False] * TURN

        for side in (engine, bare) * self.turns:
            yield from side()
        for aged in (False, True):
            if aged:
                self._age(runner)
            self.rates.append(([], []))
            for _ in range(self.setup.count(9)):
                seconds = dict.fromkeys((engine, bare), 0.0)
                for side in (engine, bare) * self.turns:
                    start = self.setup.clock()
                    yield from side()
                    seconds[side] += self.setup.clock() - start
                for rates, spent in zip(self.rates[-1], seconds.values()):
                    rates.append(self.turns * TURN / spent)
        batches.close()

    def _age(self, runner: Any) -> None:
        """Take the schedule and the logs through a long run's steps, without the model."""
        writer = next(hook for hook in runner.hooks if isinstance(hook, MetricsHook))
        loop, outputs = runner.train_loop, {"loss": torch.ones((), device=runner.device)}
        for _ in range(self.age):
            step = dict(batch_idx=loop.iter % loop.steps_per_epoch, data_batch=None)
            runner.call_hook("before_train_iter", **step)
            runner.seconds["training"] += 1e-3
            runner.call_hook("after_train_iter", **step, outputs=outputs)
            loop.iter += 1
            writer.between_steps(runner)
        loop.epoch = loop.iter // loop.steps_per_epoch
        assert runner.metrics.lines >= self.age // BLOCK


def engine_efficiency(setup: Setup) -> Result:
    """The worse of the ratios at the start of a run and after LONG_RUN steps."""
    hook = Alternate(setup)
    train_simclr(setup, hook, backbone="convnet", batch_size=BATCH_SIZE, iters=2 * LONG_RUN)
    fresh, aged = (Result("bare loop", "steps/s", *rates) for rates in hook.rates)
    worse = min(fresh, aged, key=lambda result: result.ratio)
    worse.extras = {"at_start": fresh.ratio, "after_long_run": aged.ratio}
    return worse
