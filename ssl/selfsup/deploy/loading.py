"""Opening WEIGHTS or an ONNX file for inference."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from selfsup.console import warn_once
from selfsup.data.dataset import BOXES, Dataset
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.data.splits import held_out_split
from selfsup.deploy.onnx_model import OnnxModel
from selfsup.errors import SelfsupError
from selfsup.models.input_scale import fitted, keeps_format
from selfsup.ops.device import pick_device
from selfsup.registry import MODELS
from selfsup.storage.checkpoint import is_checkpoint
from selfsup.storage.file_kinds import is_onnx
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.storage.weights import read_weights_file
from selfsup.tasks.base import task_of
from selfsup.tasks.loaded import LoadedModel
from selfsup.weights.load import load_backbone
from selfsup.weights.whole_model import load_model


def open_model(
    weights: str | Path, device: str | None = None, image_size: int | None = None
) -> LoadedModel:
    """The whole model in a run folder, a checkpoint or an ONNX file."""
    if image_size is not None and image_size < 1:
        raise SelfsupError(f"--image-size must be positive, not {image_size}.")
    if is_onnx(weights):
        return OnnxModel(weights, device=device, image_size=image_size)
    model = load_model(weights).to(pick_device(device))
    return task_of(model).load(model, image_size, str(weights))


def open_for(
    weights: str | Path, data: DataSettings, device: str | None, image_size: int | None
) -> LoadedModel:
    """`open_model`, made ready for the images of `data`."""
    model = open_model(weights, device, image_size)
    model.data = dataclasses.replace(data, pixels=model.preprocessing.pixels)
    try:
        images = _images_to_fit(model, data)
    except SelfsupError:  # the task may read more kinds of source, and else says what is wrong
        if data.channels is not None or data.value_range is not None:
            raise
        return model
    model.use(fitted(model.preprocessing, images, data))
    return model


def _images_to_fit(model: LoadedModel, data: DataSettings) -> ImageSet:
    """Every image, or only the held-out ones if the format cannot change: COCO's train is slow."""
    dataset = data.source
    is_boxes = isinstance(dataset, Dataset) and dataset.targets == BOXES
    if is_boxes and keeps_format(model.preprocessing, data) and (name := held_out_split(dataset)):
        return dataset.splits[name]
    return model.open(dataset)


def load_deployed(weights: str | Path, backbone_only: bool = False) -> Any:
    """What `weights` deploys, in eval mode: the whole model if its task has a head."""
    path = Path(weights).expanduser()
    if path.is_dir() and any(path.glob("*.pth")):
        weights = path = resolve_checkpoint(path)
    if path.is_file() and not backbone_only and _has_head(path):
        return load_model(path)
    return load_backbone(weights)


def _has_head(path: Path) -> bool:
    content = read_weights_file(path)
    if not is_checkpoint(content, path) or not isinstance(content.get("model"), dict):
        return False
    name = content["model"].get("type")
    if name not in MODELS.names():
        warn_once(f"Only the backbone is used, since '{name}' is unknown without --import.")
        return False
    return task_of(content["model"]).has_head
