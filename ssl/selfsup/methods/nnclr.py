"""NNCLR: Dwibedi et al., "With a Little Help from My Friends", 2021 (arXiv:2104.14548)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from selfsup.methods.base import Method, check_positive, check_sizes
from selfsup.methods.heads import mlp
from selfsup.ops.losses import batch_contrast
from selfsup.ops.queue import Queue
from selfsup.registry import MODELS


@MODELS.register_module()
class NNCLR(Method):
    """Contrastive learning in which a view's nearest neighbour among past embeddings stands for it.

    Args:
        queue_size: Size of that support set. None takes half the data set, up to 4,096.
    """

    def __init__(
        self,
        *,
        temperature: float = 0.1,
        queue_size: int | None = None,
        hidden_dim: int | None = None,
        out_dim: int = 256,
        predictor_dim: int | None = None,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_positive(temperature=temperature)
        check_sizes(queue_size=queue_size, hidden_dim=hidden_dim)
        check_sizes(out_dim=out_dim, predictor_dim=predictor_dim)
        self.temperature = temperature
        hidden = self.head_width(hidden_dim)
        self.projector = mlp(self.backbone.out_features, hidden, hidden, out_dim, final_norm=True)
        self.predictor = mlp(out_dim, self.head_width(predictor_dim, most=4096), out_dim)
        self.queue = Queue(self.fit_to_data(queue_size, 4096, share=0.5), out_dim)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        z1, z2 = (self.projector(self.backbone(view)) for view in self.views(inputs, 2))
        p1, p2 = self.predictor(z1), self.predictor(z2)
        n1, n2 = self.queue.nearest(z1), self.queue.nearest(z2)
        self.queue.push(z1)
        both = batch_contrast(n1, p2, self.temperature) + batch_contrast(n2, p1, self.temperature)
        return {"loss": both / 2}
