"""Multinomial logistic regression with scikit-learn's objective, by preconditioned L-BFGS."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from selfsup.evaluation.arrays import ROWS, dot_products

# Up to this size the standardised float32 features are kept; above it they are made in each pass.
RESIDENT_BYTES = 1 << 30
_CACHED_VALUES = 1 << 18


class Linear(NamedTuple):
    weight: Tensor  # (classes, D)
    bias: Tensor  # (classes, 1)

    def logits(self, block: Tensor) -> Tensor:
        """(classes, N): with few classes, softmax vectorises far better along the samples."""
        return torch.addmm(self.bias, self.weight, block.T)


class Standardiser:
    """Gives features the zero mean and unit variance that they have over `bank`.

    With `shrink`, each variance moves towards their mean, as if that many more images had it.
    """

    def __init__(self, bank: Tensor, device: str, shrink: int = 0) -> None:
        self.device = device
        origin = bank[0].double()  # shifting by it avoids cancellation when the mean is large
        sums, squares = torch.zeros_like(origin), torch.zeros_like(origin)
        for block in bank.split(max(1, _CACHED_VALUES // bank.shape[1])):
            block = block - origin
            sums += block.sum(0)
            squares += block.square_().sum(0)
        mean = origin + sums / len(bank)
        std = (squares / len(bank) - (sums / len(bank)).square()).clamp_min(0).sqrt()
        varies = std > (1e-6 * mean.abs()).clamp_min(1e-30)  # anything less is rounding
        std = std.square().lerp(std.square().mean(), shrink / (shrink + len(bank))).sqrt()
        self.mean = mean.float().to(device)
        self.scale = torch.where(varies, 1 / std, 0).float().to(device)

    def __call__(self, block: Tensor) -> Tensor:
        return (block.to(self.device) - self.mean).mul_(self.scale)


class Samples:
    """Some rows of a feature matrix, as standardised blocks with their labels."""

    def __init__(
        self, features: Tensor, labels: Tensor, rows: Tensor, standardise: Standardiser
    ) -> None:
        self.count, self.labels = len(rows), labels[rows]
        self._features, self._standardise = features, standardise
        # On a CPU, a block that stays in the cache is read from memory once for both products.
        step = max(512, _CACHED_VALUES // features.shape[1])
        self._rows = rows.split(step if standardise.device == "cpu" else 8 * ROWS)
        self._labels = [labels[part].to(standardise.device) for part in self._rows]
        self._kept: list[Tensor] | None = None
        if 4 * len(rows) * features.shape[1] <= RESIDENT_BYTES:
            self._kept = [block for block, _ in self]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        made = (self._standardise(self._features.index_select(0, part)) for part in self._rows)
        return zip(self._kept or made, self._labels)


class Solver:
    """Minimises mean cross-entropy + |weight|² / (2 C N) over standardised features.

    If `balanced`, every class has the same weight in that mean.

    Learned features are strongly correlated, which costs plain L-BFGS hundreds of steps. Steps
    are therefore taken in the features' principal axes, scaled by the curvature along each.
    """

    def __init__(
        self, bank: Tensor, classes: int, standardise: Standardiser, balanced: bool = False
    ) -> None:
        # Over the whole bank: a sample misses rarely active units, and the fit is then slow.
        blocks = (standardise(block).T.contiguous() for block in bank.split(1024))
        covariance = sum(dot_products(block, block) for block in blocks) / len(bank)
        variances, self._axes = torch.linalg.eigh(covariance)
        self._variances = variances.clamp_min(1e-6)
        self._classes, self._balanced = classes, balanced

    def zero(self) -> Linear:
        zeros = self._axes.new_zeros
        return Linear(zeros(self._classes, len(self._axes)), zeros(self._classes, 1))

    def fit(
        self, parts: list[Samples], cost: float, start: Linear, max_iter: int, tolerance: float
    ) -> Linear:
        count = sum(part.count for part in parts)
        decay = 1 / (cost * count)
        weights = self._axes.new_ones(self._classes)
        if self._balanced:
            sizes = torch.cat([part.labels for part in parts]).bincount(minlength=self._classes)
            weights.copy_(count / sizes.count_nonzero() / sizes.clamp_min(1))
        # A sample's curvature is p (1 - p), which averages about this much near the optimum.
        curvature = 0.3 / self._classes
        scales = (curvature * self._variances + decay).rsqrt()
        bias_scale = 1 / math.sqrt(curvature)
        step = start.weight.new_zeros(self._classes, len(scales) + 1)

        def current() -> Linear:
            weight = torch.addmm(start.weight, step[:, :-1] * scales, self._axes.T)
            return Linear(weight, start.bias + bias_scale * step[:, -1:])

        def objective() -> Tensor:
            model = current()
            loss, slope = _loss_and_gradient(model, parts, weights)
            weight_slope = (slope.weight / count + decay * model.weight) @ self._axes
            step.grad = torch.cat([weight_slope * scales, slope.bias * (bias_scale / count)], 1)
            return loss / count + decay / 2 * _exact_sum(model.weight.square())

        torch.optim.LBFGS(
            [step],
            max_iter=max_iter,
            tolerance_grad=tolerance,
            tolerance_change=1e-9,
            history_size=10,
            line_search_fn="strong_wolfe",
        ).step(objective)
        return current()


def _loss_and_gradient(
    model: Linear, parts: list[Samples], weights: Tensor
) -> tuple[Tensor, Linear]:
    """Summed over the samples, each times the weight of its class."""
    slope = Linear(torch.zeros_like(model.weight), torch.zeros_like(model.bias))
    losses = []
    for part in parts:
        for block, labels in part:
            log_p = model.logits(block).log_softmax(0)
            own = log_p.gather(0, labels[None])
            losses.append(own[0] * (own_weights := weights[labels]))
            # The floor keeps denormal numbers, which are very slow, out of the product.
            error = log_p.clamp_min_(-40).exp_().scatter_(0, labels[None], own.expm1())
            slope.weight.addmm_(error.mul_(own_weights), block)
            slope.bias.add_(error.sum(1, keepdim=True))
    return -_exact_sum(torch.cat(losses)), slope


def _exact_sum(values: Tensor) -> Tensor:
    """In float64, which the line search needs and Apple's GPUs lack."""
    return values.cpu().sum(dtype=torch.float64)
