"""Scores for few labels: each labelled image is judged by all the others, with none held out."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from torch import Tensor

from selfsup.evaluation import arrays
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels, class_count, whole
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.neighbours import Neighbours
from selfsup.evaluation.outcomes import Measured, Outcomes, accuracy, is_unequal
from selfsup.registry import EVALUATORS

# Neighbours are right and wrong together, so this score varies more than one from independent
# images does. benchmarks/intervals.py shows that this factor restores the intervals' coverage.
INFLATION = 1.5
# In a mean over pairs each image is both a query and an answer, which can quadruple the variance.
_RANKING_INFLATION = 4.0
_RANKED_IMAGES = 2000  # at most, since all their pairs are in memory at once
_COSINES = 2**24  # in memory at once


def pooled(
    owner: Evaluator, data: Features, multi_label: bool = False
) -> tuple[Tensor, Tensor, np.ndarray | None]:
    """The features, labels and group numbers of the bank's unlearned rows, then the queries."""
    labels, groups = torch.cat(both_labels(owner, data, multi_label)), None
    assert data.bank is not None
    if data.bank_groups is not None and data.query_groups is not None:
        groups = np.concatenate([data.bank_groups, data.query_groups])
        groups = np.unique(groups, return_inverse=True)[1]
    features = torch.cat([data.bank.float(), data.queries])
    if data.bank_learned is None:
        return features, labels, groups
    new = np.r_[~data.bank_learned, np.ones(len(data.queries), bool)]
    return features[new], labels[new], None if groups is None else groups[new]


@EVALUATORS.register_module()
class LeaveOneOut(Evaluator):
    """`knn_loo_top1`, or `knn_loo_mAP`: kNN in which an image's own group never votes on it."""

    def __init__(self, k: int = 20, temperature: float = 0.07) -> None:
        self.knn = KNN(whole(self, "k", k), temperature)

    def __call__(self, data: Features) -> dict[str, float]:
        features, labels, groups = pooled(self, data, multi_label=True)
        key, k = "knn_loo_top1" if labels.ndim == 1 else "knn_loo_mAP", self.knn.ks[0]
        unequal = labels.ndim == 1 and is_unequal(labels)
        if not arrays.all_finite(features):
            return arrays.nan_scores(["knn_loo_balanced", key] if unequal else [key])
        found = _nearest_others(arrays.unit_rows(features).to(data.device), groups, k)
        votes = torch.cat(list(self.knn.votes(found, labels, k, class_count(data))))
        if labels.ndim == 1:
            outcomes = accuracy(arrays.label_ranks(votes, labels) == 0, groups)
        else:
            outcomes = arrays.mean_average_precision(votes, labels, groups=groups)
        scores = Measured()
        if unequal:
            fair = self.knn.balanced(found, labels, labels, class_count(data), groups)
            scores |= {"knn_loo_balanced": fair}
        scores |= {key: outcomes}
        return widened(scores)


def widened(scores: Measured) -> Measured:
    """`scores`, with the wider intervals of images that were judged by one another."""
    scores |= {k: dataclasses.replace(v, inflation=INFLATION) for k, v in scores.outcomes.items()}
    return scores


def _nearest_others(points: Tensor, groups: np.ndarray | None, k: int) -> Neighbours:
    owners = torch.tensor(np.arange(len(points)) if groups is None else groups).to(points.device)
    step = max(1, _COSINES // len(points))
    parts = [
        arrays.dot_products(block, points)
        .masked_fill_(own[:, None] == owners, -torch.inf)
        .topk(min(k, len(points)))
        for block, own in zip(points.split(step), owners.split(step))
    ]
    return Neighbours(*(torch.cat(column).cpu() for column in zip(*parts)))


class ClassRanking(Evaluator):
    """`ranking_mAP`: how early each image finds the others of its class, outside its own group.

    Every rank counts, where kNN counts one vote, so it tells close models apart with less noise.
    """

    def __call__(self, data: Features) -> dict[str, float]:
        features, labels, groups = pooled(self, data, multi_label=True)
        if not arrays.all_finite(features):
            return arrays.nan_scores(["ranking_mAP"])
        chosen = np.sort(np.random.default_rng(0).permutation(len(labels))[:_RANKED_IMAGES])
        owners = torch.from_numpy(chosen if groups is None else groups[chosen])
        points, labels = arrays.unit_rows(features[chosen]), labels[chosen]
        others, present = owners[:, None] != owners, (labels == 1).float()
        alike = labels[:, None] == labels if labels.ndim == 1 else present @ present.T > 0
        # Shuffled, or equal features would be ranked in the order of their classes.
        shuffled = torch.from_numpy(np.random.default_rng(1).permutation(len(points)))
        cosines = (points @ points[shuffled].T).masked_fill(~others[:, shuffled], -torch.inf)
        order = cosines.argsort(dim=1, descending=True, stable=True)
        hits = (alike & others)[:, shuffled].gather(1, order).double()
        precision = hits.cumsum(1) / torch.arange(1, len(hits) + 1)
        has_match = hits.any(1).numpy()
        if not has_match.any():
            return arrays.nan_scores(["ranking_mAP"])
        each = (100 * (precision * hits).sum(1) / hits.sum(1)).numpy()[has_match]
        effects = (each - each.mean()) / max(1, len(each) - 1)
        groups = None if groups is None else groups[chosen][has_match]
        outcomes = Outcomes(float(each.mean()), effects, groups, inflation=_RANKING_INFLATION)
        return Measured({"ranking_mAP": outcomes})
