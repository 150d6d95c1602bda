"""Making a classifier's scores fair and honest, from images that it did not learn.

A temperature (Guo et al., 2017) makes nine in ten answers right that score 0.9. Offsets undo the
lean towards common classes, which a head keeps even when they were weighed equally: it fits the
few images of a rare class too closely, and so scores new ones lower.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.evaluation.arrays import sample_rows

_BINS = 10
_ENOUGH = 10_000  # images, to fit two numbers


class Calibrator(NamedTuple):
    temperature: float
    offsets: Tensor  # (classes,)

    def __call__(self, logits: Tensor) -> Tensor:
        return logits / self.temperature + self.offsets.to(logits)


class Unseen(NamedTuple):
    """A model's logits for labelled images that it did not learn from.

    Attributes:
        cross_validated: The model did learn them, and the logits are from copies that did not.
    """

    logits: Tensor
    labels: Tensor
    groups: np.ndarray | None = None
    cross_validated: bool = False


def equal_weights(labels: Tensor) -> Tensor:
    """A weight for each label, such that every class counts the same. Their mean is 1."""
    _, numbers, sizes = labels.unique(return_inverse=True, return_counts=True)
    return len(labels) / len(sizes) / sizes[numbers]


def log_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """One value for each label: of (N,) indices, or of (N, C) flags without those that are -1."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    known = labels >= 0
    wanted = (labels[known] * (1 - smoothing) + smoothing / 2).to(logits)
    return F.binary_cross_entropy_with_logits(logits[known], wanted, reduction="none")


def calibrate(
    logits: Tensor, labels: Tensor, balanced: bool = False, sizes: Tensor | None = None
) -> Calibrator:
    """Both stay moderate on a few images, even if all are right.

    Args:
        balanced: Fit for classes that are equally likely, whatever their sizes in `labels`.
        sizes: How many images of each class were learned. The offsets are a multiple of their
            logarithms, so equal classes get none. None fits only the temperature.
    """
    from scipy.optimize import minimize

    rows = sample_rows(len(labels), _ENOUGH)
    logits, labels = logits[rows].double(), labels[rows]
    weights, rarity = torch.ones(1), torch.zeros(logits.shape[1])
    if balanced and labels.ndim == 1:
        weights = equal_weights(labels)
        weights /= weights.square().mean()  # uneven weights make the images count as fewer
        if sizes is not None:
            rarity = (sizes.max() / sizes).log().where(sizes > 0, 0).float()

    def candidate(values: np.ndarray) -> Calibrator:
        return Calibrator(math.exp(values[0]), values[1] * rarity.double())

    def cost(values: np.ndarray) -> float:
        # Platt's smoothing of the targets, and a standard normal prior on both numbers.
        losses = log_loss(candidate(values)(logits), labels, 1 / (len(labels) + 2))
        return float((losses * weights).sum()) + float(values @ values) / 2

    temperature, offsets = candidate(minimize(cost, np.zeros(2), bounds=[(-7, 7)] * 2).x)
    return Calibrator(temperature, offsets.float())


def calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error in points: how far scores are from their hit rates."""
    if not len(scores) or not np.isfinite(scores).all():
        return math.nan
    bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    return round(100 * float(np.abs(np.bincount(bins, scores - right)).sum()) / len(scores), 2)
