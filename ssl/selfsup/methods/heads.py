"""Projectors, predictors and prototypes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.ops.precision import full_precision


def mlp(
    *widths: int,
    norm: bool = True,
    final_norm: bool = False,
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Linear layers through `widths`, with BatchNorm (if `norm`) and `activation` between them.

    `final_norm` ends with a BatchNorm that has no scale or shift.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias=not norm))
        if norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(activation())
    layers.append(nn.Linear(widths[-2], widths[-1], bias=not final_norm))
    if final_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=False))
    return nn.Sequential(*layers)


class Prototypes(nn.Module):
    """Cosines between embeddings and `count` learnt directions.

    Attributes:
        frozen: Give the directions a zero gradient. DDP still sees them in use.
    """

    def __init__(self, dim: int, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.randn(count, dim), dim=1))
        self.frozen = False

    # The cosines are divided by temperatures near 0.05, which would magnify rounding.
    @full_precision
    def forward(self, embeddings: Tensor) -> Tensor:
        weight = self.weight.detach() + 0 * self.weight if self.frozen else self.weight
        return F.linear(F.normalize(embeddings, dim=-1), F.normalize(weight, dim=1))
