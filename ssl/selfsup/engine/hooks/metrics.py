"""From the message hub to metrics.jsonl and the log back ends."""

from __future__ import annotations

from mmengine.hooks import Hook

from selfsup.engine.runner import Runner
from selfsup.registry import HOOKS


@HOOKS.register_module()
class MetricsHook(Hook):
    """Writes one line for each step that logged a loss or a score, with every new scalar."""

    priority = 80

    def before_train(self, runner: Runner) -> None:
        self._validating = runner.seconds["validation"] if runner.iter else 0.0

    def between_steps(self, runner: Runner) -> None:
        if not runner.train_loop.stopping:  # else the line may still lack a postponed validation
            self.after_train(runner)

    def after_train(self, runner: Runner) -> None:
        hub = runner.message_hub
        if not hub.has_unread("val/", "train/images_per_second"):
            return
        scalars = hub.take_unread()
        if runner.metrics is None:
            return
        row = {
            "epoch": runner.train_loop.epoch_at(runner.iter),
            "iter": runner.iter,
            "time": round(sum(runner.seconds.values()), 3),
            **scalars,
        }
        if spent := runner.seconds["validation"] - self._validating:
            row["val_seconds"] = round(spent, 3)
        self._validating = runner.seconds["validation"]
        runner.folder.require()
        runner.metrics.append(row)
        runner.visualizer.add_scalars(scalars, step=runner.iter)
