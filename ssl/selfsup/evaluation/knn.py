"""Scores from nearest neighbours: weighted kNN, its per-class view, and retrieval."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import warn_once
from selfsup.errors import SelfsupError
from selfsup.evaluation import arrays
from selfsup.evaluation.approximate import ApproximateIndex, recall
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels, class_count, positive, whole, wholes
from selfsup.evaluation.neighbours import Neighbours, join, nearest
from selfsup.evaluation.outcomes import Measured, Outcomes, accuracy, balanced_accuracy, is_unequal
from selfsup.registry import EVALUATORS, check_arguments

_BLOCK = 1024  # queries whose votes are in memory at once


class NeighbourEvaluator(Evaluator):
    """Finds neighbours once, for the largest k. Subclasses turn them into scores.

    With several processes, each calls `search` on its part of the bank, and one calls `merge`.

    Args:
        k: Neighbours, or a list of such numbers.
        shots: Keep only this many bank images of each class, drawn with `seed`.
        approximate: True, or the options of `ApproximateIndex`, to search with faiss.
    """

    recall_key = "knn_index_recall"
    multi_label = False

    def __init__(
        self,
        k: int | Sequence[int] = 20,
        shots: int | None = None,
        seed: int = 0,
        approximate: bool | Mapping[str, Any] = False,
    ) -> None:
        self.ks = wholes(self, "k", k)
        self.shots = None if shots is None else whole(self, "shots", shots)
        self.seed = whole(self, "seed", seed, least=0)
        self.index = None
        if approximate not in (False, None):
            if shots is not None:
                raise SelfsupError("'shots' leaves a small bank: remove 'approximate'.")
            options = approximate if isinstance(approximate, Mapping) else {}
            check_arguments(ApproximateIndex, options, "approximate")
            self.index = ApproximateIndex(**options)

    def score(self, found: Neighbours, bank_labels: Tensor, data: Features) -> dict[str, float]:
        raise NotImplementedError

    def __call__(self, data: Features) -> dict[str, float]:
        assert data.bank is not None
        return self.merge([self.search(data.queries, data.bank, 0, data.device)], data)

    def search(self, queries: Tensor, bank: Tensor, offset: int, device: str) -> list[Tensor]:
        """Search the bank's rows from `offset` on. `bank` may be empty."""
        k = max(self.ks)
        if self.shots is not None:
            return [bank]  # which rows count depends on the labels, which only `merge` has
        if self.index is None:
            return list(nearest(queries, bank, k, offset, device))
        checked = queries[arrays.sample_rows(len(queries), self.index.recall_queries)]
        exact = nearest(checked, bank, k, offset, device)
        return [*self.index.nearest(queries, bank, k, offset, device), *exact]

    def merge(self, parts: Sequence[list[Tensor]], data: Features) -> dict[str, float]:
        """Scores from the results of `search`, in bank order. `data.bank` may be None."""
        bank_labels, _ = both_labels(self, data, self.multi_label and self.shots is None)
        k = max(self.ks)
        if self.shots is None:
            found = join([Neighbours(*part[:2]) for part in parts], k)
        else:
            groups = arrays.rows_by_class(bank_labels, np.random.default_rng(self.seed))
            kept = torch.zeros(len(bank_labels), dtype=torch.bool)
            kept[torch.cat([rows[: self.shots] for rows in groups])] = True
            shards = [part[0] for part in parts]
            masks = kept.split([len(shard) for shard in shards])
            bank = torch.cat([shard[mask] for shard, mask in zip(shards, masks) if len(shard)])
            bank_labels = bank_labels[kept]
            found = nearest(data.queries, bank, k, device=data.device)
        if k > len(bank_labels):
            size = len(bank_labels)
            warn_once(f"k = {k} is more than the {size} images in the bank, so k is {size}.")
        scores = self.score(found, bank_labels, data)
        if self.index is not None:
            exact = join([Neighbours(*part[2:]) for part in parts], k)
            checked = arrays.sample_rows(len(found.rows), self.index.recall_queries)
            scores[self.recall_key] = recall(found.rows[checked], exact.rows)
        return arrays.nan_scores(scores) if found.failed else scores


@EVALUATORS.register_module()
class KNN(NeighbourEvaluator):
    """Weighted kNN accuracy (Wu et al., 2018): each neighbour votes exp(cosine / temperature).

    The first k gives `knn_top1` and `knn_top5`, and others add a suffix: `knn_top1_k200`.
    Multi-label sets give `knn_mAP`, and unequal classes add `knn_balanced`.
    """

    multi_label = True

    def __init__(
        self, k: int | Sequence[int] = 20, temperature: float = 0.07, **search: Any
    ) -> None:
        super().__init__(k, **search)
        self.temperature = positive(self, "temperature", temperature)

    def votes(self, found: Neighbours, labels: Tensor, k: int, classes: int) -> Iterator[Tensor]:
        """Each class's share of the vote, for one block of queries after another."""
        for cosines, rows in zip(found.cosines.split(_BLOCK), found.rows.split(_BLOCK)):
            weights = (cosines[:, :k].double() / self.temperature).softmax(1)
            votes = weights.new_zeros(len(rows), classes)
            if labels.ndim == 1:
                yield votes.scatter_add_(1, labels[rows[:, :k]], weights)
            else:
                for weight, row in zip(weights.T, rows.T):
                    votes += weight[:, None] * (labels[row] > 0)
                yield votes

    def ranks(self, found: Neighbours, bank_labels: Tensor, data: Features, k: int) -> Tensor:
        truth = both_labels(self, data)[1].split(_BLOCK)
        votes = self.votes(found, bank_labels, k, class_count(data))
        return torch.cat([arrays.label_ranks(*block) for block in zip(votes, truth)])

    def balanced(
        self, found: Neighbours, labels: Tensor, truth: Tensor, classes: int, groups: Any
    ) -> Outcomes:
        """The mean recall, with each class's votes divided by its size in the bank."""
        sizes = labels.bincount(minlength=classes).clamp_min(1)
        blocks = zip(self.votes(found, labels, self.ks[0], classes), truth.split(_BLOCK))
        ranks = torch.cat([arrays.label_ranks(votes / sizes, own) for votes, own in blocks])
        return balanced_accuracy(ranks == 0, truth, groups)

    def score(self, found: Neighbours, bank_labels: Tensor, data: Features) -> dict[str, float]:
        scores, classes, groups = {}, class_count(data), data.query_groups
        truth = both_labels(self, data, multi_label=True)[1]
        if truth.ndim == 1 and is_unequal(torch.cat([bank_labels, truth])):
            scores["knn_balanced"] = self.balanced(found, bank_labels, truth, classes, groups)
        for k in self.ks:
            suffix = "" if k == self.ks[0] else f"_k{k}"
            if bank_labels.ndim == 1:
                ranks = self.ranks(found, bank_labels, data, k)
                scores[f"knn_top1{suffix}"] = accuracy(ranks < 1, groups)
                scores[f"knn_top5{suffix}"] = accuracy(ranks < 5, groups)
            else:
                votes = torch.cat(list(self.votes(found, bank_labels, k, classes)))
                scores[f"knn_mAP{suffix}"] = arrays.mean_average_precision(
                    votes, truth, True, groups
                )
        return Measured(scores)


@EVALUATORS.register_module()
class PerClass(KNN):
    """kNN accuracy of each class (`class_top1_NAME`), and their mean, `balanced_accuracy`.

    Classes with no held-out image are left out. `each_class=False` gives only the mean.
    """

    recall_key = "per_class_index_recall"
    multi_label = False

    def __init__(self, k: int = 20, each_class: bool = True, **knn: Any) -> None:
        super().__init__(whole(self, "k", k), **knn)
        self.each_class = each_class

    def score(self, found: Neighbours, bank_labels: Tensor, data: Features) -> dict[str, float]:
        truth = both_labels(self, data)[1]
        right = self.ranks(found, bank_labels, data, self.ks[0]) == 0
        scores = Measured({"balanced_accuracy": balanced_accuracy(right, truth, data.query_groups)})
        for label in truth.unique().tolist() if self.each_class else ():
            name = data.classes[label] if label < len(data.classes) else label
            scores[f"class_top1_{name}"] = accuracy(right[truth == label]).score
        return scores


@EVALUATORS.register_module()
class Retrieval(NeighbourEvaluator):
    """Recall@k (`recall_at_K`): the queries whose class is among their k nearest in the bank."""

    recall_key = "retrieval_index_recall"

    def __init__(self, k: int | Sequence[int] = (1, 5, 10), **search: Any) -> None:
        super().__init__(k, **search)

    def score(self, found: Neighbours, bank_labels: Tensor, data: Features) -> dict[str, float]:
        same = bank_labels[found.rows] == both_labels(self, data)[1][:, None]
        groups = data.query_groups
        return Measured({f"recall_at_{k}": accuracy(same[:, :k].any(1), groups) for k in self.ks})
