"""Pictures for the log back ends."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook

from selfsup.console import warn_once
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.opening import open_splits
from selfsup.data.views.dataset import ViewDataset
from selfsup.data.views.preview import render_views
from selfsup.engine.randomness import private_randomness
from selfsup.engine.runner import Runner
from selfsup.errors import SelfsupError
from selfsup.evaluation.neighbours import nearest
from selfsup.models.fuse import for_inference
from selfsup.ops import ranks
from selfsup.registry import HOOKS
from selfsup.tasks.base import task_of
from selfsup.tasks.sheets import contact_sheet

_SIDE = 6  # rows and columns of the neighbours' picture


@HOOKS.register_module()
class PicturesHook(Hook):
    """Logs `views` at the start, and `neighbours` or its task's pictures after each validation.

    Args:
        images: Held-out images among which neighbours are found. 0 logs only the views.
    """

    priority = 81

    def __init__(self, images: int = 128) -> None:
        self.images = images
        self._due = False
        self._sample: torch.Tensor | None = None

    def before_train(self, runner: Runner) -> None:
        dataset = runner.dataset
        if runner.iter == 0 and isinstance(dataset, ViewDataset):
            self._log(runner, lambda: {"views": render_views(dataset)})

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self._due = self.images > 0

    def between_steps(self, runner: Runner) -> None:
        """Log here, where `runner.iter` is the step at which the scores are logged."""
        if self._due and (runner.data.source or runner.data.val_source):
            model = runner.inference_model()
            self._log(runner, lambda: self._pictures(runner, model))
        self._due = False

    after_train = between_steps

    def _log(self, runner: Runner, make: Callable[[], dict[str, np.ndarray]]) -> None:
        with ranks.together(), private_randomness(runner.device), torch.no_grad():
            try:
                pictures = make() if runner.rank == 0 else {}
            except SelfsupError as error:
                warn_once(f"A picture is not logged: {error}")
                return
            for name, picture in pictures.items():
                runner.visualizer.add_image(name, picture, step=runner.iter)

    def _pictures(self, runner: Runner, model: Any) -> dict[str, np.ndarray]:
        task = task_of(model)
        if task.has_head and (
            own := task.log_pictures(for_inference(model), runner.data, self.images)
        ):
            return own
        sheet = self._neighbours(runner, model)
        return {} if sheet is None else {"neighbours": sheet}

    def _neighbours(self, runner: Runner, model: Any) -> np.ndarray | None:
        """A row for each of a few images: itself, and then the nearest to it."""
        if self._sample is None:
            data = dataclasses.replace(runner.data, cache_mb=0, skip_unreadable_val=True)
            queries = open_splits(data).queries
            chosen = np.random.default_rng(0).permutation(len(queries))[: self.images].tolist()
            self._sample = EvaluationSet(queries, model.preprocessing, data).batch(chosen)["inputs"]
        if not len(self._sample):
            return None
        backbone = for_inference(model.result)
        batches = (model.normalize(part.to(runner.device)) for part in self._sample.split(32))
        features = torch.cat([backbone(batch).cpu() for batch in batches])
        found = nearest(features[:_SIDE], features, _SIDE)
        if found.failed:
            return None
        shown = model.preprocessing.pixels.picture(self._sample.permute(0, 2, 3, 1).numpy())
        lines = [
            [n, *(row for row in rows if row != n)] for n, rows in enumerate(found.rows.tolist())
        ]
        return contact_sheet([[shown[row] for row in line[:_SIDE]] for line in lines], 96)
