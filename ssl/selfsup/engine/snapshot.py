"""The state of a run besides its model: into a checkpoint, and back."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mmengine.hooks import EarlyStoppingHook

from selfsup.engine import resume, schedules

if TYPE_CHECKING:
    from selfsup.engine.runner import Runner


def _stateful_hooks(runner: Runner) -> Iterator[tuple[str, Any]]:
    """Under names that survive adding other hooks."""
    seen: dict[str, int] = collections.Counter()
    for hook in runner.hooks:
        if hasattr(hook, "state_dict") or isinstance(hook, EarlyStoppingHook):
            kind = type(hook).__name__
            seen[kind] += 1
            yield f"{kind}.{seen[kind]}", hook


def capture(runner: Runner) -> dict[str, Any]:
    """The keys that make a checkpoint resumable. All processes call this."""
    loop, loader = runner.train_loop, runner.train_dataloader
    hooks = {
        name: {"wait_count": hook.wait_count, "best_score": hook.best_score}
        if isinstance(hook, EarlyStoppingHook)
        else hook.state_dict()
        for name, hook in _stateful_hooks(runner)
    }
    state = {
        "iter": loop.iter,
        "max_iters": loop.max_iters,
        "steps_per_epoch": loop.steps_per_epoch,
        "stop_training": loop.stop_training,
        "images": len(loader.dataset),
        "batch_size": loader.batch_size,
        "total_batch": loader.total_batch,
        "world_size": loader.world_size,
        "metrics_lines": runner.metrics.lines if runner.metrics else 0,
        "unlogged": runner.message_hub.unread(),
        "seconds": dict(runner.seconds),
        "hooks": hooks,
    }
    return {"optimizer": runner.optim_wrapper.state_dict(), "resume": state}


def restore(runner: Runner, checkpoint: Mapping[str, Any]) -> None:
    state, loop = checkpoint["resume"], runner.train_loop
    resume.place(loop, state)
    checkpoint = runner.strategy.scatter(checkpoint)
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    runner.module.load_state_dict(checkpoint["state_dict"])
    runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
    schedules.advance(runner.param_schedulers, loop.iter, loop.steps_per_epoch)
    runner.seconds.update(state["seconds"])
    runner.message_hub.update_scalars(state["unlogged"])
    for name, hook in _stateful_hooks(runner):
        if name not in state["hooks"]:
            continue
        if isinstance(hook, EarlyStoppingHook):
            vars(hook).update(state["hooks"][name])
        else:
            hook.load_state_dict(state["hooks"][name])
