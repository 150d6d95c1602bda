"""IoU and Dice of predicted masks, from pixels counted over a whole set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import Measured, mean_ratio
from selfsup.registry import EVALUATORS

_CHUNK = 2**20  # pixels counted at once


def count_pixels(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes): the pixels that are rightly predicted, that are predicted, and that are true.

    Those whose `truth` is negative are left out.
    """
    counts = np.zeros((3, classes), np.int64)
    step = max(1, _CHUNK // truth.shape[1])
    for top in range(0, len(truth), step):
        counted = truth[top : top + step] >= 0
        true, found = (mask[top : top + step][counted] for mask in (truth, predicted))
        counts += [np.bincount(v, minlength=classes) for v in (true[true == found], found, true)]
    return counts


@dataclass(frozen=True)
class Overlaps:
    """What mask metrics are given: `counts` is (images, 3, classes), from `count_pixels`."""

    counts: np.ndarray
    classes: Sequence[str]

    def per_class(self) -> dict[str, dict[str, float]]:
        """`IoU` and `Dice` in percent, and true `pixels`, of each class in truth or prediction."""
        return {
            name: {
                "IoU": 100 * right / (found + true - right),
                "Dice": 200 * right / (found + true),
                "pixels": true,
            }
            for name, (right, found, true) in zip(self.classes, self.counts.sum(0).T.tolist())
            if found + true
        }


@EVALUATORS.register_module()
class MeanIoU(Evaluator):
    """`mIoU`, `mDice`, `pixel_accuracy`, and `class_IoU_NAME` and `class_Dice_NAME`."""

    task = "masks"
    needs = frozenset({"labels"})

    def __call__(self, data: Overlaps) -> Measured:
        right, found, true = data.counts.transpose(1, 0, 2)
        scores = Measured(
            {
                "mIoU": mean_ratio(right, found + true - right),
                "mDice": mean_ratio(2 * right, found + true),
                "pixel_accuracy": mean_ratio(right.sum(1)[:, None], true.sum(1)[:, None]),
            }
        )
        for key in ("IoU", "Dice"):
            scores |= {f"class_{key}_{name}": own[key] for name, own in data.per_class().items()}
        return scores
