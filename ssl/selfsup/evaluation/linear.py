"""The linear probe: behind `linear_top1`, `probe --save` and the start of `selftrain`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.console import progress
from selfsup.evaluation import arrays
from selfsup.evaluation.balance import head_scores
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.calibration import Unseen, calibrate, equal_weights, log_loss
from selfsup.evaluation.checks import both_labels, class_count, positive, positives, whole
from selfsup.evaluation.leave_one_out import pooled, widened
from selfsup.evaluation.logistic import Linear, Samples, Solver, Standardiser
from selfsup.evaluation.outcomes import Measured
from selfsup.registry import EVALUATORS

_FEW = 1000  # up to this many labels, every fold takes its turn
_MOST_LOGITS = 2**26  # of the held rows, for each cost


class Head(NamedTuple):
    """A calibrated head for unstandardised features.

    Attributes:
        cost: Its inverse regularisation strength.
        folds: (N,) the fold in which each row of the bank was held out, or -1.
        unseen: The logits that those rows then got, in the bank's order.
    """

    weight: Tensor
    bias: Tensor
    cost: float
    folds: np.ndarray
    unseen: Unseen

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weight, self.bias)


@EVALUATORS.register_module()
class LinearProbe(Evaluator):
    """Logistic regression on standardised features: `linear_top1`, `linear_top5`, `linear_cost`.

    Held-out parts of the bank choose the cost and calibrate the head, which is then fitted on the
    whole bank. Only that model sees the queries. Unequal classes add `balanced_scores`.

    Args:
        costs: Inverse regularisation strengths, scikit-learn's C.
        holdout: The share of the bank in one such part. A small bank is cross-validated.
        max_iter: L-BFGS steps for one fit.
        tolerance: A fit ends when no entry of the preconditioned gradient is larger.
        shrink: See `Standardiser`. In a small bank, units that rarely fire get huge without it.
        balanced: Weigh all classes equally, however many images each has.
    """

    def __init__(
        self,
        costs: float | Sequence[float] = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0),
        holdout: float = 0.2,
        max_iter: int = 200,
        tolerance: float = 1e-3,
        seed: int = 0,
        shrink: int = 30,
        balanced: bool = True,
    ) -> None:
        self.costs = positives(self, "costs", costs)
        self.folds = max(2, round(1 / positive(self, "holdout", holdout, below=1)))
        self.max_iter = whole(self, "max_iter", max_iter)
        self.tolerance = positive(self, "tolerance", tolerance)
        self.seed = whole(self, "seed", seed, least=0)
        self.shrink = whole(self, "shrink", shrink, least=0)
        self.balanced = balanced

    def __call__(self, data: Features) -> dict[str, float]:
        labels, truth = both_labels(self, data)
        assert data.bank is not None
        if not arrays.all_finite(data.queries, data.bank):
            keys = head_scores("linear", _blank(truth, data), truth, None, data.classes)
            return arrays.nan_scores([*keys, "linear_cost"])
        head = self.fit(data.bank, labels, class_count(data), data.bank_groups, device=data.device)
        scores = head_scores("linear", head(data.queries), truth, data.query_groups, data.classes)
        scores["linear_cost"] = head.cost
        return scores

    def split(
        self,
        labels: Tensor,
        groups: np.ndarray | None,
        classes: int,
        every_row: bool = False,
        learned: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each row's fold: even within a class, and the same within a group. -1 is never held."""
        if every_row or len(labels) <= _FEW:
            folds = arrays.folds(labels.numpy(), groups, self.folds, self.seed)
        else:
            count = max(self.folds, len(labels) * classes // _MOST_LOGITS)
            folds = np.where(arrays.folds(labels.numpy(), groups, count, self.seed) == 0, 0, -1)
        if learned is not None:
            folds[learned] = -1
        return folds if folds.min() < folds.max() else np.full_like(folds, -1)

    @torch.no_grad()
    def fit(
        self,
        bank: Tensor,
        labels: Tensor,
        classes: int,
        groups: np.ndarray | None = None,
        *,
        every_row: bool = False,
        learned: np.ndarray | None = None,
        device: str = "cpu",
    ) -> Head:
        """The head for `bank`.

        Args:
            every_row: Cross-validate a large bank too.
            learned: (N,) flags of rows whose labels the backbone has learned. They are never held.
        """
        folds = self.split(labels, groups, classes, every_row, learned)
        standardise = Standardiser(bank, device, self.shrink)
        solver = Solver(bank, classes, standardise, self.balanced)

        def samples(rows: np.ndarray) -> Samples:
            return Samples(bank, labels, torch.from_numpy(np.flatnonzero(rows)), standardise)

        held = folds >= 0
        truth, sizes = labels[torch.from_numpy(held)], labels.bincount(minlength=classes)
        # A class that lies wholly in one fold is always missed there, which says nothing of a cost.
        fair = torch.zeros(len(truth), dtype=torch.bool)
        for fold in np.unique(folds[held]):
            own = folds[held] == fold
            fair[own] = torch.isin(truth[own], labels[folds != fold])
        cost, start, logits = self._sweep(solver, samples, folds, truth, fair)
        whole = samples(np.ones(len(bank), bool))
        model = solver.fit([whole], cost, start, self.max_iter, self.tolerance)
        weight = (model.weight * standardise.scale).cpu()
        bias = model.bias[:, 0].cpu() - weight @ standardise.mean.cpu()
        if fair.any():
            fitted = calibrate(logits[fair], truth[fair], self.balanced, sizes)
            weight, bias, logits = weight / fitted.temperature, fitted(bias), fitted(logits)
        unseen = Unseen(logits, truth, None if groups is None else groups[held], True)
        return Head(weight, bias, cost, folds, unseen)

    def _sweep(
        self,
        solver: Solver,
        samples: Callable[[np.ndarray], Samples],
        folds: np.ndarray,
        truth: Tensor,
        fair: Tensor,
    ) -> tuple[float, Linear, Tensor]:
        """The best cost, a model with it, and the held rows' logits. Fits start from the last.

        In cross-validation log loss decides, because the accuracy of so few images is noisy. On
        one large part, it only breaks ties in accuracy.
        """
        held = folds[folds >= 0]
        models = {fold: solver.zero() for fold in np.unique(held)}
        costs = self.costs if fair.any() else [self.costs[len(self.costs) // 2]]
        weights = equal_weights(truth[fair]) if self.balanced and fair.any() else torch.ones(1)
        parts = functools.lru_cache(1)(
            lambda fold: (samples(folds != fold), samples(folds == fold))
        )
        best = None
        for cost in progress(costs, "linear probe", len(costs)):
            model = solver.zero()
            logits = torch.empty(len(truth), len(model.weight))
            for fold in models:
                others, own = parts(fold)
                model = solver.fit([others], cost, models[fold], self.max_iter, self.tolerance)
                models[fold] = model
                logits[held == fold] = torch.cat([model.logits(x).T for x, _ in own]).cpu()
            hits = weights * (arrays.label_ranks(logits, truth) == 0)[fair]
            loss = weights * log_loss(logits, truth)[fair]
            quality = (float(hits.sum()) if len(models) == 1 else 0, -float(loss.sum()))
            if best is None or quality > best[0]:
                best = (quality, cost, model, logits)
            elif len(models) > 1:  # the loss has one minimum, and higher costs are slower to fit
                break
        assert best is not None
        return best[1:]


@EVALUATORS.register_module()
class LinearCV(LinearProbe):
    """`linear_cv_top1`: `LinearProbe` cross-validated over the bank and the queries together."""

    def __init__(self, folds: int = 5, **linear: Any) -> None:
        super().__init__(**linear)
        self.folds = whole(self, "folds", folds, least=2)

    def __call__(self, data: Features) -> dict[str, float]:
        features, labels, groups = pooled(self, data)
        if not arrays.all_finite(features):
            keys = head_scores("linear_cv", _blank(labels, data), labels, None, data.classes, (1,))
            return arrays.nan_scores(keys)
        classes = class_count(data)
        head = self.fit(features, labels, classes, groups, every_row=True, device=data.device)
        return unseen_scores("linear_cv", head.unseen, data.classes, topk=(1,))


@EVALUATORS.register_module()
class SelfTrainScores(Evaluator):
    """The head of a `selftrain` run: on its held-out images, or else cross-validated."""

    task = "selftrain"


def _blank(labels: Tensor, data: Features) -> Tensor:
    return torch.zeros(len(labels), class_count(data))


def unseen_scores(
    prefix: str, unseen: Unseen, classes: Sequence[str], topk: Sequence[int] = (1, 5)
) -> Measured:
    """`head_scores`, with wider intervals if the images were judged by one another."""
    scores = head_scores(prefix, unseen.logits, unseen.labels, unseen.groups, classes, topk)
    return widened(scores) if unseen.cross_validated else scores
