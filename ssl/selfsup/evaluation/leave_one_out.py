"""kNN accuracy that spends no label on a hold-out."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch

from selfsup.evaluation import arrays
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels, class_count, whole
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.neighbours import Neighbours
from selfsup.evaluation.outcomes import Measured, accuracy
from selfsup.registry import EVALUATORS

# Neighbours are right and wrong together, so this score varies more than one from independent
# images does. benchmarks/intervals.py shows that this factor restores the intervals' coverage.
INFLATION = 1.5
_COSINES = 2**24  # held at once


@EVALUATORS.register_module()
class LeaveOneOut(Evaluator):
    """`knn_loo_top1`, or `knn_loo_mAP`: each labelled image is judged by all the others.

    The bank and the queries are pooled, in that order. An image's own group never votes on it.
    """

    def __init__(self, k: int = 20, temperature: float = 0.07) -> None:
        self.k = whole(self, "k", k)
        self.knn = KNN(k, temperature)

    def __call__(self, data: Features) -> dict[str, float]:
        labels = torch.cat(both_labels(self, data, multi_label=True))
        key = "knn_loo_top1" if labels.ndim == 1 else "knn_loo_mAP"
        assert data.bank is not None
        if not arrays.all_finite(data.bank, data.queries):
            return arrays.nan_scores([key])
        groups = pooled_groups(data)
        points = torch.cat([arrays.unit_rows(data.bank), arrays.unit_rows(data.queries)])
        found = _nearest_others(points.to(data.device), groups, self.k)
        votes = torch.cat(list(self.knn.votes(found, labels, self.k, class_count(data))))
        if labels.ndim == 1:
            outcomes = accuracy(arrays.label_ranks(votes, labels) == 0, groups)
        else:
            outcomes = arrays.mean_average_precision(votes, labels, groups=groups)
        return Measured({key: dataclasses.replace(outcomes, inflation=INFLATION)})


def pooled_groups(data: Features) -> np.ndarray | None:
    if data.bank_groups is None or data.query_groups is None:
        return None
    return np.concatenate([data.bank_groups, data.query_groups])


def _nearest_others(points: torch.Tensor, groups: np.ndarray | None, k: int) -> Neighbours:
    numbers = (
        np.arange(len(points)) if groups is None else np.unique(groups, return_inverse=True)[1]
    )
    owners, step = torch.from_numpy(numbers).to(points.device), max(1, _COSINES // len(points))
    parts = [
        arrays.dot_products(block, points)
        .masked_fill_(own[:, None] == owners, -math.inf)
        .topk(min(k, len(points)))
        for block, own in zip(points.split(step), owners.split(step))
    ]
    return Neighbours(*(torch.cat(column).cpu() for column in zip(*parts)))
