"""LeJEPA: Balestriero and LeCun, 2025 (arXiv:2511.08544)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.methods.base import Method, check_shares, check_sizes, encode_views
from selfsup.methods.heads import mlp
from selfsup.ops.distributed import all_reduce_mean, from_first_process, world_size
from selfsup.ops.precision import at_least_fp32, full_precision
from selfsup.registry import MODELS

# The Epps-Pulley integral is even in t, and its Gaussian window has all but vanished by 3.
_KNOTS, _LAST_KNOT = 17, 3.0


@full_precision
def sigreg(embeddings: Tensor, directions: Tensor) -> Tensor:
    """How far (V, N, D) embeddings are from a standard normal along (D, M) `directions`.

    The Epps-Pulley statistic: the squared distance between each projection's characteristic
    function, taken over all processes, and the normal's. Averaged over views and directions.
    """
    t = torch.linspace(0, _LAST_KNOT, _KNOTS, device=embeddings.device, dtype=embeddings.dtype)
    normal = torch.exp(-t.square() / 2)
    # At t = 0 every characteristic function is 1, so that knot adds nothing.
    phases = (embeddings @ F.normalize(directions, dim=0))[..., None] * t[1:]
    real, imaginary = all_reduce_mean(torch.stack([phases.cos().mean(1), phases.sin().mean(1)]))
    error = F.pad((real - normal[1:]).square() + imaginary.square(), (1, 0))
    samples = embeddings.shape[1] * world_size()
    return samples * 2 * torch.trapezoid(error * normal, t).mean()


@MODELS.register_module()
class LeJEPA(Method):
    """Views predict the mean of the large ones, and SIGReg keeps the embeddings Gaussian.

    Args:
        sigreg_weight: The paper's lambda. The prediction term gets the rest.
        slices: Random directions that SIGReg draws at each step.
        global_views: How many of the first views are the large ones.
    """

    def __init__(
        self,
        *,
        sigreg_weight: float = 0.05,
        slices: int = 256,
        global_views: int = 2,
        hidden_dim: int | None = None,
        out_dim: int = 64,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_shares(sigreg_weight=sigreg_weight)
        check_sizes(
            slices=slices, global_views=global_views, hidden_dim=hidden_dim, out_dim=out_dim
        )
        self.sigreg_weight, self.slices, self.global_views = sigreg_weight, slices, global_views
        hidden = self.head_width(hidden_dim)
        self.projector = mlp(self.backbone.out_features, hidden, hidden, out_dim)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        views = self.views(inputs, max(self.global_views, 2), or_more=True)
        z = at_least_fp32(encode_views(self.backbone, self.projector, views))
        prediction = (z - z[: self.global_views].mean(0)).square().mean()
        directions = from_first_process(torch.randn(z.shape[-1], self.slices, device=z.device))
        statistic = sigreg(z, directions)
        return {
            "loss": (1 - self.sigreg_weight) * prediction + self.sigreg_weight * statistic,
            "prediction": prediction.detach(),
            "sigreg": statistic.detach(),
        }
