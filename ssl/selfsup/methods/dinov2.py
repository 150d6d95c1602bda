"""DINOv2: Oquab et al., "Learning Robust Visual Features without Supervision", 2023.

arXiv:2304.07193. Gram anchoring is from DINOv3: Siméoni et al., 2025 (arXiv:2508.10104).
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.backbones.base import parameters_of
from selfsup.errors import SelfsupError
from selfsup.methods.base import check_positive, check_shares, check_weights
from selfsup.methods.ibot import IBOT
from selfsup.methods.swav import sinkhorn
from selfsup.ops.distributed import gather, rank
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


@full_precision
def koleo(features: Tensor) -> Tensor:
    """Minus the log of each unit feature's distance to the nearest other, of any process."""
    own = F.normalize(features, dim=1)
    everyone = gather(own)
    itself = torch.arange(len(own), device=own.device)[:, None] + rank() * len(own)
    nearest = (own @ everyone.T).detach().scatter(1, itself, -2).argmax(1)
    return -((own - everyone[nearest]).norm(dim=1) + 1e-8).log().mean()


@full_precision
def gram_error(patches: Tensor, anchors: Tensor) -> Tensor:
    """Mean squared change of the cosines between each image's (N, P, D) patches."""
    now, then = (F.normalize(one, dim=2) for one in (patches, anchors))
    return F.mse_loss(now @ now.mT, then @ then.mT)


@MODELS.register_module()
class DINOv2(IBOT):
    """iBOT with two heads, balanced targets, and a term that spreads the features out.

    Args:
        centering: Targets are balanced by 'sinkhorn', or by DINO's running 'mean'.
        layer_decay: Each block learns at this times the rate of the one after it.
        gram_weight: Of the term that keeps the patches' similarities as they are in --weights.
    """

    anchored: Tensor

    def __init__(
        self,
        *,
        centering: str = "sinkhorn",
        koleo_weight: float = 0.1,
        layer_decay: float = 0.9,
        gram_weight: float = 0.0,
        shared_head: bool = False,
        teacher_temperature: float = 0.07,
        **ibot: Any,
    ) -> None:
        super().__init__(shared_head=shared_head, teacher_temperature=teacher_temperature, **ibot)
        if centering not in ("sinkhorn", "mean"):
            raise SelfsupError(f"model.centering is 'sinkhorn' or 'mean', not {centering!r}.")
        check_weights(koleo_weight=koleo_weight, gram_weight=gram_weight)
        check_shares(layer_decay=layer_decay)
        check_positive(layer_decay=layer_decay)
        self.centering, self.layer_decay = centering, layer_decay
        self.koleo_weight, self.gram_weight = koleo_weight, gram_weight
        if gram_weight:
            self.anchor = copy.deepcopy(self.backbone).requires_grad_(False).eval()
            self.register_buffer("anchored", torch.tensor(False))

    def train(self, mode: bool = True) -> DINOv2:
        super().train(mode)
        if hasattr(self, "anchor"):
            self.anchor.eval()
        return self

    def after_loading_weights(self) -> None:
        super().after_loading_weights()
        if self.gram_weight:
            self.anchor.load_state_dict(self.backbone.state_dict())
            self.anchored.fill_(True)

    def before_training(self) -> None:
        super().before_training()
        if self.gram_weight and not self.anchored:
            raise SelfsupError(
                "model.gram_weight ties the patches to the starting weights, so it needs --weights."
            )

    def rate_factor(self, name: str) -> float:
        parameter, layers = self.get_parameter(name), self.backbone.depth_groups()
        layers[0].append(self.mask_token)
        for depth, layer in enumerate(reversed(layers), start=1):
            if any(parameter is other for other in parameters_of(layer)):
                return super().rate_factor(name) * self.layer_decay**depth
        return super().rate_factor(name)

    def sharpen(self, scores: Tensor, center: Tensor) -> Tensor:
        if self.centering == "mean":
            return super().sharpen(scores, center)
        return sinkhorn(scores, self.teacher_temperature(), 3, spread=True)

    def regularisers(
        self, large: Tensor, features: Tensor, tokens: Tensor
    ) -> dict[str, tuple[float, Tensor]]:
        first, second = features.chunk(2)  # apart, so that an image's views do not repel each other
        terms = {"koleo": (self.koleo_weight, koleo(first) + koleo(second))}
        if self.gram_weight:
            prefix = self.backbone.prefix_tokens
            anchors = self.anchor.tokens(large)[:, prefix:]
            terms["gram"] = self.gram_weight, gram_error(tokens[:, prefix:], anchors)
        return terms
