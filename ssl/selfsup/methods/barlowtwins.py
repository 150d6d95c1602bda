"""Barlow Twins: Zbontar et al., 2021 (arXiv:2103.03230)."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from selfsup.methods.base import Method, check_positive, check_sizes, check_weights
from selfsup.methods.heads import mlp
from selfsup.ops.distributed import gather
from selfsup.ops.losses import cross_moments
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


@full_precision
def barlow_terms(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """How far the views' cross-correlation is from the identity: on its diagonal, and off it."""
    a, b = (F.batch_norm(gather(z), None, None, training=True) for z in (first, second))
    diagonal, redundancy = cross_moments(a / len(a), b)
    return (1 - diagonal).square().sum(), redundancy


@MODELS.register_module()
class BarlowTwins(Method):
    """Each dimension agrees between two views, and is uncorrelated with the other dimensions.

    Args:
        redundancy_weight: The paper's lambda.
        loss_scale: A factor on the whole loss, which is a sum over dimensions and so is large.
        bias_rate: A factor on the learning rate of norms and biases.
    """

    def __init__(
        self,
        *,
        redundancy_weight: float = 0.005,
        loss_scale: float = 1.0,
        bias_rate: float = 1.0,
        hidden_dim: int | None = None,
        out_dim: int | None = None,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_weights(redundancy_weight=redundancy_weight)
        check_positive(loss_scale=loss_scale, bias_rate=bias_rate)
        check_sizes(hidden_dim=hidden_dim, out_dim=out_dim)
        self.redundancy_weight, self.loss_scale = redundancy_weight, loss_scale
        self.bias_rate = bias_rate
        hidden, out = self.head_width(hidden_dim), self.head_width(out_dim)
        self.projector = mlp(self.backbone.out_features, hidden, hidden, out)

    def rate_factor(self, name: str) -> float:
        factor = self.bias_rate if self.get_parameter(name).ndim == 1 else 1.0
        return factor * super().rate_factor(name)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        z1, z2 = (self.projector(self.backbone(view)) for view in self.views(inputs, 2))
        invariance, redundancy = barlow_terms(z1, z2)
        return {
            "loss": self.loss_scale * (invariance + self.redundancy_weight * redundancy),
            "invariance": invariance.detach(),
            "redundancy": redundancy.detach(),
        }
