"""Any WEIGHTS as a function from images to pooled features."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from torch import nn

from selfsup.api.arguments import check_at_least
from selfsup.backbones.base import Backbone
from selfsup.data.formats import with_format
from selfsup.data.opening import open_images, resolve_settings
from selfsup.data.settings import DataSettings
from selfsup.models.build import with_channels
from selfsup.models.fuse import for_inference
from selfsup.models.input_scale import fitted
from selfsup.models.input_size import TrainedSize
from selfsup.models.model import Model
from selfsup.models.plain import PlainBackbone, as_backbone
from selfsup.ops.device import pick_device
from selfsup.storage.file_kinds import is_onnx
from selfsup.storage.pixel_format import RGB
from selfsup.weights.load import load_backbone

Weights = str | os.PathLike[str] | nn.Module


def open_encoder(
    weights: Weights, data: DataSettings, device: str | None = None, new_model: bool = False
) -> Any:
    """A `Model` or an `OnnxModel`, whose `preprocessing` says how to prepare its images.

    That is how selfsup stored them, unless `data` names a size, bands or a range. Other weights
    follow the images and see all of each, as in training. So does the encoder of a `new_model`.
    """
    if isinstance(weights, nn.Module) and not isinstance(weights, Backbone):
        weights = as_backbone(weights, image_size=data.image_size)
    name = "" if isinstance(weights, Backbone) else os.fspath(weights)
    if is_onnx(name):
        return _exported(name, data, device)
    target = pick_device(device)
    backbone = weights if isinstance(weights, Backbone) else load_backbone(name)
    known, images = backbone.preprocessing, open_images(data.source, data)
    is_random = name.startswith("random:")
    is_plain = isinstance(backbone, PlainBackbone) and backbone.is_new
    if is_plain:
        data = replace(data, image_size=data.image_size or backbone.own_size)  # type: ignore[arg-type]
    sizeless = is_random or is_plain
    data = resolve_settings(data) if sizeless else TrainedSize.of(backbone).applied_to(data)
    keeps_crop = known.is_ours and not (sizeless or new_model)
    if is_random or (is_plain and backbone.in_channels != 3):
        pixels = with_format(data, images).pixels or RGB
        backbone = with_channels(backbone, pixels.channels)
        known = known.with_pixels(pixels, pretrained=is_plain)
    else:
        known = fitted(known, images, data)
    sized = known.at if keeps_crop else known.for_new_model
    values = sized(data.image_size, data.crop_ratio).to_dict()
    return Model(backbone=for_inference(backbone), preprocessing=values).eval().to(target)


def _exported(path: str, data: DataSettings, device: str | None) -> Any:
    from selfsup.deploy.onnx_model import OnnxModel

    model = OnnxModel(path, device=device)
    if data.image_size not in (None, model.preprocessing.image_size):
        data = resolve_settings(data)
        model = OnnxModel(path, device=device, image_size=data.image_size)
        model.use(model.preprocessing.at(None, data.crop_ratio))
    model.use(fitted(model.preprocessing, open_images(data.source, data), data))
    return model


def check_loading(batch_size: int | None, workers: int | None) -> None:
    check_at_least(1, batch_size=batch_size)
    check_at_least(0, workers=workers)
