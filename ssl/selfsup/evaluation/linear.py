"""A linear probe on cached features."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from selfsup.console import progress
from selfsup.evaluation import arrays
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels, class_count, positive, positives, whole
from selfsup.evaluation.leave_one_out import INFLATION, pooled
from selfsup.evaluation.logistic import Linear, Samples, Solver, Standardiser
from selfsup.evaluation.outcomes import Measured, accuracy
from selfsup.registry import EVALUATORS

_ENOUGH_FOR_ACCURACY = 100


@EVALUATORS.register_module()
class LinearProbe(Evaluator):
    """Logistic regression on standardised features: `linear_top1`, `linear_top5`, `linear_cost`.

    Each cost is fitted on most of the bank and scored on the rest. The best is fitted again on
    the whole bank, and only that model sees the queries.

    Args:
        costs: Inverse regularisation strengths, scikit-learn's C.
        holdout: The share of each class in the bank that chooses among them.
        max_iter: L-BFGS steps for one fit.
        tolerance: A fit ends when no entry of the preconditioned gradient is larger.
        shrink: See `Standardiser`. In a small bank, units that rarely fire get huge without it.
    """

    def __init__(
        self,
        costs: float | Sequence[float] = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0),
        holdout: float = 0.2,
        max_iter: int = 200,
        tolerance: float = 1e-3,
        seed: int = 0,
        shrink: int = 0,
    ) -> None:
        self.costs = positives(self, "costs", costs)
        self.holdout = positive(self, "holdout", holdout, below=1)
        self.max_iter = whole(self, "max_iter", max_iter)
        self.tolerance = positive(self, "tolerance", tolerance)
        self.seed = whole(self, "seed", seed, least=0)
        self.shrink = whole(self, "shrink", shrink, least=0)

    def split(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The bank rows to fit on and to choose with. Every class keeps one to fit on."""
        held = torch.zeros(len(labels), dtype=torch.bool)
        for rows in arrays.rows_by_class(labels, np.random.default_rng(self.seed)):
            held[rows[: min(max(1, round(self.holdout * len(rows))), len(rows) - 1)]] = True
        return (~held).nonzero()[:, 0], held.nonzero()[:, 0]

    @torch.no_grad()
    def __call__(self, data: Features) -> dict[str, float]:
        labels, truth = both_labels(self, data)
        assert data.bank is not None
        if not arrays.all_finite(data.queries, data.bank):
            return arrays.nan_scores(["linear_top1", "linear_top5", "linear_cost"])
        model, standardise, cost = self._fit(data.bank, labels, class_count(data), data.device)
        ranks = _ranks(model, Samples(data.queries, truth, torch.arange(len(truth)), standardise))
        tops = {f"linear_top{k}": accuracy(ranks < k, data.query_groups) for k in (1, 5)}
        return Measured({**tops, "linear_cost": cost})

    @torch.no_grad()
    def fit(
        self, bank: Tensor, labels: Tensor, classes: int, device: str = "cpu"
    ) -> tuple[Tensor, Tensor, float]:
        """The (classes, D) weight and the bias for unstandardised features, and the chosen cost."""
        model, standardise, cost = self._fit(bank, labels, classes, device)
        weight = (model.weight * standardise.scale).cpu()
        return weight, model.bias[:, 0].cpu() - weight @ standardise.mean.cpu(), cost

    def _fit(
        self, bank: Tensor, labels: Tensor, classes: int, device: str
    ) -> tuple[Linear, Standardiser, float]:
        standardise = Standardiser(bank, device, self.shrink)
        solver = Solver(bank, classes, standardise)
        parts = [Samples(bank, labels, r, standardise) for r in self.split(labels) if len(r)]
        # A bank of one image a class has nothing to choose with, and takes the middle cost.
        cost, model = self.costs[len(self.costs) // 2], solver.zero()
        if len(self.costs) > 1 and len(parts) > 1:
            cost, model = self._sweep(solver, *parts)
        return solver.fit(parts, cost, model, self.max_iter, self.tolerance), standardise, cost

    def _sweep(self, solver: Solver, fitted: Samples, held: Samples) -> tuple[float, Linear]:
        """The best cost on `held`, and its model. Each fit starts from the one before.

        Log loss breaks ties in accuracy. On few images it decides alone, because their accuracy
        can favour a cost so low that the final model always predicts the largest class.
        """
        model, best = solver.zero(), None
        for cost in progress(self.costs, "linear probe", len(self.costs)):
            model = solver.fit([fitted], cost, model, self.max_iter, self.tolerance)
            hits = _ranks(model, held) == 0
            loss = sum(float(cross_entropy(model.logits(x).T, y, reduction="sum")) for x, y in held)
            quality = (int(hits.sum()) if len(hits) >= _ENOUGH_FOR_ACCURACY else 0, -loss)
            if best is None or quality > best[0]:
                best = (quality, cost, model)
        assert best is not None
        return best[1:]


@EVALUATORS.register_module()
class LinearCV(LinearProbe):
    """`linear_cv_top1`: `LinearProbe` cross-validated over the bank and the queries together.

    Classes are spread evenly over the folds, and a group lies in one.
    """

    def __init__(self, folds: int = 5, shrink: int = 30, **linear: Any) -> None:
        super().__init__(shrink=shrink, **linear)
        self.folds = whole(self, "folds", folds, least=2)

    @torch.no_grad()
    def __call__(self, data: Features) -> dict[str, float]:
        features, labels, groups = pooled(self, data)
        if not arrays.all_finite(features):
            return arrays.nan_scores(["linear_cv_top1"])
        folds = arrays.folds(labels.numpy(), groups, self.folds, self.seed)
        right = torch.zeros(len(labels), dtype=torch.bool)
        for held in (torch.from_numpy(folds == fold) for fold in np.unique(folds)):
            if not held.all():
                model, standardise, _ = self._fit(
                    features[~held], labels[~held], class_count(data), data.device
                )
                unseen = Samples(features, labels, held.nonzero()[:, 0], standardise)
                right[held] = _ranks(model, unseen) == 0
        found = dataclasses.replace(accuracy(right, groups), inflation=INFLATION)
        return Measured({"linear_cv_top1": found})


def _ranks(model: Linear, samples: Samples) -> Tensor:
    return torch.cat([arrays.label_ranks(model.logits(x).T, labels) for x, labels in samples]).cpu()
