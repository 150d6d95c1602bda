"""Validation of any task by its own `score`, and the passes that a list of evaluators needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from selfsup.data.batches.pictures import verify
from selfsup.data.settings import DataSettings
from selfsup.data.splits import HOLDOUT
from selfsup.errors import SelfsupError, suggest
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import Measured
from selfsup.models.fuse import for_inference
from selfsup.ops import ranks
from selfsup.registry import TASKS
from selfsup.tasks.base import Task, task_of
from selfsup.tasks.inference import infer
from selfsup.tasks.passes import Pass


class TaskPass(Pass):
    """Runs the whole model on the held-out images, and hands the results to `task.score`."""

    def __init__(
        self, task: Task, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any
    ) -> None:
        super().__init__(evaluators, data, **options)
        self.task, self._metrics = task, {"metrics": self.evaluators} if evaluators else {}
        with ranks.together():
            splits = task.splits(data)
            self.images = splits.queries
            if splits.bank is None or (splits.query_split == HOLDOUT and not len(self.images)):
                raise SelfsupError(
                    f"{data.source} leaves no image to validate on. Add images or a val split, "
                    "raise data.holdout, or set custom_hooks=[] to train without validation."
                )
            verify(self.images, data.skip_unreadable_val)

    def check(self, model: Any) -> None:
        if task_of(model).kind != self.task.kind:
            name = getattr(self.evaluators[0], "name", type(self.evaluators[0]).__name__)
            others = " or ".join(kind.evaluator for kind in self.task.passes.values())
            raise SelfsupError(
                f"{name} needs a {self.task.kind}, in training or in `selfsup evaluate`. To score "
                f"a backbone on {self.task.targets}, use the {others} evaluator."
            )
        self.task.prepare(self.task.describe(model), self.images, **self._metrics)

    def run(self, model: Any) -> dict[str, float]:
        self.check(model)
        task, loaded = self.task, self.task.load(for_inference(model))
        images = task.prepare(loaded.description, self.images, **self._metrics)
        own = infer(
            task.predictor(loaded, batch_size=self.batch_size),
            images,
            skip_unreadable=self.data.skip_unreadable_val,
            keep=lambda prediction: (prediction.number, task.keep(images, prediction)),
            workers=self.workers,
            together=True,
        )
        parts, scores = ranks.to_first(list(own)), Measured()
        with ranks.together():
            if parts is not None:
                kept = dict(item for part in parts for item in part)
                scores |= task.score_kept(loaded.description, images, kept, **self._metrics)
        return scores


def build_passes(
    task: Task, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any
) -> list[Pass]:
    """One pass for each value of `Evaluator.task`. Without evaluators, `task` scores itself."""
    if not evaluators and task.can("score"):
        return [TaskPass(task, [], data, **options)]
    passes: list[Pass] = []
    for name in dict.fromkeys(evaluator.task for evaluator in evaluators):
        own = [evaluator for evaluator in evaluators if evaluator.task == name]
        owner = task if name in task.passes else _task_that_feeds(name)
        if name in owner.passes:
            passes.append(owner.passes[name](own, data, **options))
        else:
            passes.append(TaskPass(owner, own, data, **options))
    return passes


def _task_that_feeds(name: str) -> Task:
    tasks = [TASKS.build(each) for each in TASKS.names()]
    owners = {key: task for task in tasks for key in (*task.passes, task.evaluator_task) if key}
    if name not in owners:
        raise SelfsupError(f"Unknown evaluator task '{name}'. {suggest(name, owners)}")
    return owners[name]
