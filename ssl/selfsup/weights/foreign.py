"""Finding the backbone in another project's checkpoint, and telling its architecture."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.backbones import convnext, resnet, vit
from selfsup.errors import SelfsupError
from selfsup.weights import layouts
from selfsup.weights.layouts import Layout, State

# A backbone starts wherever both keys stand under one prefix: its stem, and one inside a block.
_SIGNATURES: list[tuple[str, Layout, str, str]] = [
    ("resnet", [], "conv1.weight", "layer1.0.conv1.weight"),
    ("resnet", layouts.RESNET_SEQUENTIAL, "0.weight", "4.0.conv1.weight"),
    ("resnet", layouts.RESNET_DETECTRON2, "stem.conv1.weight", "res2.0.conv1.weight"),
    (
        "resnet",
        layouts.RESNET_TRANSFORMERS,
        "embedder.embedder.convolution.weight",
        "encoder.stages.0.layers.0.layer.0.convolution.weight",
    ),
    ("vit", layouts.VIT_AUTHORS, "patch_embed.proj.weight", "blocks.0.attn.qkv.weight"),
    ("vit", layouts.VIT_TORCHVISION, "conv_proj.weight", "encoder.pos_embedding"),
    ("vit", layouts.VIT_OPENMMLAB, "patch_embed.projection.weight", "layers.0.ln1.weight"),
    (
        "vit",
        layouts.VIT_TRANSFORMERS + layouts.VIT_DINOV2_GATED,
        "embeddings.patch_embeddings.projection.weight",
        "embeddings.position_embeddings",
    ),
    ("vit", layouts.VIT_DINOV3, "embeddings.patch_embeddings.weight", "embeddings.cls_token"),
    ("convnext", [], "features.0.0.weight", "features.1.0.layer_scale"),
    ("convnext", layouts.CONVNEXT_TIMM, "stem.0.weight", "stages.0.blocks.0.gamma"),
    (
        "convnext",
        layouts.CONVNEXT_TRANSFORMERS,
        "embeddings.patch_embeddings.weight",
        "encoder.stages.0.layers.0.layer_scale_parameter",
    ),
    (
        "convnext",
        layouts.CONVNEXT_DINOV3,
        "stages.0.downsample_layers.0.weight",
        "stages.0.layers.0.gamma",
    ),
]
_STEMS = {"resnet": "conv1", "vit": "patch_embed.proj", "convnext": "features.0.0"}
# DINO is evaluated by its teacher; MoCo and BYOL by the encoder that gets gradients.
_SECOND_COPY = re.compile(r"momentum|target|student|encoder_k|(^|[._])(key|ema)[._]")


@dataclass
class FoundBackbone:
    family: str
    prefix: str
    state: State  # under our names, possibly with heads
    layout: Layout
    is_moco_v3: bool = False
    is_solo_learn: bool = False


def flatten(content: Any, prefix: str = "", depth: int = 6) -> State:
    """Every tensor in nested dicts, under its dotted path, without `torch.compile`'s wrapper."""
    if isinstance(content, Tensor):
        return {prefix[:-1].replace("_orig_mod.", ""): content}
    state: State = {}
    if isinstance(content, Mapping) and depth:
        for key, value in content.items():
            if isinstance(key, str):
                state.update(flatten(value, f"{prefix}{key}.", depth - 1))
    return state


def under(state: Mapping[str, Tensor], prefix: str) -> State:
    return {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}


def some(keys: Any, limit: int = 8) -> str:
    keys = list(keys)
    return ", ".join(keys[:limit]) + (f" and {len(keys) - limit} more" if keys[limit:] else "")


def find_backbone(state: State, source: str) -> FoundBackbone:
    """The one backbone in `state`, or the copy that its method is evaluated by."""
    state = {
        re.sub(r"\bblocks\.\d+\.(?=\d+\.(norm|attn|ls|mlp))", "blocks.", k): v
        for k, v in state.items()
    }
    if any(key.endswith("rope_embed.periods") for key in state):
        raise SelfsupError(
            f"{source} is in the layout of DINOv3's own code. Use its conversion for transformers "
            "or timm, such as hf:facebook/dinov3-vits16-pretrain-lvd1689m."
        )
    found = []
    for family, layout, *marks in _SIGNATURES:
        for key in state:
            prefix = key.removesuffix(marks[0])
            if prefix == key or prefix[-1:] not in ("", ".") or prefix + marks[1] not in state:
                continue
            # A detector trained in detectron2 usually strides in its 1x1 convolutions and reads
            # BGR, which its keys do not show. Converted backbones have no such prefix.
            if layout is not layouts.RESNET_DETECTRON2 or prefix in ("", "model."):
                ours = layouts.to_ours(under(state, prefix), layout)
                found.append(FoundBackbone(family, prefix, ours, layout))
    if not state:
        raise SelfsupError(
            f"{source} holds no backbone, nor any state dict. If it is a pickled model, save its "
            "state_dict() with torch.save and pass that file."
        )
    if not found:
        raise SelfsupError(
            f"{source} holds no backbone that selfsup can recognise (a ResNet, ViT or ConvNeXt "
            f"state dict). Its tensors: {some(state, 5)}. For another architecture, "
            "name it in a sidecar: see docs/weights.md."
        )
    found.sort(key=lambda one: len(one.prefix))
    first = [one for one in found if not _SECOND_COPY.search(one.prefix)] or found
    # lightly calls BYOL's target network `teacher_`. Only beside a student is it the result.
    if not any("student" in one.prefix for one in found):
        first = [one for one in first if "teacher_" not in one.prefix] or first
    best, *others = first
    best.is_moco_v3 = any(
        re.search(r"base_encoder\.|momentum_encoder\.module\.0\.", key) for key in state
    )
    best.is_solo_learn = {"state_dict.backbone.conv1.weight", "state_dict.classifier.weight"} <= {
        *state
    }
    stem = f"{_STEMS[best.family]}.weight"
    for other in others:
        if stem not in other.state or not torch.equal(best.state[stem], other.state[stem]):
            raise SelfsupError(
                f"{source} holds different backbones under '{best.prefix}' and '{other.prefix}'. "
                "Save the one you want alone with torch.save and pass that file."
            )
    _convert_tensors(best.state)
    return best


def _convert_tensors(state: State) -> None:
    layouts.join(state, ("attn.query", "attn.key", "attn.value"), "attn.qkv")
    layouts.join(state, ("mlp.gate", "mlp.fc1"), "mlp.fc1")
    for key in state:
        if key.endswith(".layer_scale"):
            state[key] = state[key].reshape(-1, 1, 1)
    if "reg_token" in state and not state["reg_token"].numel():
        del state["reg_token"]
    table = state.get("pos_embed")
    if table is not None and table.ndim == 3 and math.isqrt(table.shape[1]) ** 2 == table.shape[1]:
        state["pos_embed"] = F.pad(table, (0, 0, 1, 0))  # as in DeiT III: none for the class token


def infer_spec(found: FoundBackbone, source: str) -> dict[str, Any]:
    """The spec that the tensors' names and shapes point to. Loading then checks every key."""
    try:
        spec = {"resnet": _resnet, "vit": _vit, "convnext": _convnext}[found.family](found)
        channels = found.state[f"{_STEMS[found.family]}.weight"].shape[1]
        return spec if channels == 3 else {**spec, "in_channels": channels}
    except KeyError as error:
        problem = f"it lacks {found.prefix}{error.args[0]}"
    except (ValueError, IndexError, ZeroDivisionError) as error:
        problem = str(error)
    raise SelfsupError(f"{source} looks like a {found.family}, but {problem}.")


def _count(state: State, prefix: str) -> int:
    """How many numbered blocks there are, judging by the highest number."""
    numbers = [key.partition(".")[0] for key in under(state, prefix)]
    return 1 + max(
        (int(number) for number in numbers if re.fullmatch(r"\d{1,3}", number)), default=-1
    )


def _resnet(found: FoundBackbone) -> dict[str, Any]:
    state = found.state
    blocks = [_count(state, f"layer{n}.") for n in range(1, 5)]
    bottleneck = any(key.startswith("layer1.") and ".conv3." in key for key in state)
    width, per_group = state["layer1.0.conv2.weight"].shape[:2]

    def distance(name: str) -> tuple[bool, bool, int]:
        depth, groups, group_width = resnet.VARIANTS[name]
        return (
            (depth >= 50) != bottleneck,
            (groups * group_width, group_width) != (width, per_group),
            sum(abs(a - b) for a, b in zip(resnet.BLOCKS[depth], blocks)),
        )

    spec: dict[str, Any] = {"type": min(resnet.VARIANTS, key=distance)}
    if state["conv1.weight"].shape[-1] == 3:
        spec |= {"stem": "small", "stem_padding": 2} if found.is_solo_learn else {"stem": "small"}
    return spec


def _convnext(found: FoundBackbone) -> dict[str, Any]:
    width, blocks = len(found.state["features.0.0.weight"]), _count(found.state, "features.5.")
    sizes = convnext.VARIANTS
    return {"type": min(sizes, key=lambda n: (abs(sizes[n][0] - width), abs(sizes[n][1] - blocks)))}


def _vit(found: FoundBackbone) -> dict[str, Any]:
    state = found.state
    dim, _, patch, _ = state["patch_embed.proj.weight"].shape
    rotary = found.layout is layouts.VIT_DINOV3
    patches = (224 // patch) ** 2 if rotary else state["pos_embed"].shape[1] - 1
    hidden = state["blocks.0.mlp.fc2.weight"].shape[1]
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        raise ValueError(f"its {patches + 1} positions are not a class token and a square grid")
    # Shapes do not show the number of heads. Nearly all have 64 channels; MoCo v3's ViT-S has 32.
    heads = {1280: 16}.get(dim, max(dim // 64, 1))
    if dim == 384 and found.is_moco_v3:
        heads = 12
    name = min(vit.SIZES, key=lambda size: abs(vit.SIZES[size][0] - dim))
    values = {
        "dim": dim,
        "depth": _count(state, "blocks."),
        "heads": heads,
        "patch_size": patch,
        "image_size": patch * math.isqrt(patches),
        "mlp_ratio": hidden / dim,
    }
    usual = dict(zip(values, (*vit.SIZES[name], 16, 224, 4)))
    spec = {"type": name, **{key: value for key, value in values.items() if value != usual[key]}}
    if "blocks.0.ls1.gamma" in state:
        spec["layer_scale"] = 1.0
    if len(state["blocks.0.mlp.fc1.weight"]) == 2 * hidden:
        spec["gated_mlp"] = True
    if "reg_token" in state:
        spec["registers"] = state["reg_token"].shape[1]
    if "fc_norm.weight" in state:
        spec |= {"fc_norm": True, "pool": "mean"}
    if rotary:
        spec |= {"rope": 100.0, "eps": 1e-5}
    elif "reg_token" not in state:  # with registers, DINOv2 resizes its positions as timm does
        of_dinov2 = "layer_scale" in spec and "mask_token" in state
        if found.layout is layouts.VIT_AUTHORS and (
            of_dinov2 or found.prefix.startswith("teacher.")
        ):
            spec |= {"antialias": False, "resize_offset": 0.1}
        elif of_dinov2:
            spec["antialias"] = False
    return spec


def assumed(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of an inferred `spec` that change the features and that no tensor shows."""
    usual: dict[str, Any] = {"stem_padding": 1} if "stem" in spec else {}
    if spec["type"] in vit.SIZES:
        usual = {"heads": vit.SIZES[spec["type"]][2], "pool": "token", "eps": 1e-6}
        usual |= {"rope": None} if "rope" in spec else {"antialias": True, "resize_offset": 0}
    return {key: spec.get(key, value) for key, value in usual.items()}
