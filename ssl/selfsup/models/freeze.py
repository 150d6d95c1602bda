"""Frozen stages and fixed BatchNorm statistics, with the state-dict keys left as they are."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from selfsup.backbones.base import Backbone, Stage
from selfsup.errors import SelfsupError


class FixedBatchNorm(nn.Module):
    """BatchNorm that always uses its stored statistics.

    It is no subclass of BatchNorm, so `train()` and conversions to SyncBN skip it.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: _BatchNorm) -> None:
        super().__init__()
        self.num_features, self.eps = norm.num_features, norm.eps
        self.weight, self.bias = norm.weight, norm.bias
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        # timm's norm layers carry their dropout and activation as children.
        for name, child in norm.named_children():
            self.add_module(name, child)

    def forward(self, x: Tensor) -> Tensor:
        x = F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )
        for child in self.children():
            x = child(x)
        return x


def checked_thaw(share: object) -> float:
    if not isinstance(share, int | float) or not 0 <= share <= 1:
        raise SelfsupError(f"model.thaw is a share of the run, from 0 to 1, not {share!r}.")
    return share


def freeze(
    backbone: Backbone, frozen_stages: int = 0, norm: str | None = None, norm_eval: bool = False
) -> None:
    """Apply a spec's training keys.

    Args:
        frozen_stages: How many of `backbone.stages()` stop learning. -1: all.
        norm: 'frozen' fixes the statistics, scales and shifts of every BatchNorm.
        norm_eval: Fixes the statistics only.
    """
    if norm not in (None, "bn", "frozen"):
        raise SelfsupError(f"A backbone's norm is 'bn' or 'frozen', not {norm!r}.")
    if not isinstance(frozen_stages, int) or frozen_stages < -1:
        raise SelfsupError(f"frozen_stages is a count, or -1 for all, not {frozen_stages!r}.")
    frozen: Stage = []
    if frozen_stages == -1:
        frozen = [backbone]
    elif frozen_stages:
        stages = backbone.stages()
        if frozen_stages > len(stages):
            raise SelfsupError(
                f"frozen_stages={frozen_stages}, but this backbone has {len(stages)} stages, "
                "counting its stem. Use -1 to freeze all."
            )
        frozen = [part for stage in stages[:frozen_stages] for part in stage]
    for part in frozen:
        part.requires_grad_(False)
    inside_frozen = {m for part in frozen if isinstance(part, nn.Module) for m in part.modules()}
    for parent in list(backbone.modules()):
        for name, child in parent.named_children():
            if not isinstance(child, _BatchNorm) or child.running_mean is None:
                continue
            if norm == "frozen":
                child.requires_grad_(False)
            if norm == "frozen" or norm_eval or child in inside_frozen:
                setattr(parent, name, FixedBatchNorm(child))
