"""Scores for classes of unequal size, where plain accuracy hides the rare ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from selfsup.evaluation.arrays import class_outcomes, label_ranks
from selfsup.evaluation.outcomes import (
    Measured,
    Outcomes,
    balanced_accuracy,
    balanced_step,
    is_unequal,
)

_LISTED = 20  # the rarest classes, whose recalls get keys


def auroc(scores: ArrayLike, present: ArrayLike, groups: np.ndarray | None = None) -> Outcomes:
    """How often an image of a class outscores one of the other, in percent. Ties count half."""
    scores, present = np.asarray(scores, np.float64), np.asarray(present, bool)
    if present.all() or not present.any() or np.isnan(scores).any():
        return Outcomes(math.nan, np.zeros(len(scores)))
    wins = np.zeros(len(scores))
    for own, sign in ((present, 1), (~present, -1)):
        others = np.sort(sign * scores[~own])
        beaten = sum(others.searchsorted(sign * scores[own], side) for side in ("left", "right"))
        wins[own] = 50 * beaten / len(others)
    score, sizes = float(wins[present].mean()), np.bincount(present)
    effects = (wins - score) / np.maximum(sizes - 1, 1)[present.astype(int)]
    return Outcomes(score, effects, groups, step=balanced_step(sizes))


def majority(labels: ArrayLike) -> float:
    """The accuracy of always giving the commonest answer."""
    counts = np.bincount(np.asarray(labels))
    return 100 * float(counts.max() / counts.sum())


def balanced_scores(
    prefix: str,
    logits: Tensor,
    labels: Tensor,
    groups: np.ndarray | None = None,
    classes: Sequence[str] = (),
) -> Measured:
    """`PREFIX_balanced`, `_auroc` for two classes, `_majority` and `_recall_NAME`.

    There are none if the classes are about equal, or if an image has several labels.
    """
    if labels.ndim > 1 or not is_unequal(labels):
        return Measured()
    labels = labels.long()
    known = (labels < logits.shape[1]) & ~logits.isnan().any(1)
    right = known & (label_ranks(logits, labels * known) == 0)
    scores = Measured({f"{prefix}_balanced": balanced_accuracy(right, labels, groups)})
    if logits.shape[1] == 2 and known.all():
        scores |= {f"{prefix}_auroc": auroc(logits[:, 1] - logits[:, 0], labels == 1, groups)}
    scores[f"{prefix}_majority"] = majority(labels)
    present, sizes = labels.unique(return_counts=True)
    for label in present[sizes.argsort(stable=True)][:_LISTED].tolist():
        name = classes[label] if label < len(classes) else label
        scores[f"{prefix}_recall_{name}"] = 100 * float(right[labels == label].double().mean())
    return scores


def head_scores(
    prefix: str,
    logits: Tensor,
    labels: Tensor,
    groups: np.ndarray | None = None,
    classes: Sequence[str] = (),
    topk: Sequence[int] = (1, 5),
) -> Measured:
    """`balanced_scores`, and then `class_outcomes` under the same prefix."""
    scores = balanced_scores(prefix, logits, labels, groups, classes)
    plain = class_outcomes(logits, labels, groups, topk)
    scores |= {f"{prefix}_{key}": outcomes for key, outcomes in plain.items()}
    return scores
