"""A run of the `detr` recipe as a folder for transformers' AutoModelForObjectDetection."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.backbones.resnet import ResNet
from selfsup.backbones.transformers_model import TransformersModel, make_config
from selfsup.console import logger
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import write_json
from selfsup.weights.detectors import build_network, detector_config, quietly, strides_of
from selfsup.weights.exporters.classification import Converted, name_of, state_of
from selfsup.weights.exporters.transformers import to_transformers
from selfsup.weights.foreign import under
from selfsup.weights.heads import read_head
from selfsup.weights.layouts import State


def export_detector(weights: str, backbone: Backbone, out: Path) -> Converted:
    """Write the folder `out`, through transformers itself."""
    head = read_head(weights)
    assert head is not None
    values, expects = head.config, backbone.preprocessing
    config, state = _backbone(backbone, strides_of(values) or backbone.strides[-1:])
    with torch.random.fork_rng(devices=[]):
        network = build_network(detector_config(values, head.model["classes"], config))
    state = {f"model.backbone.model.{key}": value for key, value in state.items()}
    network.load_state_dict(state | under(head.state, "network."))
    with quietly():
        network.save_pretrained(out)
    if expects.pixels.is_rgb:
        processor = _processor(values["model_type"], expects.image_size)
        scale = {"do_normalize": True, "image_mean": expects.mean, "image_std": expects.std}
        write_json(out / "preprocessor_config.json", processor | scale)
    else:
        logger.warning(
            f"Image processors take RGB bytes, so none is written for {expects.pixels}. Scale and "
            f"normalise images as {out.name}.json says."
        )
    return Converted(values["model_type"], {})


def _backbone(backbone: Backbone, strides: tuple[int, ...]) -> tuple[Any, State]:
    """transformers' config and tensors for the maps at `strides`."""
    if not isinstance(backbone, ResNet | TransformersModel) or {*strides} - {*backbone.strides}:
        raise SelfsupError(
            f"transformers cannot hold this detector over {name_of(backbone)}, only over a "
            "standard ResNet or its own backbones. Export it to ONNX: name a file OUT.onnx."
        )
    if isinstance(backbone, TransformersModel):
        kind, values = backbone.config.model_type, backbone.config.to_dict()
        state = under(state_of(backbone), "model.")
    else:
        converted = to_transformers(backbone)
        kind, values, state = converted.architecture, converted.arguments, converted.state
    lists = {key: list(value) for key, value in values.items() if isinstance(value, tuple)}
    stages = [1 + backbone.strides.index(stride) for stride in strides]
    config = make_config(
        kind, values | lists, num_channels=backbone.in_channels, out_indices=stages
    )
    return config, state


def _processor(kind: str, side: int) -> dict[str, Any]:
    if kind == "detr":
        size = {"shortest_edge": side, "longest_edge": side}
        return {"image_processor_type": "DetrImageProcessor", "size": size}
    # Their post-processing knows no padding, so images are stretched as for the published models.
    side += -side % 32
    return {"image_processor_type": "RTDetrImageProcessor", "size": {"height": side, "width": side}}
