"""A kind of forward pass, shared by the evaluators that name it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError, suggest
from selfsup.evaluation.base import Evaluator

_BUILT_IN = {
    "features": "features.validation",
    "detections": "detection.validation",
    "boxes": "detection.box_features",
}


class Pass:
    """Opens its data once and scores a model on it again and again."""

    name: str
    _kinds: dict[str, type[Pass]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Pass._kinds[cls.name] = cls

    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        data: DataSettings,
        *,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        self.evaluators = list(evaluators)
        self.data = data
        self.batch_size = batch_size
        self.workers = workers

    def check(self, model: Any) -> None:
        """Refuse a model that cannot be scored, before it is trained."""

    def run(self, model: Any) -> dict[str, float]:
        """Called on all processes, in eval mode and without gradients. Rank 0's result counts."""
        raise NotImplementedError


def build_passes(evaluators: Sequence[Evaluator], data: DataSettings, **options: Any) -> list[Pass]:
    """One pass for each kind that `evaluators` name."""
    passes = []
    for name in dict.fromkeys(evaluator.task for evaluator in evaluators):
        if name in _BUILT_IN:
            importlib.import_module(f"selfsup.tasks.{_BUILT_IN[name]}")
        if name not in Pass._kinds:
            raise SelfsupError(f"Unknown evaluator task '{name}'. {suggest(name, _BUILT_IN)}")
        own = [evaluator for evaluator in evaluators if evaluator.task == name]
        passes.append(Pass._kinds[name](own, data, **options))
    return passes
