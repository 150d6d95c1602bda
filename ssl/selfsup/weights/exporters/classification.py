"""A backbone's weights in the forms that torchvision and timm load."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.backbones.convnext import ConvNeXt
from selfsup.backbones.resnet import ResNet
from selfsup.backbones.timm_model import TimmModel
from selfsup.backbones.vit import SIZES, ViT
from selfsup.backbones.yolo import Yolo
from selfsup.console import logger
from selfsup.errors import SelfsupError
from selfsup.weights import layouts
from selfsup.weights.layouts import State

_TORCHVISION_VITS = {"vit_base": "vit_b", "vit_large": "vit_l"}


@dataclass
class Converted:
    """`state` loads into the other library's `architecture`, built with `arguments`."""

    architecture: str
    state: State
    arguments: dict[str, Any] = field(default_factory=dict)
    spec_changes: dict[str, Any] = field(default_factory=dict)


def name_of(backbone: Backbone) -> str:
    return backbone.name if isinstance(backbone, TimmModel | Yolo) else backbone.spec["type"]


def state_of(backbone: Backbone) -> State:
    return {key: value.cpu().contiguous() for key, value in backbone.state_dict().items()}


def refusal(backbone: Backbone, format: str, holds: str) -> SelfsupError:
    name = name_of(backbone)
    if isinstance(backbone, TimmModel):
        return SelfsupError(
            f"The {format} format holds {holds}, not timm's {name}. Use --format timm, native "
            "or onnx."
        )
    if isinstance(backbone, Yolo):
        return SelfsupError(f"The {format} format holds no YOLO model. Use --format ultralytics.")
    if isinstance(backbone, ResNet) and backbone.stem == "small":
        name = f"{backbone.variant} with the small stem"
    return SelfsupError(
        f"The {format} format holds {holds}, not {name}. Use --format native or onnx."
    )


def require_three_channels(backbone: Backbone, format: str) -> None:
    if backbone.in_channels != 3:
        raise SelfsupError(
            f"The {format} format takes 3 channels, and these weights {backbone.in_channels}. Use "
            "--format timm, transformers, native or onnx."
        )


def _warn_of_eps(backbone: Backbone, library: str) -> None:
    if isinstance(backbone, ViT | ConvNeXt) and backbone.eps != 1e-6:
        logger.warning(
            f"The LayerNorm here has eps={backbone.eps:g} and {library}'s has 1e-6. For equal "
            f"features, set that eps on {'each' if isinstance(backbone, ViT) else 'the last'} one."
        )


def to_torchvision(backbone: Backbone) -> Converted:
    require_three_channels(backbone, "torchvision")
    _warn_of_eps(backbone, "torchvision")
    state = state_of(backbone)
    if isinstance(backbone, ResNet) and backbone.stem == "standard":
        return Converted(backbone.variant, state)
    if isinstance(backbone, ConvNeXt):
        return Converted(backbone.variant, state)
    if isinstance(backbone, ViT):
        plain = (backbone.pool, backbone.mlp_ratio, backbone.layer_scale) == ("token", 4, None)
        plain &= not (backbone.registers or backbone.rope or backbone.gated_mlp)
        plain &= "norm.weight" in state
        for ours, theirs in _TORCHVISION_VITS.items():
            if plain and _size(backbone) == SIZES[ours] and backbone.patch_size in (16, 32):
                # torchvision does not interpolate positions.
                size = fix_positions(backbone, state)
                return Converted(
                    f"{theirs}_{backbone.patch_size}",
                    layouts.to_theirs(state, layouts.VIT_TORCHVISION),
                    {"image_size": size},
                    {"image_size": size},
                )
    raise refusal(
        backbone, "torchvision", "standard ResNets, ResNeXts, ConvNeXts and plain ViT-B and ViT-L"
    )


def to_timm(backbone: Backbone) -> Converted:
    _warn_of_eps(backbone, "timm")
    state, headless = state_of(backbone), {"num_classes": 0}
    if backbone.in_channels != 3:
        headless["in_chans"] = backbone.in_channels
    if isinstance(backbone, TimmModel):
        state = {key.removeprefix("model."): value for key, value in state.items()}
        return Converted(backbone.name, state, backbone.options)
    if isinstance(backbone, ResNet) and backbone.stem == "standard":
        return Converted(backbone.variant, state, headless)
    if isinstance(backbone, ConvNeXt):
        state = {k: v.flatten() if k.endswith("layer_scale") else v for k, v in state.items()}
        state = layouts.to_theirs(state, layouts.CONVNEXT_TIMM)
        return Converted(backbone.variant, state, headless)
    if isinstance(backbone, ViT):
        return _timm_vit(backbone, state, headless)
    raise refusal(backbone, "timm", "standard ResNets, ResNeXts, ConvNeXts, ViTs and timm's models")


def _timm_vit(vit: ViT, state: State, arguments: dict[str, Any]) -> Converted:
    if vit.rope:
        raise SelfsupError(
            "A ViT with rotary positions exports with --format transformers, native or onnx. For "
            "timm, start from its own weights, such as timm:vit_small_patch16_dinov3."
        )
    dim, depth, heads = _size(vit)
    # With timm's way of interpolating, the stored table gives the same features at any size.
    as_timm = vit.antialias and not vit.resize_offset
    size = vit.side * vit.patch_size if as_timm else fix_positions(vit, state)
    name = min(SIZES, key=lambda known: abs(SIZES[known][0] - dim))
    values = {
        "embed_dim": dim,
        "depth": depth,
        "num_heads": heads,
        "patch_size": vit.patch_size,
        "img_size": size,
        "mlp_ratio": vit.mlp_ratio,
        "init_values": vit.layer_scale,
    }
    architecture, usual = f"{name}_patch16_224", dict(zip(values, (*SIZES[name], 16, 224, 4, None)))
    if vit.gated_mlp:  # timm counts gates and values, and rounds down
        architecture, usual = "vit_giant_patch14_dinov2", {}
        values["init_values"] = vit.layer_scale or 0  # None would leave it at this model's own
        values["mlp_ratio"] = (len(state["blocks.0.mlp.fc1.weight"]) + 0.5) / dim
    arguments = {**arguments, "dynamic_img_size": True, "dynamic_img_pad": True}
    arguments |= {key: value for key, value in values.items() if value != usual.get(key, ...)}
    if vit.pool == "mean" or "fc_norm.weight" in state:
        pool = "avg" if vit.pool == "mean" else "token"
        arguments |= {"global_pool": pool, "fc_norm": "fc_norm.weight" in state}
    if vit.registers:  # timm gives a position to all of the prefix or to none of it
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:].clone()
        arguments |= {"reg_tokens": vit.registers, "no_embed_class": True}
    return Converted(architecture, state, arguments, {"image_size": size})


def _size(vit: ViT) -> tuple[int, int, int]:
    return vit.out_features, len(vit.blocks), vit.heads


@torch.no_grad()
def fix_positions(vit: ViT, state: State) -> int:
    """Put the position table for the training size into `state`, and return that size."""
    side = -(-vit.preprocessing.image_size // vit.patch_size)
    state["pos_embed"] = vit.positions((side, side))
    return side * vit.patch_size
