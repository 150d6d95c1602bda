"""DINO: Caron et al., "Emerging Properties in Self-Supervised ViTs", 2021 (arXiv:2104.14294)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.methods.base import check_positive, check_shares, check_sizes, encode_views
from selfsup.methods.heads import Prototypes, mlp
from selfsup.methods.teacher import MomentumMethod
from selfsup.ops.distributed import all_reduce_sum
from selfsup.ops.losses import swapped_prediction
from selfsup.registry import MODELS


@MODELS.register_module()
class DINO(MomentumMethod):
    """Every view matches the teacher's centred, sharpened output for the first two, the large ones.

    Args:
        temperature: The student's.
        teacher_temperature: Reached in a straight line from `initial_teacher_temperature`, over
            the share `temperature_warmup` of the run.
        prototypes: Number of outputs. None takes that of the images, up to 1,024.
        freeze_prototypes: Share of the run, at its start, in which the last layer does not learn.
        head_norm: BatchNorm in the head. The paper has it for ResNets and not for ViTs.
    """

    center: Tensor

    def __init__(
        self,
        *,
        temperature: float = 0.1,
        teacher_temperature: float = 0.04,
        initial_teacher_temperature: float = 0.04,
        temperature_warmup: float = 0.1,
        center_momentum: float = 0.9,
        momentum: float = 0.99,
        final_momentum: float | None = 1.0,
        prototypes: int | None = None,
        freeze_prototypes: float = 0.01,
        hidden_dim: int | None = None,
        out_dim: int = 256,
        head_norm: bool = True,
        export: str = "teacher",
        **model: Any,
    ) -> None:
        super().__init__(momentum=momentum, final_momentum=final_momentum, export=export, **model)
        check_positive(temperature=temperature, teacher_temperature=teacher_temperature)
        check_positive(initial_teacher_temperature=initial_teacher_temperature)
        check_shares(temperature_warmup=temperature_warmup, center_momentum=center_momentum)
        check_shares(freeze_prototypes=freeze_prototypes)
        check_sizes(prototypes=prototypes, hidden_dim=hidden_dim, out_dim=out_dim)
        self.temperature, self.temperature_warmup = temperature, temperature_warmup
        self.teacher_temperatures = (initial_teacher_temperature, teacher_temperature)
        self.center_momentum, self.freeze_prototypes = center_momentum, freeze_prototypes
        hidden, count = self.head_width(hidden_dim), self.fit_to_data(prototypes, 1024, share=1.0)
        self.head_widths = (self.backbone.out_features, hidden, hidden, out_dim)
        self.register_buffer("center", torch.zeros(count))
        self.projector, self.prototypes = self.new_head(head_norm)
        self.add_teacher("backbone", "projector", "prototypes")

    def new_head(self, norm: bool) -> tuple[nn.Sequential, Prototypes]:
        projector = mlp(*self.head_widths, norm=norm, activation=nn.GELU)
        for layer in projector:
            # torch's random biases would outweigh the signal, and all outputs would start alike.
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        return projector, Prototypes(self.head_widths[-1], len(self.center))

    def hold_prototypes(self) -> None:
        for child in self.children():
            if isinstance(child, Prototypes):
                child.frozen = self.progress < self.freeze_prototypes

    def teacher_temperature(self) -> float:
        start, end = self.teacher_temperatures
        if self.progress >= self.temperature_warmup:
            return end
        return start + (end - start) * self.progress / self.temperature_warmup

    def sharpen(self, scores: Tensor, center: Tensor) -> Tensor:
        """Targets from the teacher's (M, K) `scores`, towards whose mean `center` then moves."""
        targets = F.softmax((scores - center) / self.teacher_temperature(), dim=-1)
        totals = all_reduce_sum(F.pad(scores.sum(0), (0, 1), value=len(scores)))
        center.lerp_(totals[:-1] / totals[-1], 1 - self.center_momentum)
        return targets

    @torch.no_grad()
    def targets(self, views: list[Tensor]) -> Tensor:
        teacher = self.teacher
        scores = teacher["prototypes"](
            encode_views(teacher["backbone"], teacher["projector"], views)
        )
        return self.sharpen(scores.flatten(0, 1), self.center).view_as(scores)

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        views = self.views(inputs, 2, or_more=True)
        self.hold_prototypes()
        targets = self.targets(views[:2])
        scores = self.prototypes(encode_views(self.backbone, self.projector, views))
        return {
            "loss": swapped_prediction(targets, scores, self.temperature),
            # Collapse shows here first, as 0 or as the logarithm of the number of prototypes.
            "teacher_entropy": torch.special.entr(targets).sum(-1).mean(),
        }
