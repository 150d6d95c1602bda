"""SimSiam: Chen and He, "Exploring Simple Siamese Representation Learning" (arXiv:2011.10566)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from selfsup.methods.base import Method, check_sizes
from selfsup.methods.heads import mlp
from selfsup.ops.losses import mean_cosine
from selfsup.registry import MODELS


@MODELS.register_module()
class SimSiam(Method):
    """Each view predicts the other's embedding. Only a stopped gradient prevents collapse.

    Args:
        predictor_dim: Width of the predictor's bottleneck. None: a quarter of `out_dim`.
        projector_layers: The paper has 3 for ImageNet and 2 for CIFAR-10.
    """

    def __init__(
        self,
        *,
        hidden_dim: int | None = None,
        out_dim: int | None = None,
        predictor_dim: int | None = None,
        projector_layers: int = 2,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_sizes(hidden_dim=hidden_dim, out_dim=out_dim)
        check_sizes(predictor_dim=predictor_dim, projector_layers=projector_layers)
        between, out = (
            [self.head_width(hidden_dim)] * (projector_layers - 1),
            self.head_width(out_dim),
        )
        self.projector = mlp(self.backbone.out_features, *between, out, final_norm=True)
        self.predictor = mlp(out, predictor_dim or max(out // 4, 1), out)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        z1, z2 = (self.projector(self.backbone(view)) for view in self.views(inputs, 2))
        p1, p2 = self.predictor(z1), self.predictor(z2)
        return {"loss": -(mean_cosine(p1, z2.detach()) + mean_cosine(p2, z1.detach())) / 2}
