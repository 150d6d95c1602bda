"""One linear SVM a class, scored by mean average precision."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from selfsup.console import progress
from selfsup.evaluation import arrays
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels, class_count, positives, whole
from selfsup.evaluation.outcomes import Measured, accuracy
from selfsup.registry import EVALUATORS


@EVALUATORS.register_module()
class LinearSVM(Evaluator):
    """The VOC07 protocol (Goyal et al., 2019): `svm_mAP`, and `svm_top1` on single-label sets.

    Features are L2-normalised and positives weigh double. Each class chooses its own cost by
    cross-validation on the bank. Labels of -1 (difficult) count in neither fitting nor scoring.
    Margins compare only at one cost, so `svm_top1` takes the one with the best accuracy there.

    Args:
        eleven_points: VOC07's interpolated AP. False gives the area under the curve.
        max_bank: A larger bank is sampled down to this, since liblinear copies it in float64.
    """

    def __init__(
        self,
        costs: float | Sequence[float] = (0.01, 0.1, 1.0, 10.0),
        folds: int = 3,
        eleven_points: bool = True,
        max_bank: int = 20_000,
        seed: int = 0,
    ) -> None:
        self.costs = positives(self, "costs", costs)
        self.folds = whole(self, "folds", folds, least=2)
        self.eleven_points = eleven_points
        self.max_bank = whole(self, "max_bank", max_bank)
        self.seed = whole(self, "seed", seed, least=0)

    def __call__(self, data: Features) -> dict[str, float]:
        labels, truth = both_labels(self, data, multi_label=True)
        assert data.bank is not None
        single = labels.ndim == 1
        if not arrays.all_finite(data.queries, data.bank):
            return arrays.nan_scores(["svm_mAP", "svm_top1"] if single else ["svm_mAP"])
        rows = arrays.sample_rows(len(labels), self.max_bank, self.seed)
        bank, queries = arrays.unit_rows(data.bank[rows]), arrays.unit_rows(data.queries)
        present, wanted = labels[rows], truth
        if single:
            classes = torch.arange(class_count(data))
            present, wanted = ((t[:, None] == classes).to(torch.int8) for t in (present, wanted))
        columns, chosen = [], []
        # For each cost and bank image: the margin of its own class, and the best of the others.
        own, rival = torch.full((2, len(self.costs), len(bank)), -torch.inf)
        for column in progress(present.T, "linear SVM", present.shape[1]):
            x, y = bank[column >= 0], column[column >= 0].long()
            cost, unseen = self._cross_validate(x, y)
            chosen.append(cost)
            columns.append(self._margins(x, y, cost, queries))
            if single and unseen is not None:
                own, rival = own.where(y == 0, unseen), rival.where(y == 1, rival.maximum(unseen))
        margins = torch.stack(columns, 1)
        groups = data.query_groups
        scores = {
            "svm_mAP": arrays.mean_average_precision(margins, wanted, self.eleven_points, groups)
        }
        if single:
            shared = max(zip((own > rival).sum(1).tolist(), self.costs))[1]
            for place, cost in enumerate(chosen):
                if cost != shared:
                    y = present[:, place].long()
                    margins[:, place] = self._margins(bank, y, shared, queries)
            scores["svm_top1"] = accuracy(arrays.label_ranks(margins, truth) == 0, groups)
        return Measured(scores)

    def _cross_validate(self, x: Tensor, y: Tensor) -> tuple[float, Tensor | None]:
        """The best cost and, for each cost, every image's margin when it was held out."""
        groups = arrays.rows_by_class(y, np.random.default_rng(self.seed))
        folds = min([self.folds, *map(len, groups)])
        if len(self.costs) == 1 or len(groups) < 2 or folds < 2:
            return self.costs[len(self.costs) // 2], None
        fold = torch.empty_like(y)
        for rows in groups:
            fold[rows] = torch.arange(len(rows)) % folds
        unseen, quality = torch.empty(len(self.costs), len(y)), dict.fromkeys(self.costs, 0.0)
        for cost, margins in zip(self.costs, unseen):
            for held in (fold == number for number in range(folds)):
                margins[held] = self._margins(x[~held], y[~held], cost, x[held])
                quality[cost] += arrays.average_precision(
                    margins[held], y[held], eleven_points=False
                )
        return max(self.costs, key=quality.__getitem__), unseen

    def _margins(self, x: Tensor, y: Tensor, cost: float, queries: Tensor) -> Tensor:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        if not y.any() or y.all():
            return torch.full((len(queries),), 1.0 if y.any() else -torch.inf)
        svm = LinearSVC(
            C=cost, class_weight={0: 1, 1: 2}, dual="auto", max_iter=2000, random_state=self.seed
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            svm.fit(x.numpy(), y.numpy())
        return queries @ torch.from_numpy(svm.coef_[0]).float() + float(svm.intercept_[0])
