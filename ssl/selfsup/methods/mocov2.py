"""MoCo v2: He et al., 2019 (arXiv:1911.05722), and Chen et al., 2020 (arXiv:2003.04297)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from selfsup.methods.base import check_positive, check_sizes
from selfsup.methods.heads import mlp
from selfsup.methods.teacher import MomentumMethod
from selfsup.ops.losses import queue_contrast
from selfsup.ops.queue import Queue
from selfsup.ops.split_norm import encode_shuffled, encode_split
from selfsup.registry import MODELS


def _embed(encoder: nn.ModuleDict, images: Tensor) -> list[Tensor]:
    return [encoder["projector"](encoder["backbone"](images))]


@MODELS.register_module()
class MoCoV2(MomentumMethod):
    """A query picks its image's key, made by a momentum encoder, from a queue of earlier keys.

    Args:
        queue_size: None takes half the data set, up to 4,096. A queue as long as the data set
            would hold old keys of every query's own image.
        bn_groups: Groups, over all processes, that BatchNorm takes its statistics from.
            1 turns shuffled and split BatchNorm off.
        symmetric: Let each view be the query once.
        head_norm: Put BatchNorm after each layer of the projector, as MoCo v3 does.
    """

    def __init__(
        self,
        *,
        temperature: float = 0.2,
        queue_size: int | None = None,
        momentum: float = 0.99,
        final_momentum: float | None = None,
        hidden_dim: int | None = None,
        out_dim: int = 128,
        bn_groups: int = 8,
        symmetric: bool = False,
        head_norm: bool = False,
        **model: Any,
    ) -> None:
        super().__init__(momentum=momentum, final_momentum=final_momentum, **model)
        check_positive(temperature=temperature)
        check_sizes(
            queue_size=queue_size, hidden_dim=hidden_dim, out_dim=out_dim, bn_groups=bn_groups
        )
        self.temperature, self.bn_groups, self.symmetric = temperature, bn_groups, symmetric
        hidden = self.head_width(hidden_dim)
        self.projector = mlp(
            self.backbone.out_features, hidden, out_dim, norm=head_norm, final_norm=head_norm
        )
        self.queue = Queue(self.fit_to_data(queue_size, 4096, share=0.5), out_dim)
        self.add_teacher("backbone", "projector")
        # Synchronised statistics would be those of the queries' images again.
        self.teacher.local_statistics = True  # type: ignore[assignment]

    def queries(self, images: Tensor) -> Tensor:
        return encode_split(_embed, self.student(), images, self.bn_groups)[0]

    def keys(self, images: Tensor) -> Tensor:
        return encode_shuffled(_embed, self.teacher, images, self.bn_groups)[0]

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        first, second = self.views(inputs, 2)
        pairs = [(first, second), (second, first)] if self.symmetric else [(first, second)]
        queries = torch.cat([self.queries(view) for view, _ in pairs])
        keys = [self.keys(view) for _, view in pairs]
        loss = queue_contrast(queries, torch.cat(keys), self.queue.snapshot(), self.temperature)
        self.queue.push(keys[0])
        return {"loss": loss}
