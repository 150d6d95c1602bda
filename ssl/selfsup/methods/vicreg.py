"""VICReg: Bardes, Ponce and LeCun, 2021 (arXiv:2105.04906)."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from selfsup.methods.base import Method, check_sizes, check_weights
from selfsup.methods.heads import mlp
from selfsup.ops.distributed import gather
from selfsup.ops.losses import cross_moments
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


def _spread_terms(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    centred = embeddings - embeddings.mean(0)
    variances, covariances = cross_moments(centred / (len(centred) - 1), centred)
    return F.relu(1 - (variances + 1e-4).sqrt()).mean(), covariances / len(variances)


@full_precision
def vicreg_terms(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Invariance, variance and covariance terms, the last two over all processes.

    As in the authors' code, which their weights are tuned for, invariance is a mean over
    dimensions and variance a mean over the two views. The paper's equations have sums.
    """
    (v1, c1), (v2, c2) = _spread_terms(gather(first)), _spread_terms(gather(second))
    return F.mse_loss(first, second), (v1 + v2) / 2, c1 + c2


@MODELS.register_module()
class VICReg(Method):
    """Views agree, while each dimension keeps its variance and is uncorrelated with the others."""

    def __init__(
        self,
        *,
        invariance_weight: float = 25.0,
        variance_weight: float = 25.0,
        covariance_weight: float = 1.0,
        hidden_dim: int | None = None,
        out_dim: int | None = None,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_weights(
            invariance_weight=invariance_weight,
            variance_weight=variance_weight,
            covariance_weight=covariance_weight,
        )
        check_sizes(hidden_dim=hidden_dim, out_dim=out_dim)
        self.weights = (invariance_weight, variance_weight, covariance_weight)
        hidden, out = self.head_width(hidden_dim), self.head_width(out_dim)
        self.projector = mlp(self.backbone.out_features, hidden, hidden, out)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        z1, z2 = (self.projector(self.backbone(view)) for view in self.views(inputs, 2))
        invariance, variance, covariance = vicreg_terms(z1, z2)
        lam, mu, nu = self.weights
        return {
            "loss": lam * invariance + mu * variance + nu * covariance,
            "invariance": invariance.detach(),
            "variance": variance.detach(),
            "covariance": covariance.detach(),
        }
