"""Exponential moving averages of weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from selfsup.ops.shards import local


@torch.no_grad()
def update_average(averages: Sequence[Tensor], values: Sequence[Tensor], momentum: float) -> None:
    """average = momentum * average + (1 - momentum) * value, in place, for float tensors."""
    if averages:
        torch._foreach_lerp_(list(map(local, averages)), list(map(local, values)), 1 - momentum)


def cosine_ramp(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from `start` at progress 0 to `end` at progress 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
