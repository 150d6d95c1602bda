"""MoCo v3: Chen, Xie and He, 2021 (arXiv:2104.02057)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from selfsup.methods.base import check_positive, check_sizes
from selfsup.methods.heads import mlp
from selfsup.methods.teacher import MomentumMethod
from selfsup.ops.losses import batch_contrast
from selfsup.registry import MODELS


@MODELS.register_module()
class MoCoV3(MomentumMethod):
    """MoCo with a predictor and no queue: the negatives are the other keys of the batch.

    Args:
        projector_layers: The paper has 3 for ViTs and 2 for ResNets.
    """

    def __init__(
        self,
        *,
        temperature: float = 0.2,
        momentum: float = 0.99,
        final_momentum: float | None = 1.0,
        hidden_dim: int | None = None,
        out_dim: int = 256,
        projector_layers: int = 2,
        **model: Any,
    ) -> None:
        super().__init__(momentum=momentum, final_momentum=final_momentum, **model)
        check_positive(temperature=temperature)
        check_sizes(hidden_dim=hidden_dim, out_dim=out_dim, projector_layers=projector_layers)
        self.temperature = temperature
        hidden = self.head_width(hidden_dim, most=4096)
        between = [hidden] * (projector_layers - 1)
        self.projector = mlp(self.backbone.out_features, *between, out_dim, final_norm=True)
        self.predictor = mlp(out_dim, hidden, out_dim)
        self.add_teacher("backbone", "projector")

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        views = self.views(inputs, 2)
        q1, q2 = (self.predictor(self.projector(self.backbone(view))) for view in views)
        k1, k2 = (self.teacher["projector"](self.teacher["backbone"](view)) for view in views)
        both = batch_contrast(q1, k2, self.temperature) + batch_contrast(q2, k1, self.temperature)
        return {"loss": 2 * self.temperature * both}
