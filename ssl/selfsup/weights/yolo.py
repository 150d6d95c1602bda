"""Ultralytics' .pt files, in and out. They hold a pickled model, which is read but never run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.backbones.yolo import Yolo, build_whole, stored_state, task_of
from selfsup.console import logger
from selfsup.errors import SelfsupError
from selfsup.storage.checkpoint import plain, save_tensors
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.weights import Weights
from selfsup.storage.weights_stand_ins import class_of


def pickled_yolo(content: Any) -> Any:
    """The stand-in for the model that Ultralytics would run, if `content` has one."""
    models = map(content.get, ("ema", "model")) if isinstance(content, Mapping) else ()
    return next((model for model in models if hasattr(model, "yaml")), None)


def _walk(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def from_yolo(model: Any, path: Path, preprocessing: Preprocessing | None) -> Weights:
    if not class_of(model).startswith("ultralytics."):
        raise SelfsupError(
            f"{path} is a model of the YOLOv5 repository or a fork of it. selfsup reads those of "
            "the ultralytics package, such as yolov5nu.pt."
        )
    try:
        layout, modules = plain(model.yaml), dict(_walk(model))
        state = {
            prefix + name: value.detach()
            for prefix, module in modules.items()
            for name, value in (*module._parameters.items(), *module._buffers.items())
            if value is not None and name not in module._non_persistent_buffers_set
        }
        names = getattr(model, "names", {})
        classes = [str(name) for name in (names.values() if isinstance(names, dict) else names)]
        channels = next(value for value in state.values() if value.ndim == 4).shape[1]
        _compare_layers(modules, build_whole(layout, channels), len(layout["backbone"]))
    except SelfsupError as error:
        raise SelfsupError(f"{path} is an Ultralytics checkpoint. {error}") from error
    except (AttributeError, TypeError, LookupError, StopIteration, RecursionError) as error:
        raise SelfsupError(f"{path} is a damaged Ultralytics checkpoint.") from error
    name = Path(str(layout.get("yaml_file") or path)).stem
    spec = {"type": "ultralytics", "name": name, "layout": layout, "classes": classes}
    head = len(layout["backbone"]) + len(layout["head"]) - 1
    if (scores := state.get(f"model.{head}.cv3.0.2.weight")) is not None:
        spec["class_width"] = scores.shape[1]
    if channels != 3:
        spec["in_channels"] = channels
    return Weights(spec, stored_state(state, layout), preprocessing)


def _compare_layers(saved: Mapping[str, Any], built: Any, depth: int) -> None:
    """Compare the layers' types, since a state dict does not show a changed activation."""
    for prefix, layer in _walk(built.model[:depth], "model."):
        had = class_of(saved.get(prefix)).rpartition(".")[2] or "nothing"
        if not layer._modules and had != type(layer).__name__:
            raise SelfsupError(
                f"It has {had} at {prefix[:-1]}, where the installed Ultralytics builds "
                f"{type(layer).__name__}. Use a model that was not fused or edited, with the "
                "release that wrote it."
            )


@torch.no_grad()
def export_ultralytics(backbone: Backbone, out: Path) -> Preprocessing:
    """Write the whole model, and return the input that it then takes: pixels from 0 to 1."""
    if not isinstance(backbone, Yolo):
        raise SelfsupError(
            "The ultralytics format holds YOLO models only. Teach one with these weights: "
            "selfsup train distill --teacher WEIGHTS --backbone ultralytics:yolo11n --data DIR"
        )
    if out.suffix != ".pt":
        raise SelfsupError(f"Ultralytics opens only .pt files. Name the file {out.stem}.pt.")
    model = build_whole(backbone.layout, backbone.in_channels, backbone.class_width).eval()
    model.load_state_dict(backbone.whole_state())
    if backbone.classes:
        model.names = dict(enumerate(backbone.classes))
    given, count = backbone.preprocessing, backbone.in_channels
    if any(given.mean) or set(given.std) != {1}:
        stem = next(layer for layer in model.modules() if hasattr(layer, "bn"))
        mean, std = (torch.tensor(one).view(1, -1, 1, 1) for one in (given.mean, given.std))
        stem.bn.running_mean += (stem.conv.weight.div_(std) * mean).sum((1, 2, 3))
        logger.warning(
            "Ultralytics does not normalise images, so the mean and std were moved into the first "
            "layer. Features differ near the top and left edges, where its padding is now black."
        )
    model.task = task_of(backbone.layout)[0]
    save_tensors({"model": model, "epoch": -1, "train_args": {"task": model.task}}, out)
    return Preprocessing.from_dict({**given.to_dict(), "mean": [0] * count, "std": [1] * count})
