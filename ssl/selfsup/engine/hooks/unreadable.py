"""Keeping count of the training images that had to be skipped."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook

from selfsup.console import logger, warn_once
from selfsup.engine.runner import Runner
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.registry import HOOKS


@HOOKS.register_module()
class UnreadableHook(Hook):
    """Logs each skipped path once, and stops the run past `data.max_unreadable`."""

    def __init__(self) -> None:
        self.paths: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"paths": sorted(self.paths)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.paths = set(state["paths"])

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loop = runner.train_loop
        if not loop.agreed["skipped"]:
            return
        for part in ranks.from_all(loop.skipped):
            for path, reason in part:
                if path not in self.paths:
                    self.paths.add(path)
                    warn_once(f"Skipping unreadable image {path}: {reason}")
        runner.message_hub.update_scalar("train/unreadable", len(self.paths))
        total, limit = len(loop.dataloader.dataset), runner.data.max_unreadable
        if len(self.paths) > limit * total:
            raise SelfsupError(
                f"{len(self.paths)} of {total} training images are unreadable, more than "
                f"data.max_unreadable={limit} allows. `selfsup check` lists them."
            )

    def after_train(self, runner: Runner) -> None:
        if self.paths:
            logger.warning(f"{len(self.paths)} unreadable training images were skipped.")
