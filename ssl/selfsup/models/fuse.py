"""A faster copy of a model, for inference only."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from selfsup.backbones.small_maps import SmallMapConv2d
from selfsup.models.freeze import FixedBatchNorm

M = TypeVar("M", bound=nn.Module)

_NUMBERED = [("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")]
# Attribute names do not show the order of calls (pre-activation blocks also have conv1 and bn1),
# so only modules known to feed a convolution straight into a norm are folded.
_KNOWN_PAIRS = {
    "selfsup.backbones.resnet.ResNet": _NUMBERED,
    "torchvision.models.resnet.BasicBlock": _NUMBERED,
    "torchvision.models.resnet.Bottleneck": _NUMBERED,
    "timm.models.resnet.BasicBlock": _NUMBERED,
    "timm.models.resnet.Bottleneck": _NUMBERED,
    "timm.layers.conv_bn_act.ConvNormAct": [("conv", "bn")],
}


def for_inference(module: M) -> M:
    """An eval-mode, channels-last copy of `module` with BatchNorm folded into convolutions.

    Its weights must not be changed afterwards.
    """
    module = copy.deepcopy(module).eval().requires_grad_(False)
    uses = [id(child) for _, child in module.named_modules(remove_duplicate=False)]
    for parent in list(module.modules()):
        for first, second in list(_pairs(parent)):
            conv, norm = getattr(parent, first, None), getattr(parent, second, None)
            plain = type(conv) in (nn.Conv2d, SmallMapConv2d)
            if plain and _has_statistics(norm) and uses.count(id(conv)) == 1:
                setattr(parent, second, _fold(conv, norm))
    for small in (each for each in module.modules() if isinstance(each, SmallMapConv2d)):
        small.matrices = {}
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return module


def _pairs(parent: Any) -> Iterator[tuple[str, str]]:
    kind = type(parent)
    path = f"{kind.__module__}.{kind.__name__}"
    if kind.forward is nn.Sequential.forward:
        yield from pairwise(parent._modules)
    elif path == "mmcv.cnn.bricks.conv_module.ConvModule":
        if parent.with_norm and tuple(parent.order[:2]) == ("conv", "norm"):
            yield "conv", parent.norm_name
    else:
        yield from _KNOWN_PAIRS.get(path, ())


def _has_statistics(norm: Any) -> bool:
    return isinstance(norm, _BatchNorm | FixedBatchNorm) and norm.running_mean is not None


def _fold(conv: Any, norm: Any) -> nn.Module:
    """Move `norm` into `conv`, and return what remains of it: timm's activation, or nothing."""
    scale = (norm.running_var.float() + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    conv.weight.copy_(conv.weight * scale.view(-1, 1, 1, 1))
    conv.bias = nn.Parameter(bias.to(conv.weight.dtype), requires_grad=False)
    return nn.Sequential(*norm.children()).eval()
