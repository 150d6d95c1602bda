"""The state of a run besides its model: into a checkpoint, and back."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.hooks import EarlyStoppingHook

from selfsup.console import logger
from selfsup.engine import schedules
from selfsup.engine.base_runner import BaseRunner
from selfsup.engine.loops import TrainLoop
from selfsup.errors import SelfsupError
from selfsup.weights import hub


def _stateful_hooks(runner: BaseRunner) -> Iterator[tuple[str, Any]]:
    """The hooks that have state, under names that stay the same when other hooks are added."""
    seen: dict[str, int] = collections.Counter()
    for hook in runner.hooks:
        if hasattr(hook, "state_dict") or isinstance(hook, EarlyStoppingHook):
            kind = type(hook).__name__
            seen[kind] += 1
            yield f"{kind}.{seen[kind]}", hook


def capture(loop: TrainLoop, metrics_lines: int) -> dict[str, Any]:
    """The keys that make a checkpoint resumable. All processes call this."""
    runner, loader = loop.runner, loop.dataloader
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
        "metrics_lines": metrics_lines,
        "unlogged": runner.message_hub.unread(),
        "seconds": dict(runner.seconds),
        "hooks": hooks,
        "revisions": dict(hub.revisions),
    }
    return {"optimizer": runner.optim_wrapper.state_dict(), "resume": state}


def restore(loop: TrainLoop, checkpoint: Mapping[str, Any]) -> None:
    state, runner = checkpoint["resume"], loop.runner
    _place(loop, state)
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


def _place(loop: TrainLoop, state: Mapping[str, Any]) -> None:
    """Set the loop's epoch and iteration from the saved run, and log what has changed since."""
    loader = loop.dataloader
    epoch, step = divmod(state["iter"], state["steps_per_epoch"])
    counted = map(loop.runner.config["train_cfg"].get, ("max_iters", "min_iters"))
    # Whether batch size was traded against accumulation, the only change allowed in this case.
    traded = (
        state["world_size"] == loader.world_size
        and state["total_batch"] != loader.total_batch
        and not loop.runner.config["train_dataloader"].get("total_batch")
    )
    if loop.max_iters in counted and not traded:  # a length in iterations goes on counting them
        step = state["iter"]
        epoch, step = divmod(step - step % loader.accumulation, len(loader))
    elif (state["total_batch"], state["steps_per_epoch"]) != (loader.total_batch, len(loader)):
        step = min(step * state["total_batch"] // loader.total_batch, len(loader) - 1)
        step -= step % loader.accumulation
    loop.epoch, loop.iter = epoch, epoch * len(loader) + step
    if loop.iter > loop.max_iters:
        raise SelfsupError(
            f"The checkpoint is at iteration {loop.iter}, past the end of this run "
            f"({loop.max_iters}). Raise --epochs or --iters."
        )
    logger.info(f"Resuming after {epoch} epochs, at iteration {loop.iter} of {loop.max_iters}.")
    if state["images"] != len(loader.dataset):
        logger.warning(
            f"There are now {len(loader.dataset)} training images, not {state['images']}: "
            "the rest of the run will differ from an uninterrupted one."
        )
    if (state["world_size"], state["total_batch"]) != (loader.world_size, loader.total_batch):
        logger.warning(
            f"Processes change from {state['world_size']} to {loader.world_size}, the total "
            f"batch from {state['total_batch']} to {loader.total_batch}, and iterations per "
            f"epoch from {state['steps_per_epoch']} to {len(loader)}. The learning rate follows "
            "the total batch. The result will not be bit-identical to an uninterrupted run."
        )
    if state["max_iters"] != loop.max_iters:
        logger.info(
            f"The schedule is rebuilt for {loop.max_iters} iterations instead of "
            f"{state['max_iters']}."
        )
    else:
        loop.stop_training = state["stop_training"]
