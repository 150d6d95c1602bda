"""Validation of any task by its own `score`, and the passes that a list of evaluators needs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from selfsup.console import logger
from selfsup.data.batches.pictures import verify
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.data.splits import TEST, held_out_split, unseen
from selfsup.errors import SelfsupError, suggest
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import Measured
from selfsup.ops import ranks
from selfsup.ops.distributed import world_size
from selfsup.tasks.base import Task, all_tasks, task_of
from selfsup.tasks.inference import Predictor, infer
from selfsup.tasks.passes import Pass


class TaskPass(Pass):
    """Runs the whole model on the held-out images, and hands the results to `task.score`."""

    def __init__(
        self, task: Task, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any
    ) -> None:
        super().__init__(evaluators, data, **options)
        self.task, self._metrics = task, {"metrics": self.evaluators} if evaluators else {}
        with ranks.together():
            self.images = self.scored = self._held_out(task.opened(data))
            verify(self.images, data.skip_unreadable_val)

    def _held_out(self, data: DataSettings) -> ImageSet:
        dataset = data.val_source or data.source
        # A set that only a ValidateHook names needs no training split.
        if dataset.training_split is None and (name := held_out_split(dataset)):
            self.chooses, notes = name != TEST, list[str]()
            images = unseen(dataset.splits[name].annotated(), data.seen, name, notes)
            for note in notes:
                logger.info(note)
            return images
        splits = self.task.splits(data)
        if splits.bank is None or not splits.queries:
            raise SelfsupError(
                f"{data.source} leaves no image to validate on. Add images or a val split, "
                "raise data.holdout, or set custom_hooks=[] to train without validation."
            )
        self.chooses = splits.chooses
        return splits.queries

    def check(self, model: Any) -> None:
        self._prepared_for(model)

    def _prepared_for(self, model: Any) -> ImageSet:
        if task_of(model).kind != self.task.kind:
            name = getattr(self.evaluators[0], "name", type(self.evaluators[0]).__name__)
            others = " or ".join(kind.evaluator for kind in self.task.passes.values())
            raise SelfsupError(
                f"{name} needs a {self.task.kind}, in training or in `selfsup evaluate`. To score "
                f"a backbone on {self.task.targets}, use the {others} evaluator."
            )
        return self.task.prepare(self.task.describe(model), self.images, **self._metrics)

    def expected_seconds(self, model: Any) -> float:
        return seconds_for(self.task.validation_predictor(model, self.batch_size), self.images)

    def run(self, model: Any) -> dict[str, float]:
        task, images = self.task, self._prepared_for(model)
        predictor = task.validation_predictor(model, self.batch_size)
        own = infer(
            predictor,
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
                description = predictor.model.description
                scores |= task.score_kept(description, images, kept, **self._metrics)
        return scores


def seconds_for(predictor: Predictor, images: ImageSet) -> float:
    """About how long all processes take for a pass over `images`, timed on a few of them."""
    few = images.with_targets(None).subset(images.sample_indices(4))
    for part in (few.subset([0]), few):  # the first pass chooses kernels
        began = time.perf_counter()
        with contextlib.suppress(SelfsupError):  # the real pass reports unreadable images
            list(infer(predictor, part, skip_unreadable=True, workers=0))
    return (time.perf_counter() - began) * len(images) / len(few) / world_size()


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
    tasks = all_tasks()
    owners = {key: task for task in tasks for key in (*task.passes, task.evaluator_task) if key}
    if name not in owners:
        raise SelfsupError(f"Unknown evaluator task '{name}'. {suggest(name, owners)}")
    return owners[name]
