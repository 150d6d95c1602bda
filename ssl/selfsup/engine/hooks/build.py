"""The hooks of a run, from its config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook

from selfsup.console import warn_once
from selfsup.engine.budget import budget_of
from selfsup.engine.hooks.checkpoint import CheckpointHook
from selfsup.engine.hooks.ema import EMAHook
from selfsup.engine.hooks.pool import PoolHook
from selfsup.engine.hooks.refit import RefitHook
from selfsup.engine.hooks.validate import ValidateHook
from selfsup.errors import SelfsupError
from selfsup.registry import HOOKS
from selfsup.tasks.teaching.settings import Teaching


def is_of_type(given: Any, name: str) -> bool:
    """Whether a hook, its config or its name stands for the type `name`."""
    kind = given.get("type") if isinstance(given, Mapping) else given
    if not isinstance(kind, str):
        kind = kind.__name__ if isinstance(kind, type) else type(kind).__name__
    return kind.removeprefix("selfsup.") == name


def build_hooks(
    config: Mapping[str, Any], checkpoint: Mapping[str, Any] | None, began: float
) -> list[Hook]:
    """`began` is when the command began, as `time.time()` counts, for `train_cfg.minutes`."""
    budget = budget_of(config["train_cfg"], checkpoint, began)
    always = ["ParamSchedulerHook", "UnreadableHook", "MetricsHook"]
    if config["vis_backends"]:
        always.append("PicturesHook")
    hooks = []
    for given in (*always, *config["default_hooks"].values(), *config["custom_hooks"]):
        if isinstance(given, ValidateHook | EMAHook):  # one instance may serve several runs
            given.reset()
        if isinstance(given, Hook):
            hooks.append(given)
        elif isinstance(given, Mapping) and "priority" in given:
            hooks.append(HOOKS.build({key: given[key] for key in given if key != "priority"}))
            hooks[-1].priority = given["priority"]
        elif given is not None:
            hooks.append(HOOKS.build(given))
    if teaching := Teaching.of(config):
        hooks.append(PoolHook(teaching))
    if is_of_type(config["model"], "DETR"):
        hooks.append(RefitHook())
    if sum(isinstance(hook, EMAHook) for hook in hooks) > 1:
        raise SelfsupError("A run can have one EMAHook only.")
    if not any(isinstance(hook, CheckpointHook) for hook in hooks):
        hooks.append(CheckpointHook(interval=0))  # a run always keeps where it stopped
    own = [hook for hook in config["custom_hooks"] if not is_of_type(hook, "EMAHook")]
    if own and not any(isinstance(hook, ValidateHook) for hook in hooks):
        warn_once(
            "Nothing validates this run: custom_hooks replaces the recipe's list, and with it its "
            'ValidateHook. Add dict(type="ValidateHook", interval=None) to the list.'
        )
    return hooks if budget is None else [*hooks, budget]
