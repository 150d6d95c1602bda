"""What a classifier stores besides its weights: calibration, thresholds and its usual images."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.console import logger
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import all_finite, sample_rows
from selfsup.evaluation.calibration import Calibrator, Unseen, calibrate
from selfsup.models.classifier import Classifier
from selfsup.ops import ranks
from selfsup.registry import HOOKS
from selfsup.tasks.base import task_of
from selfsup.tasks.classification import novelty
from selfsup.tasks.classification.decisions import (
    Decider,
    checked_recall,
    probabilities,
    recall_curves,
)
from selfsup.tasks.classification.scores import Accuracy
from selfsup.tasks.features.embedding import forward_all

_IMAGES = 1000  # enough for a calibration and a threshold


class Assessment(NamedTuple):
    """Labelled `images`, a model's raw logits for them, and the calibration that follows."""

    images: ImageSet
    unseen: Unseen
    calibration: Calibrator | None

    def calibrated(self) -> Unseen:
        logits = self.unseen.logits
        return self.unseen._replace(logits=self.calibration(logits) if self.calibration else logits)


def assess(model: Classifier, images: ImageSet, unseen: Unseen, shift: bool = True) -> Assessment:
    """Calibrate on `unseen`. Without `shift` there are no offsets, so no answer changes."""
    logits, labels, sizes = unseen.logits, unseen.labels, torch.tensor(model.class_sizes)
    if unseen.cross_validated and labels.ndim == 1:  # a class's only image is always missed
        logits, labels = logits[sizes[labels] > 1], labels[sizes[labels] > 1]
    if not len(labels) or not all_finite(logits):
        return Assessment(images, unseen, None)
    calibration = calibrate(logits, labels, model.balanced, sizes if shift else None)
    return Assessment(images, unseen, calibration)


def adopt(model: Classifier, assessment: Assessment) -> None:
    """Give `model` the calibration, and the scores and thresholds that go with it."""
    fitted, unseen = model.fitted, assessment.calibrated()
    fitted.recall_curves, fitted.thresholds, fitted.cross_validated = {}, {}, {}
    if assessment.calibration is None:
        model.calibrate(None)
        return
    model.calibrate(assessment.calibration.temperature, assessment.calibration.offsets.tolist())
    rows = sample_rows(len(unseen.labels), _IMAGES)
    scores = probabilities(unseen.logits[rows].numpy(), unseen.labels.ndim == 2)
    fitted.recall_curves = recall_curves(scores, unseen.labels[rows].numpy(), model.classes)
    if unseen.cross_validated:
        found = Accuracy(assessment.images, model.classes).explained(unseen.logits, widen=True)
        fitted.cross_validated = {k: v for k, v in found.items() if math.isfinite(v)}
        fitted.cross_validated["images"] = found.images
    fitted.thresholds = decider_of(model).thresholds


def decider_of(model: Classifier) -> Decider:
    return Decider(task_of(model).describe(model), model.recall)


def some_of(images: ImageSet) -> ImageSet:
    """A seeded sample that is large enough for calibration."""
    return images.subset(sample_rows(len(images), _IMAGES).numpy())


def raw_logits(model: Any, images: ImageSet, runner: Any) -> tuple[Tensor, Tensor]:
    """`forward_all` for the uncalibrated logits of a Classifier with whole weights."""
    return forward_all(
        model,
        images,
        runner.data,
        lambda pixels: model.logits(model.normalize(pixels)),
        workers=runner.train_dataloader.workers,
    )


def unseen_by(model: Any, images: ImageSet, runner: Any) -> tuple[ImageSet, Unseen]:
    """The readable ones of the labelled `images`, and their `raw_logits`."""
    logits, kept = raw_logits(model, images, runner)
    images = images.subset(kept.numpy())
    return images, Unseen(logits, torch.tensor(images.labels), images.groups)


@HOOKS.register_module()
class CalibrateHook(Hook):
    """Fills in a classifier's temperature and its `fitted`, whenever it is validated."""

    priority = "LOW"  # after an EMAHook has put its average in

    def before_run(self, runner: Any) -> None:
        self._images: ImageSet | None = None
        model = runner.module
        replaced = any(_extends(hook, self) for hook in runner.hooks)
        self._active = isinstance(model, Classifier) and not replaced
        if not self._active:
            return
        checked_recall(model.recall, model.classes)
        with ranks.together():
            self._images = self.calibration_images(runner)
        if model.recall and self._images is None:
            raise SelfsupError(
                "--recall sets thresholds on held-out images, and this run has none that it may "
                "follow. Give it a val split, or leave data.holdout and data.watch_test alone."
            )

    def calibration_images(self, runner: Any) -> ImageSet | None:
        if runner.data.source is None:
            return None
        splits = task_of(runner.module).splits(runner.data)
        queries = splits.queries
        suits = queries.labels is not None and queries.classes == tuple(runner.module.classes)
        return some_of(queries) if suits and splits.chooses and len(queries) else None

    def assessed(self, runner: Any) -> Assessment | None:
        if self._images is None:
            return None
        return assess(runner.module, *unseen_by(runner.inference_model(), self._images, runner))

    def usual_images(self, runner: Any) -> ImageSet | None:
        images = getattr(runner.dataset, "images", None)
        return images if isinstance(images, ImageSet) else None

    def before_val_epoch(self, runner: Any) -> None:
        if not self._active:
            return
        if (assessment := self.assessed(runner)) is not None:
            adopt(runner.module, assessment)
        fitted, loop = runner.module.fitted, runner.train_loop
        if (images := self.usual_images(runner)) is not None:
            model, workers = runner.inference_model(), runner.train_dataloader.workers
            fitted.novelty = novelty.survey(
                model, images, runner.data, loop.finished, workers=workers
            )
        fitted.step = max(hook.last_step or 0 for hook in runner.validators)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if not self._active:
            return
        model = runner.module
        # The features have moved since an earlier validation, so what was fitted there is void.
        is_current = model.fitted.step == checkpoint["meta"]["iter"]
        checkpoint["model"] = {
            **checkpoint["model"],
            "temperature": model.temperature if model.calibrated else None,
            "fitted": vars(model.fitted) if is_current else None,
        }

    def after_run(self, runner: Any) -> None:
        if self._active and runner.module.fitted.thresholds and not runner.train_loop.paused:
            logger.info(" ".join(decider_of(runner.module).notes))


def _extends(hook: Hook, other: CalibrateHook) -> bool:
    return isinstance(hook, type(other)) and type(hook) is not type(other)
