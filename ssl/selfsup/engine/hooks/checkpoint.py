"""When checkpoints are taken."""

from __future__ import annotations

import time

from mmengine.hooks import Hook

from selfsup.engine.hooks.validate import ValidateHook
from selfsup.engine.runner import Runner
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.registry import HOOKS
from selfsup.storage.run_folder import POINTER


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves at intervals, when a run is stopped and at its end, but never inside an accumulation.

    Args:
        interval: Epochs between checkpoints, or iterations without `by_epoch`. 0: none.
        iters: Also save every so many iterations.
        minutes: Also save when the last checkpoint is this old.
        max_keep_ckpts: How many `epoch_N.pth`, and how many `iter_N.pth`, to keep. -1: all.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        iters: int | None = None,
        minutes: float | None = None,
        max_keep_ckpts: int | None = 3,
    ) -> None:
        numbers = dict(
            interval=interval, iters=iters, minutes=minutes, max_keep_ckpts=max_keep_ckpts
        )
        for name, value in numbers.items():
            if value is not None and not isinstance(value, int | float):
                raise SelfsupError(f"CheckpointHook's {name} must be a number, not {value!r}.")
        self.interval, self.by_epoch, self.iters = interval, by_epoch, iters
        self.minutes, self.keep = minutes, int(max_keep_ckpts or -1)

    def before_run(self, runner: Runner) -> None:
        self._note_saved(runner)
        # A run resumed from another folder needs a checkpoint here, even if it has no steps left.
        self._missing = runner.iter > 0 and ranks.from_first(
            lambda: not (runner.folder.path / POINTER).exists()
        )

    def between_steps(self, runner: Runner) -> None:
        loop = runner.train_loop
        if since := runner.iter - self._saved_step:
            unit = loop.steps_per_epoch if self.by_epoch else 1
            periods = [self.iters or 0]
            if not self.by_epoch or since >= loop.checkpoint_gap:
                periods.append((self.interval or 0) * unit)
            self._due |= bool(loop.agreed["save"])
            self._due |= any(period > 0 and runner.iter % period == 0 for period in periods)
        if self._due and runner.optim_wrapper.should_update():
            self._save(runner)
        elif self.minutes and time.monotonic() - self._saved_at > 60 * self.minutes:
            loop.requests["save"] = 1

    def _save(self, runner: Runner) -> None:
        stale = runner.iter != self._saved_step or _validated(runner) != self._saved_validations
        if stale or self._missing:
            runner.save_resumable(self.keep)
        self._missing = False
        self._note_saved(runner)

    before_pause = after_train = _save

    def before_finish(self, runner: Runner) -> None:
        """Save before the last validation, so that no training is lost if it fails."""
        if any(step != runner.iter for step in _validated(runner)):
            self._save(runner)

    def _note_saved(self, runner: Runner) -> None:
        self._saved_step, self._saved_at = runner.iter, time.monotonic()
        self._saved_validations = _validated(runner)
        self._due = False


def _validated(runner: Runner) -> list[int | None]:
    return [hook.last_step for hook in runner.hooks if isinstance(hook, ValidateHook)]
