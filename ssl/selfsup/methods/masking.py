"""Blocks of patches to hide, for the methods that mask a ViT's input.

Every shape here is known on the host, so a step never waits for the device.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from selfsup.backbones.base import TokenBackbone
from selfsup.errors import SelfsupError
from selfsup.models.model import Model
from selfsup.ops.distributed import from_first_process, own_rows, world_size


def require_vit(model: Model) -> None:
    backbone = model.backbone
    if not (isinstance(backbone, TokenBackbone) and backbone.has_tokens):
        name = getattr(backbone, "name", type(backbone).__name__)
        raise SelfsupError(
            f"{type(model).__name__} hides patch tokens, so it needs a ViT, not {name}. Use "
            "--backbone vit_tiny or a ViT's --weights, or a method such as dino or densecl."
        )


def check_range(name: str, pair: tuple[float, float], most: float = math.inf) -> None:
    numbers = isinstance(pair, list | tuple) and all(isinstance(v, int | float) for v in pair)
    if not (numbers and len(pair) == 2 and 0 < pair[0] <= pair[1] < most):
        limit = "" if most == math.inf else f" < {most:g}"
        raise SelfsupError(
            f"model.{name} must be (low, high) with 0 < low <= high{limit}, but is {pair!r}."
        )


def noise(count: int, *shape: int, device: torch.device) -> Tensor:
    """Uniform (count, *shape) numbers for this process's images, however the batch is split."""
    whole = torch.rand(world_size() * count, *shape, device=device)
    return from_first_process(whole)[own_rows(count)]


def block_distances(
    draws: Tensor, area: Tensor | float, aspect: tuple[float, float], grid: tuple[int, int]
) -> Tensor:
    """How far each patch is from the middle of a random rectangle, whose edge is at 1.

    Args:
        draws: (..., 3) uniform numbers, for the rectangles' shapes and places.
        area: Of each rectangle, in patches.
        aspect: Range of height over width.

    Returns:
        (..., rows * columns)
    """
    low, high = aspect
    stretch = (low * (high / low) ** draws[..., 0]).sqrt()
    along = []
    for cells, side, place in (
        (grid[0], area**0.5 * stretch, draws[..., 1]),
        (grid[1], area**0.5 / stretch, draws[..., 2]),
    ):
        half = side.clamp(max=cells) / 2
        middle = half - 0.5 + place * (cells - 2 * half + 1)  # as if whole cells were drawn
        centres = torch.arange(cells, device=draws.device) + 0.5
        along.append((centres - middle[..., None]).abs() / half[..., None])
    return torch.maximum(along[0][..., :, None], along[1][..., None, :]).flatten(-2)
