"""Linear heads fitted on frozen features."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.evaluation.linear import LinearProbe
from selfsup.evaluation.logistic import Standardiser
from selfsup.tasks.classification.calibration import log_loss

_SHRINK = 30  # or units that rarely fire in a few images get a huge scale


class Head(NamedTuple):
    """A head for unstandardised features. `cost` is its inverse regularisation strength."""

    weight: Tensor
    bias: Tensor
    cost: float

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def fit_head(features: Tensor, labels: Tensor, classes: int, cost: float | None = None) -> Head:
    """LinearProbe's model or, with several labels an image, the same for each class on its own."""
    probe = LinearProbe(shrink=_SHRINK) if cost is None else LinearProbe(cost, shrink=_SHRINK)
    if labels.ndim == 1:
        return Head(*probe.fit(features, labels, classes))
    if cost is None:
        held = torch.from_numpy(np.random.default_rng(0).permutation(len(labels)) % 5 == 4)
        heads = (_one_against_rest(features[~held], labels[~held], each) for each in probe.costs)
        cost = min(heads, key=lambda head: log_loss(head(features[held]), labels[held])).cost
    return _one_against_rest(features, labels, cost)


@torch.enable_grad()
def _one_against_rest(features: Tensor, labels: Tensor, cost: float) -> Head:
    standardise = Standardiser(features, "cpu", _SHRINK)
    rows, known, present = standardise(features), (labels >= 0).float(), (labels == 1).float()
    weight = torch.zeros(labels.shape[1], rows.shape[1], requires_grad=True)
    bias = ((present.sum(0) + 0.5) / (known.sum(0) + 1)).logit().requires_grad_()
    solver = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        logits = F.linear(rows, weight, bias)
        errors = F.binary_cross_entropy_with_logits(logits, present, known, reduction="sum")
        loss = (errors + weight.square().sum() / (2 * cost)) / len(rows)
        loss.backward()
        return loss.detach()

    solver.step(objective)
    scaled = weight.detach() * standardise.scale
    return Head(scaled, bias.detach() - scaled @ standardise.mean, cost)
