"""DenseCL: Wang et al., "Dense Contrastive Learning", 2021 (arXiv:2011.09157)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.backbones.timm_model import TimmModel
from selfsup.errors import SelfsupError
from selfsup.methods.base import check_positive, check_shares, check_sizes
from selfsup.methods.heads import mlp
from selfsup.methods.teacher import MomentumMethod
from selfsup.ops.losses import queue_contrast
from selfsup.ops.precision import full_precision
from selfsup.ops.queue import Queue
from selfsup.ops.split_norm import encode_shuffled, encode_split
from selfsup.registry import MODELS


def _cells(feature_map: Tensor) -> Tensor:
    return feature_map.flatten(2).transpose(1, 2)


@torch.no_grad()
@full_precision
def matching_keys(query_cells: Tensor, key_cells: Tensor, keys: Tensor) -> Tensor:
    """For each query cell, the row of `keys` whose cell looks most like it. All are (N, S, *)."""
    best = (query_cells @ F.normalize(key_cells, dim=2).mT).argmax(2)
    return keys.take_along_dim(best[..., None], dim=1)


@MODELS.register_module()
class DenseCL(MomentumMethod):
    """MoCo v2, plus the same loss between matching cells of the two views' feature maps.

    The cells come from the last feature map. Where small images leave that map a single cell,
    they come from the last one that has several.

    Args:
        dense_weight: The paper's lambda. The loss on whole images gets the rest.
        queue_size, bn_groups, head_norm: As in `MoCoV2`.
    """

    def __init__(
        self,
        *,
        temperature: float = 0.2,
        dense_weight: float = 0.5,
        queue_size: int | None = None,
        momentum: float = 0.99,
        final_momentum: float | None = None,
        hidden_dim: int | None = None,
        out_dim: int = 128,
        bn_groups: int = 8,
        head_norm: bool = False,
        **model: Any,
    ) -> None:
        super().__init__(momentum=momentum, final_momentum=final_momentum, **model)
        check_positive(temperature=temperature)
        check_shares(dense_weight=dense_weight)
        check_sizes(
            queue_size=queue_size, hidden_dim=hidden_dim, out_dim=out_dim, bn_groups=bn_groups
        )
        self.temperature, self.dense_weight, self.bn_groups = temperature, dense_weight, bn_groups
        self.backbone.use_mean_pooling()  # no loss reaches a ViT's class token
        self.stage = self._dense_stage()
        hidden, channels = self.head_width(hidden_dim), self.backbone.channels
        width = self.backbone.out_features if isinstance(self.backbone, TimmModel) else channels[-1]
        self.projector = mlp(width, hidden, out_dim, norm=head_norm, final_norm=head_norm)
        self.dense_projector = mlp(
            channels[self.stage], hidden, out_dim, norm=head_norm, final_norm=head_norm
        )
        size = self.fit_to_data(queue_size, 4096, share=0.5)
        self.queue, self.dense_queue = Queue(size, out_dim), Queue(size, out_dim)
        self.add_teacher("backbone", "projector", "dense_projector")
        self.teacher.local_statistics = True  # type: ignore[assignment]

    def _dense_stage(self) -> int:
        size, strides = self.preprocessing.image_size, getattr(self.backbone, "strides", ())
        usable = [stage for stage, stride in enumerate(strides) if size >= 2 * stride]
        if not usable:
            raise SelfsupError(
                f"DenseCL needs a feature map of at least 2x2 cells, and this backbone has none at "
                f"{size} px. Use a larger --image-size, or --backbone resnet18."
            )
        return usable[-1]

    def _encode(self, parts: nn.ModuleDict, images: Tensor) -> list[Tensor]:
        """The images' embeddings, the backbone's cells, and the cells' embeddings."""
        backbone = parts["backbone"]
        if isinstance(backbone, TimmModel):
            pooled, maps = backbone.features_and_maps(images)
        else:
            maps = backbone.feature_maps(images)  # type: ignore[operator]
            pooled = maps[-1].mean((2, 3))
        cells = _cells(maps[self.stage])
        dense = parts["dense_projector"](cells.flatten(0, 1)).unflatten(0, cells.shape[:2])
        return [parts["projector"](pooled), cells.detach(), dense]

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        first, second = self.views(inputs, 2)
        student, teacher, groups = self.student(), self.teacher, self.bn_groups
        q, q_cells, q_dense = encode_split(self._encode, student, first, groups)
        k, k_cells, k_dense = encode_shuffled(self._encode, teacher, second, groups)
        matches = matching_keys(q_cells, k_cells, k_dense)
        whole = queue_contrast(q, k, self.queue.snapshot(), self.temperature)
        dense = queue_contrast(
            q_dense.flatten(0, 1),
            matches.flatten(0, 1),
            self.dense_queue.snapshot(),
            self.temperature,
        )
        self.queue.push(k)
        self.dense_queue.push(k_dense.mean(1))
        return {
            "loss": (1 - self.dense_weight) * whole + self.dense_weight * dense,
            "global": whole.detach(),
            "dense": dense.detach(),
        }
