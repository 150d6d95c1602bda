"""Starting a detector or a segmenter from all that WEIGHTS hold, and not only their backbone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from selfsup.console import logger
from selfsup.data.dataset import BOXES, MASKS
from selfsup.errors import SelfsupError
from selfsup.models.build import with_channels
from selfsup.registry import MODELS
from selfsup.storage.pixel_format import PixelFormat
from selfsup.tasks.base import task_of
from selfsup.tasks.detection.class_fit import ClassLayers
from selfsup.tasks.detection.detr import DETR
from selfsup.weights.detectors import DETECTORS, NEW_HEAD
from selfsup.weights.heads import TrainedHead, began_from, is_whole_detector, read_head
from selfsup.weights.load import load_backbone


def starting_head(model: Mapping[str, Any], weights: str | None) -> TrainedHead | None:
    """The head that a new run of the config `model` starts from, if there is one for it."""
    kind = MODELS.lookup(model["type"])
    if isinstance(kind, type) and issubclass(kind, DETR):
        return None if model.get("config") else _detr_head(model.get("head"), weights)
    if weights is None or task_of(model).targets not in (BOXES, MASKS):
        return None
    head = None if is_whole_detector(weights) else read_head(weights)
    is_known = head is not None and head.model.get("type") in MODELS.names()
    return head if head and is_known and task_of(head.model).kind == task_of(model).kind else None


def _detr_head(named: str | None, weights: str | None) -> TrainedHead | None:
    if named in DETECTORS:
        return None
    source = named or (weights and _detector_behind(weights))
    if not source:
        logger.info(
            f"The head is a new {NEW_HEAD}, which needs a long run. To start from a trained one, "
            "add --cfg-options model.head=hf:facebook/detr-resnet-50."
        )
        return None
    try:
        if is_whole_detector(source):
            return read_head(source)
        reason = "It holds no such detector."
    except SelfsupError as error:
        if named is None:
            raise
        reason = str(error)
    raise SelfsupError(
        f"model.head is '{named}', but must be one of {', '.join(DETECTORS)}, or the WEIGHTS of "
        f"such a detector. {reason}"
    )


def _detector_behind(weights: str) -> str | None:
    """`weights`, or the whole detector that they were adapted from over one run or several."""
    visited: list[str] = []
    source: str | None = weights
    while source is not None and source not in visited:
        try:
            if is_whole_detector(source):
                return source
        except SelfsupError as error:
            if not visited:
                raise
            raise SelfsupError(
                f"{weights} began from {source}, whose head would be put back if it has one. "
                f"{error} Name a head with --cfg-options model.head=WEIGHTS, or a new one with "
                f"model.head={NEW_HEAD}."
            ) from error
        visited.append(source)
        source = began_from(source)
    return None


def shape_of(head: TrainedHead) -> dict[str, Any]:
    """The model's keys that `head` decides. Only transformers' detectors have any."""
    return {"config": head.config} if head.model["type"] == "DETR" else {}


def carry(head: TrainedHead, model: Any, description: dict[str, Any]) -> str:
    """Copy into `model` what fits, and say what that was.

    `description` built the model, and gets the keys that a resumed run needs to build it alike.
    """
    own = {k: v for k, v in model.state_dict().items() if not k.startswith("backbone.")}
    known, classes = list(head.model["classes"]), list(model.classes)
    per_class = [] if known == classes else _per_class(model, description)
    shared = own.keys() & head.state.keys()
    state = {
        key: head.state[key]
        for key in shared.difference(per_class)
        if head.state[key].shape == own[key].shape
    }
    summary = f"{len(state)} of the {len(own)} tensors of the head start from {head.source}."
    layers = {
        key: head.state[key]
        for key in shared.intersection(per_class)
        if head.state[key].shape[1:] == own[key].shape[1:]
    }
    if isinstance(model, DETR):
        model.trained = description["trained"] = len(state) + len(layers) == len(own)
        if layers and len(layers) == len(per_class):
            model.earlier_classes = ClassLayers(known, layers)
    elif kept := [name for name in classes if name in known]:
        rows, earlier_rows = ([names.index(name) for name in kept] for names in (classes, known))
        for key, earlier in layers.items():
            if (len(earlier), len(own[key])) == (len(known), len(classes)):  # a row for each
                state[key] = own[key].clone()
                state[key][rows] = earlier[earlier_rows].to(own[key])
    model.load_state_dict(state, strict=False)
    return summary + (" The classes differ, so the class layers are rebuilt." if per_class else "")


def _per_class(model: Any, description: Mapping[str, Any]) -> list[str]:
    """The tensors whose shape follows the number of classes, as a model with one more shows."""
    classes = [*model.classes, "one more"]
    other = {**description, "backbone": model.backbone, "classes": classes}
    other |= {key: None for key in ("category_ids", "shares") if key in other}
    with torch.random.fork_rng(devices=[]):
        wider = MODELS.build(other).state_dict()
    return [key for key, value in model.state_dict().items() if value.shape != wider[key].shape]


def build_detector(
    weights: str, classes: Sequence[str], image_size: int, pixels: PixelFormat | None = None
) -> DETR:
    """The detector for which `is_whole_detector` holds, for `classes` and in eval mode.

    Unless it was trained on these very classes, call its `fit_classes` before using it.
    """
    head = _detr_head(weights, None)
    assert head is not None
    backbone = load_backbone(weights)
    expects = backbone.preprocessing.at(image_size, 1.0)
    expects = expects.with_pixels(pixels or expects.pixels, pretrained=True)
    description = {"type": "DETR", "classes": list(classes), **shape_of(head)}
    parts = {
        "backbone": with_channels(backbone, expects.channels),
        "preprocessing": expects.to_dict(),
    }
    with torch.random.fork_rng(devices=[]):
        model = MODELS.build(description | parts)
    carry(head, model, description)
    return model.eval()
