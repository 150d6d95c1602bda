"""Fitting DETR's class layer again after the last step."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook

from selfsup.engine.runner import Runner
from selfsup.ops import ranks

_MOST_IMAGES = 256
_FORWARD_SHARE = 0.6  # of a step's time, with a frozen backbone


class RefitHook(Hook):
    """DETR's loss makes it equally sure of all its boxes. The fit ranks well-placed ones first.

    It takes an image for each step of the run, so that its share of a short run stays small.
    """

    priority = "VERY_HIGH"  # after a budget has ended the run, and before validation

    def seconds(self, runner: Runner, pace: float, left: float) -> float:
        """Its time at the end of `left` seconds, if a step takes `pace`."""
        share = _FORWARD_SHARE / runner.train_dataloader.batch_size
        return share * min(_MOST_IMAGES * pace, left) if runner.module.has_background else 0.0

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        loop, steps = runner.train_loop, runner.iter + 1
        if steps not in (loop.max_iters, loop.end_at_iter) or not runner.module.has_background:
            return
        model, count = runner.inference_model(), min(steps, _MOST_IMAGES)
        state = ranks.from_first(lambda: model.refitted(runner.dataset, count, runner.precision))
        runner.module.load_state_dict(runner.strategy.scatter(state), strict=False)
