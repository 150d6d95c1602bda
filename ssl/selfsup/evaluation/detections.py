"""The input of detection metrics, and the evaluators SavePredictions and BoxKNN."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections, records, write_results
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import whole
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.neighbours import Neighbours
from selfsup.evaluation.outcomes import Measured, Outcomes, balanced_accuracy
from selfsup.registry import EVALUATORS


@dataclass(frozen=True)
class ClassScores:
    """One class's `scores` under one metric, and its precision-recall curve at IoU 0.5."""

    scores: dict[str, float]
    recall: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True)
class DetectionResults:
    """Ground truth, and one `Detections` for each of its images whose labels index its classes.

    Metrics leave their results by class name in `per_class[metric]`, for tables and plots.
    """

    truth: Boxes
    detections: Sequence[Detections]
    per_class: dict[str, dict[str, ClassScores]] = field(default_factory=dict)

    def outcomes(self, score: float, effects: list[np.ndarray] | np.ndarray) -> float | Outcomes:
        """A mean of APs, from each one's `precision_effects`. Without any, the bare score."""
        return Outcomes(score, np.mean(effects, 0), full=1.0) if len(effects) else score

    def save(self, path: str | Path) -> None:
        """Write the detections as COCO results, with the ground truth's ids."""
        truth = self.truth
        root = os.path.commonpath([os.path.dirname(p) for p in truth.paths] or ["."])
        rows = (
            row
            for image, found in zip(truth.images, self.detections)
            for row in records(
                found,
                image.image_id,
                os.path.relpath(image.path, root),
                truth.classes,
                truth.category_ids,
            )
        )
        write_results(path, rows)


class DetectionEvaluator(Evaluator):
    """The base of metrics that are called with `DetectionResults`."""

    task = "detections"
    needs = frozenset({"labels"})


@EVALUATORS.register_module()
class SavePredictions(DetectionEvaluator):
    """Writes the predictions to `path` as COCO results and scores nothing."""

    needs = frozenset()

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, data: DetectionResults) -> dict[str, float]:
        data.save(self.path)
        return {}


@EVALUATORS.register_module()
class BoxKNN(KNN):
    """kNN accuracy of backbone features pooled inside labelled boxes: no detector is trained.

    Gives `box_knn_top1`, `box_knn_top5` and `box_knn_balanced`, the mean over classes, which one
    large class cannot dominate.

    Args:
        image_size: Longer side at which whole images pass through the backbone.
        level: Which of the backbone's feature maps to pool; -1 is the last.
        max_images: A seeded sample of this many images of each split is used.
    """

    task = "boxes"

    def __init__(
        self, image_size: int = 320, level: int = -1, max_images: int = 5000, **knn: Any
    ) -> None:
        super().__init__(**knn)
        self.image_size = whole(self, "image_size", image_size)
        self.level = whole(self, "level", level, least=-100)
        self.max_images = whole(self, "max_images", max_images)

    def score(self, found: Neighbours, bank_labels: Any, data: Features) -> dict[str, float]:
        found_scores = Measured(super().score(found, bank_labels, data))
        scores = {f"box_{key}": own for key, own in found_scores.outcomes.items()}
        right, truth = self.ranks(found, bank_labels, data, self.ks[0]) == 0, data.query_labels
        scores["box_knn_balanced"] = balanced_accuracy(right, np.asarray(truth), data.query_groups)
        return Measured(scores)
