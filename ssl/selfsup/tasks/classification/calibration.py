"""Temperature scaling (Guo et al., 2017): of answers that score 0.9, nine in ten are right."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from torch import Tensor
from torch.nn import functional as F

from selfsup.data.images import ImageSet
from selfsup.evaluation.arrays import all_finite, sample_rows
from selfsup.models.classifier import Classifier
from selfsup.ops import ranks
from selfsup.registry import HOOKS
from selfsup.tasks.base import task_of
from selfsup.tasks.features.embedding import forward_all

_IMAGES = 1000  # enough to fit one temperature
_BINS = 10


def log_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> float:
    """Summed over the labels: (N,) indices, or (N, C) flags of which -1 is left out."""
    if labels.ndim == 1:
        return float(F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing))
    known = labels >= 0
    wanted = labels[known] * (1 - smoothing) + smoothing / 2
    return float(F.binary_cross_entropy_with_logits(logits[known], wanted, reduction="sum"))


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """What to divide `logits` by. It stays moderate on a few images, even if all are right."""
    from scipy.optimize import minimize_scalar

    def cost(log: float) -> float:
        # Platt's smoothing of the targets, and a standard normal prior on the logarithm.
        return log_loss(logits / math.exp(log), labels, 1 / (len(labels) + 2)) + log**2 / 2

    return math.exp(minimize_scalar(cost, bounds=(-7, 7), method="bounded").x)


def calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error in points: how far scores are from their hit rates."""
    if not len(scores) or not np.isfinite(scores).all():
        return math.nan
    bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    return round(100 * float(np.abs(np.bincount(bins, scores - right)).sum()) / len(scores), 2)


def some_of(images: ImageSet) -> ImageSet:
    """A seeded sample that is large enough for calibration."""
    return images.subset(sample_rows(len(images), _IMAGES).numpy())


@HOOKS.register_module()
class CalibrateHook(Hook):
    """Fits a classifier's temperature on held-out images, whenever it is validated.

    The temperature is stored beside the weights and changes no predicted class.
    """

    priority = "LOW"  # after an EMAHook has put its average in

    def before_run(self, runner: Any) -> None:
        self._images = None
        if not isinstance(runner.module, Classifier) or runner.data.source is None:
            return
        task: Any = task_of(runner.module)
        with ranks.together():
            queries = task.splits(runner.data).queries
        if queries.labels is not None and queries.classes == tuple(runner.module.classes):
            self._images = some_of(queries)

    def before_val_epoch(self, runner: Any) -> None:
        if self._images is None:
            return
        model, labels = runner.inference_model(), torch.tensor(self._images.labels)
        logits, kept = forward_all(
            model,
            self._images,
            runner.data,
            lambda pixels: model.logits(model.normalize(pixels)),
            workers=runner.train_dataloader.workers,
        )
        temperature = fit_temperature(logits, labels[kept]) if all_finite(logits) else None
        for each in (model, runner.module):  # two models if the weights are sharded
            each.calibrate(temperature)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if self._images is not None and runner.module.calibrated:
            checkpoint["model"] = {**checkpoint["model"], "temperature": runner.module.temperature}
