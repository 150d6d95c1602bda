"""From WEIGHTS, in any of its forms, to a backbone."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.console import logger, quoted
from selfsup.errors import SelfsupError
from selfsup.models.build import architecture, backbone_spec, build_backbone
from selfsup.storage.checkpoint import is_checkpoint
from selfsup.storage.export import is_native, read_sidecar, sidecar_path
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.storage.seen import Seen
from selfsup.storage.weights import Weights, read_preprocessing, read_weights_file
from selfsup.storage.work_folders import holds_run
from selfsup.weights import hub
from selfsup.weights.detectors import DETECTORS
from selfsup.weights.foreign import assumed, find_backbone, flatten, infer_spec, some, under
from selfsup.weights.history import history_in
from selfsup.weights.layouts import State
from selfsup.weights.repository import WEIGHT_FILES, from_repository, read_state
from selfsup.weights.yolo import from_yolo, pickled_yolo

# What may stand beside a backbone's tensors, under the same prefix, without being part of it.
_HEADS = re.compile(
    r"(model\.)?(fc|heads?|head_dist|classifier|classif|last_linear|pooler|neck|mask_token|masked_embed"
    r"|projector|projection(_head)?|predictor|prediction_head|prototypes|decoder\w*)(\.|$)"
)


def load_backbone(weights: str | Path) -> Backbone:
    """The backbone that `weights` stands for, in eval mode, with `.spec` and `.preprocessing`.

    `weights` is a run folder, a checkpoint (ours or another project's), an exported file, a copy
    of a Hugging Face repository, `timm:NAME`, `hf:OWNER/NAME` or `random:BACKBONE`.
    No file can run code, and torch's random state is left as it was.
    """
    source = weights_name(weights)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = _resolve(source)
        try:
            backbone = build_backbone(architecture(found.spec))
        except (SelfsupError, TypeError, ValueError) as error:
            raise SelfsupError(f"Cannot build the backbone of {source}: {error}") from error
    if found.state is not None:
        load_strictly(backbone, found.state, source)
    backbone.seen_images = found.seen
    if found.preprocessing is not None:
        backbone.preprocessing = found.preprocessing
    if backbone.in_channels != backbone.preprocessing.channels:
        raise SelfsupError(
            f"{source} takes {backbone.in_channels} channels, but does not say on what scale. "
            'State that in a sidecar, as in {"mean": [...], "std": [...], "pixels": {"channels": '
            f'{backbone.in_channels}, "dtype": "uint16", "value_range": [0, 10000]}}}}: see '
            "docs/weights.md."
        )
    return backbone.eval()


def weights_name(weights: str | os.PathLike[str]) -> str:
    if not isinstance(weights, str | os.PathLike):
        raise SelfsupError(
            f"Weights are given as a path, a name or a Run, not as a {type(weights).__name__}."
        )
    return os.fspath(weights)


def load_strictly(backbone: Backbone, state: State, source: str) -> None:
    """Load every tensor of `backbone`. Only heads may be left over."""
    wanted = backbone.state_dict()
    # Frozen and old BatchNorm layers have no counter, and nothing depends on it.
    state = {**{k: v for k, v in wanted.items() if k.endswith("num_batches_tracked")}, **state}
    problems = {
        "Missing": [key for key in wanted if key not in state],
        "Unexpected": [key for key in state if key not in wanted and not _HEADS.match(key)],
        "Wrong shape": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    if any(problems.values()):
        name = backbone.spec.get("name", backbone.spec["type"])
        lines = "".join(f"\n  {what}: {some(keys)}" for what, keys in problems.items() if keys)
        raise SelfsupError(f"The keys of {source} do not match {name}.{lines}")
    backbone.load_state_dict({key: state[key] for key in wanted})


def weights_file(source: str) -> Path | None:
    """The file that WEIGHTS stands for. None for `timm:`, `random:` and a plain module."""
    kind, _, name = source.partition(":")
    if kind == "module":
        return None
    if kind in ("random", "timm", "hf") and not Path(source).exists():
        if not name:
            raise SelfsupError(
                f"'{source}' lacks a name, as in random:resnet18, timm:resnet18.a1_in1k or "
                "hf:facebook/dinov2-small."
            )
        return hub.download(name) if kind == "hf" else None
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise SelfsupError(
            f"No such file or folder: '{source}'. WEIGHTS is a run folder, a weights file, "
            "timm:NAME, hf:OWNER/NAME or random:BACKBONE."
        )
    if path.is_dir() and not holds_run(path) and any(path.glob("*.distcp")):
        raise SelfsupError(
            f"{path} is a torch.distributed checkpoint. Make one file of it, and pass that: "
            f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch "
            f"{quoted(path)} whole.pth"
        )
    if path.is_dir():
        files = [path / name for name in WEIGHT_FILES if (path / name).is_file()]
        path = files[0] if files and not holds_run(path) else resolve_checkpoint(path)
    return path


def _resolve(source: str) -> Weights:
    if (path := weights_file(source)) is None:
        kind, _, name = source.partition(":")
        if kind == "timm":
            return hub.from_timm(name)
        return Weights(backbone_spec(name if kind == "random" else source), None, None)
    if path.name in WEIGHT_FILES and not sidecar_path(path).exists():
        folder = path.absolute().parent
        sidecar = read_sidecar(folder) if sidecar_path(folder).is_file() else {}
        if sidecar.get("architecture") in DETECTORS:
            expects, seen = read_preprocessing(sidecar, path), history_in(None, folder).seen
            return replace(from_repository(path, source), preprocessing=expects, seen=seen)
        if sidecar.get("export_format") == "transformers":  # more exact than config.json
            state = find_backbone(read_state(path), source).state
            found = _described({**sidecar, "preprocessing": sidecar}, state, path)
            return replace(found, seen=history_in(None, folder).seen)
        if path.with_name("config.json").is_file():
            return from_repository(path, source)
    content: Any = (
        read_state(path) if path.name.endswith(".index.json") else read_weights_file(path)
    )
    seen = history_in(content, path).seen
    if is_checkpoint(content, path) and "backbone_seen" in content:  # only its head has learned
        seen = Seen.from_dict(dict(content["backbone_seen"]), path)
    return replace(_from_file(content, path), seen=seen)


def _from_file(content: Any, path: Path) -> Weights:
    if is_checkpoint(content, path):
        state = flatten(content.get("state_dict"))
        result = under(state, f"{content.get('result_key', 'backbone')}.")
        return _described(content.get("model"), result or under(state, "backbone."), path)
    if is_native(content, path):
        return _described(content, flatten(content.get("state_dict")), path)
    state = flatten(content)
    sidecar = read_sidecar(path) if sidecar_path(path).is_file() else {}
    _check_spelling(sidecar, path)
    if (model := pickled_yolo(content)) is not None:
        expects = {"mean": 0, "std": 1, **sidecar}
        return from_yolo(model, path, read_preprocessing(expects, path))
    guess = "" if "mean" in sidecar else " Assuming ImageNet's mean and std."
    spec: Any = sidecar.get("backbone")
    stated: Mapping[str, Any] = {}
    if isinstance(spec, Mapping) and "type" not in spec:  # only corrects what the keys suggest
        spec, stated = None, spec
    if spec and guess:
        logger.info(f"{sidecar_path(path)} states no mean.{guess}")
    if spec and sidecar.get("export_format", "native") in ("native", "timm"):
        # Such a file may hold an architecture that cannot be told from its keys.
        spec = backbone_spec(spec) if isinstance(spec, str) else spec
        for wrapper in ("state_dict.", "module.", "backbone."):
            state = under(state, wrapper) or state
        if isinstance(spec, Mapping) and spec.get("type") == "timm":
            state = {f"model.{k}": v for k, v in (under(state, "model.") or state).items()}
            return _described({"backbone": spec, "preprocessing": sidecar}, state, path)
    try:
        found = find_backbone(state, str(path))
    except SelfsupError:
        if not spec:
            raise
        return _described({"backbone": spec, "preprocessing": sidecar}, state, path)
    if not spec:
        spec = {**infer_spec(found, str(path)), **stated}
        unseen = {key: value for key, value in assumed(spec).items() if key not in stated}
        shape = "".join(f", {k}={v}" for k, v in spec.items() if k not in ("type", *unseen))
        place = f" under '{found.prefix}'" if found.prefix else ""
        if unseen:
            guess += (
                f" Its keys cannot show {json.dumps({'backbone': unseen})}, which is assumed. To "
                f"change that, write it to {sidecar_path(path).name} with the right values."
            )
        logger.info(f"{path}: found {spec['type']}{shape}{place}.{guess}")
    return _described({"backbone": spec, "preprocessing": sidecar or None}, found.state, path)


def _check_spelling(sidecar: Mapping[str, Any], path: Path) -> None:
    """Refuse misspelt keys only: a file with the sidecar's name may belong to another tool."""
    keys = {"backbone", "image_size", "crop_ratio", "mean", "std", "channel_order", "pixels"}
    for key in sidecar.keys() - keys:
        if close := difflib.get_close_matches(key, keys - sidecar.keys(), 1, 0.75):
            raise SelfsupError(f"{sidecar_path(path)} has '{key}'. Did you mean '{close[0]}'?")


def _described(description: Any, state: State, path: Path) -> Weights:
    spec = description.get("backbone") if isinstance(description, Mapping) else None
    if not state or not isinstance(spec, str | Mapping):
        raise SelfsupError(f"{path} holds no backbone.")
    spec = {"type": spec} if isinstance(spec, str) else dict(spec)
    if not isinstance(spec.get("type"), str):
        raise SelfsupError(f"{path} does not name its backbone's type.")
    return Weights(spec, state, read_preprocessing(description.get("preprocessing"), path))
