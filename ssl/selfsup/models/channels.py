"""Backbones for images that are not RGB, and RGB weights fitted to them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from selfsup.errors import SelfsupError


def replace_stem(backbone: nn.Module, in_channels: int) -> None:
    """Give the first RGB convolution `in_channels` inputs, at random and of the same strength."""
    convs = (module for module in backbone.modules() if isinstance(module, nn.Conv2d))
    stem = next((conv for conv in convs if (conv.in_channels, conv.groups) == (3, 1)), None)
    if stem is None:
        raise SelfsupError(
            f"{type(backbone).__name__} has no convolution over RGB to adapt to {in_channels} "
            "channels. Give its constructor an in_channels argument."
        )
    scale = stem.weight.detach().std() * math.sqrt(3 / in_channels)
    stem.in_channels = in_channels
    stem.weight = nn.Parameter(
        scale * torch.randn(stem.out_channels, in_channels, *stem.kernel_size)
    )


def fit_channels(state: Mapping[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """`state` of the same network for other images, with its stem fitted to `backbone`'s.

    Added channels start at zero, so the features are at first those of the leading channels.
    The weights of channels that are gone are shared among the rest, so one channel gives the
    features of a grey RGB image.
    """
    fitted = dict(state)
    for key, wanted in backbone.state_dict().items():
        weight = state.get(key)
        if weight is None or weight.ndim != 4 or weight.shape == wanted.shape:
            continue
        had, has = weight.shape[1], wanted.shape[1]
        if has != backbone.in_channels:
            raise SelfsupError(
                f"Cannot fit the weights' {key} to {backbone.in_channels} channels: this network "
                "does not begin with a plain convolution. Use another, or start without --weights."
            )
        if has > had:
            fitted[key] = nn.functional.pad(weight, (0, 0, 0, 0, 0, has - had))
        else:
            fitted[key] = weight[:, :has] + weight[:, has:].sum(1, keepdim=True) / has
    return fitted
