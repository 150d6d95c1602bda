"""Linear heads fitted on frozen features, with one label an image or several."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.evaluation.calibration import Unseen, calibrate, log_loss
from selfsup.evaluation.linear import Head, LinearProbe
from selfsup.evaluation.logistic import Standardiser


def fit_head(
    features: Tensor,
    labels: Tensor,
    classes: int,
    groups: np.ndarray | None = None,
    *,
    probe: LinearProbe | None = None,
    every_row: bool = False,
    learned: np.ndarray | None = None,
) -> Head:
    """`probe.fit` or, with several labels an image, the same for each class on its own."""
    probe = probe or LinearProbe()
    if labels.ndim == 1:
        return probe.fit(features, labels, classes, groups, every_row=every_row, learned=learned)
    folds = probe.split(labels.argmax(1), groups, classes, every_row, learned)
    numbers = torch.from_numpy(folds)
    held, standardise = numbers >= 0, Standardiser(features, "cpu", probe.shrink)
    rows, best = standardise(features), None
    for cost in probe.costs:
        logits = torch.zeros(labels.shape)
        for fold in numbers[held].unique():
            fitted = _one_against_rest(rows[numbers != fold], labels[numbers != fold], cost)
            logits[numbers == fold] = F.linear(rows[numbers == fold], *fitted)
        loss = float(log_loss(logits[held], labels[held]).sum())
        if best is not None and loss > best[0]:
            break
        best = loss, cost, logits[held]
    assert best is not None
    _, cost, logits = best
    weight, bias = _one_against_rest(rows, labels, cost)
    weight, calibration = weight * standardise.scale, calibrate(logits, labels[held])
    unseen = Unseen(
        calibration(logits), labels[held], None if groups is None else groups[folds >= 0], True
    )
    bias = calibration(bias - weight @ standardise.mean)
    return Head(weight / calibration.temperature, bias, cost, folds, unseen)


@torch.enable_grad()
def _one_against_rest(rows: Tensor, labels: Tensor, cost: float) -> tuple[Tensor, Tensor]:
    known, present = (labels >= 0).float(), (labels == 1).float()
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
    return weight.detach(), bias.detach()
