"""SimCLR: Chen et al., "A Simple Framework for Contrastive Learning", 2020 (arXiv:2002.05709)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.methods.base import Method, check_positive, check_sizes, encode_views
from selfsup.methods.heads import mlp
from selfsup.ops.distributed import gather, rank
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


@full_precision
def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Each of 2N embeddings picks its image's other view from among those of all processes."""
    # Interleaved, so that the views of an image are rows 2i and 2i + 1.
    embeddings = F.normalize(torch.stack([first, second], dim=1).flatten(0, 1), dim=1)
    own = torch.arange(len(embeddings), device=first.device) + rank() * len(embeddings)
    logits = embeddings / temperature @ gather(embeddings).T
    return F.cross_entropy(logits.scatter(1, own[:, None], -torch.inf), own ^ 1)


@MODELS.register_module()
class SimCLR(Method):
    """Two views of an image attract each other, and repel the rest of the batch.

    Args:
        loss_scale: 2 in the authors' code, which sums the two views' means. Under LARS it doubles
            the steps of norms and biases.
    """

    def __init__(
        self,
        *,
        temperature: float = 0.2,
        loss_scale: float = 1.0,
        hidden_dim: int | None = None,
        out_dim: int = 128,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_positive(temperature=temperature, loss_scale=loss_scale)
        check_sizes(hidden_dim=hidden_dim, out_dim=out_dim)
        self.temperature, self.loss_scale = temperature, loss_scale
        hidden = self.head_width(hidden_dim)
        self.projector = mlp(self.backbone.out_features, hidden, out_dim, final_norm=True)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        first, second = encode_views(self.backbone, self.projector, self.views(inputs, 2))
        return {"loss": self.loss_scale * nt_xent(first, second, self.temperature)}
