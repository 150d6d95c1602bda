"""A backbone as a folder for transformers' AutoModel and AutoImageProcessor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.backbones.convnext import VARIANTS, ConvNeXt
from selfsup.backbones.resnet import BLOCKS, ResNet
from selfsup.backbones.vit import ViT
from selfsup.console import logger
from selfsup.storage.atomic import write_json
from selfsup.storage.export import save_state
from selfsup.storage.outputs import final_path
from selfsup.weights import layouts
from selfsup.weights.exporters.classification import Converted, fix_positions, refusal, state_of
from selfsup.weights.layouts import State

_HOLDS = "standard ResNets, ConvNeXts, and ViTs shaped like ViT, DINOv2 or DINOv3"
_CLASSES = {
    "resnet": "ResNetModel",
    "convnext": "ConvNextModel",
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
}


def export_transformers(backbone: Backbone, out: Path) -> Converted:
    """Write the folder `out`. The transformers package is not needed for that."""
    converted = to_transformers(backbone)
    kind, expects = converted.architecture, backbone.preprocessing
    config = {"model_type": kind, "architectures": [_CLASSES[kind]], **converted.arguments}
    save_state(converted.state, out / "model.safetensors")
    write_json(out / "config.json", {**config, "num_channels": backbone.in_channels})
    if not expects.pixels.is_rgb:
        logger.warning(
            f"Image processors take RGB bytes, so none is written for {expects.pixels}"
            f". Scale and normalise images as {final_path(out)}.json says."
        )
        return converted
    side = expects.image_size
    if isinstance(backbone, ViT):  # transformers cuts off what is left of a patch, and we pad it
        side += -side % backbone.patch_size
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": round(side / expects.crop_ratio)},
        "crop_size": {"height": side, "width": side},
        "do_center_crop": True,
        "resample": 2,  # bilinear
        "image_mean": expects.mean,
        "image_std": expects.std,
    }
    if expects.whole_image:
        processor |= {"size": processor["crop_size"], "do_center_crop": False}
    write_json(out / "preprocessor_config.json", processor)
    return converted


def to_transformers(backbone: Backbone) -> Converted:
    state = state_of(backbone)
    config: dict[str, Any] = {"hidden_sizes": backbone.channels}
    if isinstance(backbone, ViT) and isinstance(backbone.fc_norm, torch.nn.Identity):
        return _vit(backbone, state)
    if isinstance(backbone, ConvNeXt):
        config |= {"depths": [3, 3, VARIANTS[backbone.variant][1], 3]}
        state = {k: v.flatten() if k.endswith("layer_scale") else v for k, v in state.items()}
        state = layouts.to_theirs(state, layouts.CONVNEXT_TRANSFORMERS)
        return Converted("convnext", state, {**config, "layer_norm_eps": backbone.eps})
    plain = isinstance(backbone, ResNet) and (backbone.groups, backbone.width_per_group) == (1, 64)
    if plain and isinstance(backbone, ResNet) and backbone.stem == "standard":
        block = "basic" if backbone.depth < 50 else "bottleneck"
        config |= {"depths": BLOCKS[backbone.depth], "layer_type": block}
        return Converted("resnet", layouts.to_theirs(state, layouts.RESNET_TRANSFORMERS), config)
    raise refusal(backbone, "transformers", _HOLDS)


def _vit(vit: ViT, state: State) -> Converted:
    dim, hidden = state["blocks.0.mlp.fc2.weight"].shape
    config: dict[str, Any] = {
        "hidden_size": dim,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": vit.heads,
        "patch_size": vit.patch_size,
        "image_size": vit.side * vit.patch_size,
        "layer_norm_eps": vit.eps,
    }
    if vit.pool == "mean":
        logger.info(
            f"This ViT's feature is last_hidden_state[:, {vit.prefix_tokens}:].mean(1), not "
            "pooler_output."
        )
    layouts.split(state, "attn.qkv", ("attn.query", "attn.key", "attn.value"))
    if vit.rope is None and (vit.resize_offset or vit.antialias != bool(vit.registers)):
        config["image_size"] = fix_positions(vit, state)  # they would be resized in another way
    if not (vit.rope or vit.registers or vit.layer_scale or vit.gated_mlp):
        config["image_size"] = fix_positions(vit, state)  # ViTModel takes only this size
        state = layouts.to_theirs(state, layouts.VIT_TRANSFORMERS)
        # Left out, the pooler would be random. This one passes the class token on.
        state |= {"pooler.dense.weight": torch.eye(dim), "pooler.dense.bias": torch.zeros(dim)}
        config |= {"intermediate_size": hidden, "pooler_act": "linear"}
        return Converted("vit", state, config, {"image_size": config["image_size"]})

    scales = (f"blocks.{i}.ls{n}.gamma" for i in range(len(vit.blocks)) for n in (1, 2))
    state = {key: torch.ones(dim) for key in scales} | state
    changes = {"image_size": config["image_size"], "layer_scale": vit.layer_scale or 1.0}
    if vit.rope or vit.registers:
        config["num_register_tokens"] = vit.registers
    if vit.rope:
        state = {"reg_token": torch.zeros(1, 0, dim), "mask_token": torch.zeros(1, 1, dim)} | state
        if vit.gated_mlp:
            layouts.split(state, "mlp.fc1", ("mlp.gate", "mlp.fc1"))
        config |= {"intermediate_size": hidden, "rope_theta": float(vit.rope), "key_bias": True}
        config |= {
            "use_gated_mlp": vit.gated_mlp,
            "hidden_act": "silu" if vit.gated_mlp else "gelu",
        }
        state = layouts.to_theirs(state, layouts.VIT_DINOV3)
        return Converted("dinov3_vit", state, config, changes)

    # DINOv2's config states the MLP by a whole ratio, of which a gated one gets two thirds.
    ratios = {
        -(-(2 * dim * n // 3) // 8) * 8 if vit.gated_mlp else dim * n: n for n in range(1, 17)
    }
    if hidden not in ratios:
        raise refusal(vit, "transformers", _HOLDS)
    config |= {"mlp_ratio": ratios[hidden], "use_swiglu_ffn": vit.gated_mlp}
    layout = layouts.VIT_DINOV2_GATED if vit.gated_mlp else layouts.VIT_DINOV2
    state = layouts.to_theirs({**state, "mask_token": torch.zeros(1, dim)}, layout)
    return Converted("dinov2_with_registers" if vit.registers else "dinov2", state, config, changes)
