"""BYOL: Grill et al., "Bootstrap Your Own Latent", 2020 (arXiv:2006.07733)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from selfsup.methods.base import check_sizes
from selfsup.methods.heads import mlp
from selfsup.methods.teacher import MomentumMethod
from selfsup.ops.losses import mean_cosine
from selfsup.registry import MODELS


@MODELS.register_module()
class BYOL(MomentumMethod):
    """The student predicts the teacher's embedding of the other view. There are no negatives."""

    def __init__(
        self,
        *,
        momentum: float = 0.99,
        final_momentum: float | None = 1.0,
        hidden_dim: int | None = None,
        out_dim: int = 256,
        **model: Any,
    ) -> None:
        super().__init__(momentum=momentum, final_momentum=final_momentum, **model)
        check_sizes(hidden_dim=hidden_dim, out_dim=out_dim)
        hidden = self.head_width(hidden_dim, most=4096)
        self.projector = mlp(self.backbone.out_features, hidden, out_dim)
        self.predictor = mlp(out_dim, hidden, out_dim)
        self.add_teacher("backbone", "projector")

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        views = self.views(inputs, 2)
        p1, p2 = (self.predictor(self.projector(self.backbone(view))) for view in views)
        z1, z2 = (self.teacher["projector"](self.teacher["backbone"](view)) for view in views)
        # The squared distance between unit vectors is 2 - 2 cos.
        return {"loss": (2 - 2 * mean_cosine(p1, z2)) + (2 - 2 * mean_cosine(p2, z1))}
