"""From a name or a spec to a backbone."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.backbones.timm_model import is_timm_model, timm_names
from selfsup.backbones.vit import ViT
from selfsup.backbones.yolo import yolo_spec
from selfsup.errors import SelfsupError, suggest
from selfsup.models.channels import fit_channels, replace_stem
from selfsup.models.freeze import freeze
from selfsup.models.plain import PREFIX, unknown_module
from selfsup.registry import BACKBONES, argument_names
from selfsup.storage.checkpoint import plain

# Keys that any spec may hold. They change how a backbone trains, never its state-dict keys.
TRAINING_KEYS = ("frozen_stages", "norm", "norm_eval")
# Types that stand for another library's models, and need a `name`.
FAMILIES = ("timm", "ultralytics", "transformers")


def backbone_spec(name: str) -> dict[str, Any]:
    """The spec for a registered name, `FAMILY:NAME`, or a name of timm's."""
    if name.startswith(("timm:", "transformers:")):
        return dict(zip(("type", "name"), name.split(":", 1)))
    if name.startswith("ultralytics:"):
        return yolo_spec(name.removeprefix("ultralytics:"))
    if name in FAMILIES:
        raise SelfsupError(f"'{name}' lacks a name, as in timm:resnet18 or ultralytics:yolo11n.")
    ours = [known for known in BACKBONES.names() if known not in FAMILIES]
    if name.removeprefix("selfsup.") in ours:
        return {"type": name}
    if name.startswith(PREFIX):
        raise unknown_module(name)
    if is_timm_model(name):
        return {"type": "timm", "name": name}
    near = difflib.get_close_matches(name, ours) or difflib.get_close_matches(name, timm_names())
    raise SelfsupError(
        f"Unknown backbone '{name}'. {suggest(name, near or ours)} timm's models are named "
        "timm:NAME. For a type of your own, add --import FILE."
    )


def full_spec(spec: Mapping[str, Any] | str) -> dict[str, Any]:
    """A copy of `spec` as a dict, with a type such as `timm:NAME` split into its keys."""
    if isinstance(spec, str):
        spec = {"type": spec}
    if not isinstance(spec, Mapping) or "type" not in spec:
        raise SelfsupError(f"A backbone needs a name or dict(type=...), but got {spec!r}.")
    spec = copy.deepcopy(dict(spec))
    if isinstance(spec["type"], str) and spec["type"] not in FAMILIES:
        spec.update(backbone_spec(spec["type"]))
    return spec


def build_backbone(spec: Mapping[str, Any] | str) -> Backbone:
    """A freshly initialised backbone, with `spec` recorded on it."""
    spec = full_spec(spec)
    in_channels = spec.get("in_channels", 3)
    if type(in_channels) is not int or in_channels < 1:
        raise SelfsupError(f"A backbone's in_channels is a count, not {in_channels!r}.")
    sizes_own_stem = spec["type"] == "timm" or "in_channels" in (_arguments(spec) or ())
    left_out = TRAINING_KEYS if sizes_own_stem else (*TRAINING_KEYS, "in_channels")
    backbone = BACKBONES.build({k: v for k, v in spec.items() if k not in left_out})
    if not isinstance(backbone, Backbone):
        raise SelfsupError(f"Backbone '{spec['type']}' must subclass selfsup.Backbone.")
    if "in_channels" in spec:
        if in_channels != 3 and not sizes_own_stem:
            replace_stem(backbone, in_channels)
        backbone.in_channels = in_channels
    freeze(backbone, **{key: spec[key] for key in TRAINING_KEYS if spec.get(key) is not None})
    if not isinstance(spec["type"], str):
        spec["type"] = getattr(spec["type"], "__name__", spec["type"])
    backbone.spec = plain(spec)
    return backbone


def with_channels(backbone: Backbone, in_channels: int) -> Backbone:
    """`backbone`, or a copy of it for images of `in_channels`. See `fit_channels`."""
    if in_channels == backbone.in_channels:
        return backbone
    with torch.random.fork_rng(devices=[]):
        other = build_backbone({**backbone.spec, "in_channels": in_channels})
    other.load_state_dict(fit_channels(backbone.state_dict(), other))
    other.preprocessing, other.seen_images = backbone.preprocessing, backbone.seen_images
    return other.train(backbone.training)


def is_vit(spec: Mapping[str, Any]) -> bool:
    """Whether `spec` names a ViT whose `patch_size` and `image_size` may follow the data."""
    factory, takes = BACKBONES.lookup(spec["type"]), _arguments(spec)
    kind = getattr(factory, "func", factory)
    subclass = isinstance(kind, type) and issubclass(kind, ViT)
    if takes is None:  # passes its keywords on
        return subclass or str(spec["type"]).startswith("vit_")
    sized = takes >= {"patch_size", "image_size"}
    return sized and (subclass or str(spec["type"]).startswith("vit"))


def _arguments(spec: Mapping[str, Any]) -> set[str] | None:
    return argument_names(BACKBONES.lookup(spec["type"]))


def architecture(spec: Mapping[str, Any]) -> dict[str, Any]:
    """`spec` without the keys that only concern training."""
    left_out = (*TRAINING_KEYS, "token_drop", "drop_path")
    return {key: value for key, value in spec.items() if key not in left_out}
