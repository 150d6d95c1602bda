"""Fitting DETR's class layer again after the last step."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook

from selfsup.data.batches.boxes import DetectionDataset
from selfsup.engine.runner import Runner
from selfsup.ops import ranks

_MOST_IMAGES = 256
_FORWARD_SHARE = 0.6  # of a step's time, with a frozen backbone


class RefitHook(Hook):
    """DETR's loss makes it equally sure of all its boxes. The fit ranks well-placed ones first.

    A run of fewer steps than the fit has images goes without. It has changed the layer little, the
    fit would take much of its time, and a fit to fewer images would be worse than the first one.
    """

    priority = "VERY_HIGH"  # after a budget has ended the run, and before validation

    def seconds(self, runner: Runner, pace: float, left: float) -> float:
        """Its time at the end of `left` seconds, if a step takes `pace`."""
        steps_time = _images(runner) * pace
        share = _FORWARD_SHARE / runner.train_dataloader.batch_size
        return share * steps_time if steps_time <= left else 0.0

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        loop, steps = runner.train_loop, runner.iter + 1
        if steps not in (loop.max_iters, loop.end_at_iter):
            return
        if 0 < (count := _images(runner)) <= steps:
            refit = runner.inference_model().refitted
            state = ranks.from_first(lambda: refit(runner.dataset, count, runner.precision))
            runner.module.load_state_dict(runner.strategy.scatter(state), strict=False)


def _images(runner: Runner) -> int:
    """How many annotated images the fit takes: none, if this run has no use for it."""
    if runner.module.has_background and isinstance(runner.dataset, DetectionDataset):
        return min(len(runner.dataset.images), _MOST_IMAGES)
    return 0
