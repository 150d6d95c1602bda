"""A copy of a Hugging Face repository: timm's or transformers' config, and the weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfsup.backbones import convnext, resnet
from selfsup.console import logger
from selfsup.errors import SelfsupError
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.records import read_json
from selfsup.storage.weights import Weights, read_weights_file
from selfsup.weights.detectors import DETECTORS, own_backbone
from selfsup.weights.foreign import find_backbone, flatten, infer_spec
from selfsup.weights.layouts import State

WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# timm architectures that compute exactly what our own classes do, so that every export works.
_PLAIN_VIT = re.compile(r"vit_(tiny|small|base|large)_patch\d+_(224|384|dinov2)")
_GELU = {"hidden_act": "gelu"}
# For each of transformers' models: its LayerNorm's usual eps, and the settings that change the
# features without showing in the keys.
_KINDS: dict[str, tuple[float, dict[str, Any]]] = {
    "vit": (1e-12, _GELU),
    "vit_mae": (1e-12, _GELU),
    "vit_msn": (1e-6, _GELU),
    "dinov2": (1e-6, _GELU),
    "dinov2_with_registers": (1e-6, _GELU),
    "dinov3_vit": (1e-5, _GELU),
    "convnext": (1e-12, _GELU),
    "dinov3_convnext": (1e-6, _GELU),
    "resnet": (
        0,
        {
            "hidden_act": "relu",
            "downsample_in_first_stage": False,
            "downsample_in_bottleneck": False,
        },
    ),
}


def read_state(file: Path) -> State:
    """The tensors of one of `WEIGHT_FILES`. An index stands for all the shards that it names."""
    if not file.name.endswith(".index.json"):
        return flatten(read_weights_file(file))
    places = read_json(file).get("weight_map")
    if not isinstance(places, dict):
        raise SelfsupError(f"{file} has no weight_map, so it is no index of shards.")
    shards = sorted({file.parent / Path(str(name)).name for name in places.values()})
    return {k: v for shard in shards for k, v in flatten(read_weights_file(shard)).items()}


def from_repository(file: Path, source: str) -> Weights:
    config = read_json(file.with_name("config.json"))
    if "architecture" in config:
        expects, options = config.get("pretrained_cfg", config), config.get("model_args") or {}
        return timm_weights(config["architecture"], options, read_state(file), expects, source)
    kind = config.get("model_type")
    if kind in DETECTORS and (own := own_backbone(config, read_state(file))):
        return Weights(*own, _detector_input(file, config))
    if kind not in _KINDS and kind not in DETECTORS:
        raise SelfsupError(
            f"{source} is a '{kind}' model. selfsup reads timm's models and these of "
            f"transformers: {', '.join([*_KINDS, *DETECTORS])}."
        )
    eps, expected = _KINDS.get(kind, (1e-6, {"dilation": False}))
    for key, value in ({"hidden_act": "silu"} if config.get("use_gated_mlp") else expected).items():
        if config.get(key, expected[key]) != value:
            raise SelfsupError(f"{source} has {key}={config.get(key)}, but selfsup needs {value}.")
    found = find_backbone(read_state(file), source)
    spec, eps = infer_spec(found, source), config.get("layer_norm_eps", eps)
    if found.family == "vit":
        heads = config.get("num_attention_heads", 6 if kind == "dinov3_vit" else 12)
        spec.update(heads=heads, eps=eps, antialias=kind == "dinov2_with_registers")
    if kind == "dinov3_vit":
        spec["rope"] = config.get("rope_theta", 100.0)
    if found.family == "convnext" and eps != 1e-6:
        spec["eps"] = eps
    processor = file.with_name("preprocessor_config.json")
    if kind in DETECTORS:
        return Weights(spec, found.state, _detector_input(file, config))
    if processor.is_file():
        return Weights(spec, found.state, _processed(read_json(processor), config))
    expects = Preprocessing.from_dict({"image_size": _side(config.get("image_size"))})
    logger.info(
        f"{source} has no {processor.name}. Assuming {expects.image_size} px and ImageNet's mean "
        "and std."
    )
    return Weights(spec, found.state, expects)


def timm_weights(
    name: str, options: Mapping[str, Any], state: State, expects: Mapping[str, Any], source: str
) -> Weights:
    preprocessing = Preprocessing.from_dict(
        {
            **expects,
            "image_size": expects.get("input_size", [None])[-1],
            "crop_ratio": expects.get("crop_pct"),
        }
    )
    ours = name in resnet.VARIANTS or name in convnext.VARIANTS or _PLAIN_VIT.fullmatch(name)
    if ours and not options and "fc_norm.weight" not in state:
        found = find_backbone(state, source)
        return Weights(infer_spec(found, source), found.state, preprocessing)
    spec = {**options, "type": "timm", "name": name}
    return Weights(spec, {f"model.{key}": value for key, value in state.items()}, preprocessing)


def _detector_input(file: Path, config: Mapping[str, Any]) -> Preprocessing:
    """A detector's mean and std. Its image size says nothing about what its backbone needs."""
    path = file.with_name("preprocessor_config.json")
    processor = {"do_normalize": config["model_type"] == "detr"}
    read = _processed(processor | (read_json(path) if path.is_file() else {}), config)
    return Preprocessing(mean=read.mean, std=read.std)


def _side(size: Any) -> int | None:
    if isinstance(size, dict):
        return size.get("shortest_edge") or size.get("height")
    return size[0] if isinstance(size, list) else size


def _processed(processor: Mapping[str, Any], config: Mapping[str, Any]) -> Preprocessing:
    """What an image processor does, on our scale of 0 to 1."""
    resized = _side(processor.get("size")) or _side(config.get("image_size"))
    cropped = _side(processor.get("crop_size")) if processor.get("do_center_crop") else resized
    ratio = resized and cropped and cropped / resized
    if processor.get("crop_pct") and (resized or 0) < 384:  # from there on ConvNeXt's crops nothing
        ratio = processor["crop_pct"]
    stated = {"mean": processor.get("image_mean"), "std": processor.get("image_std")}
    if not processor.get("do_normalize", True):
        stated = {"mean": 0, "std": 1}
    read = Preprocessing.from_dict({"image_size": cropped, "crop_ratio": ratio, **stated})
    rescaled = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    top = round(255 * rescaled, 6)
    mean, std = (tuple(value / top for value in values) for values in (read.mean, read.std))
    return replace(read, mean=mean, std=std)
