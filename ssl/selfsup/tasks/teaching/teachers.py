"""The model behind `--teacher`: taken as it is, or fitted to the annotated images."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from selfsup.backbones.base import Backbone
from selfsup.console import logger, progress
from selfsup.data.batches.annotated import AnnotatedBatches
from selfsup.data.batches.base import Moment
from selfsup.data.batches.boxes import DetectionDataset
from selfsup.errors import SelfsupError
from selfsup.models.build import with_channels
from selfsup.models.model import Model
from selfsup.ops.device import device_of, to_device
from selfsup.ops.precision import quick_precision
from selfsup.tasks.base import task_of
from selfsup.tasks.carrying import build_detector
from selfsup.tasks.detection.light import LightDetector
from selfsup.tasks.segmentation.segmenter import LinearSegmenter
from selfsup.weights.heads import is_whole_detector, read_head
from selfsup.weights.load import load_backbone
from selfsup.weights.whole_model import load_model

_BATCH = 4
_FIT_IMAGES = 128  # for a detector's class layer
_LEAST_SIDE = 512  # detectors that learned on COCO miss much in smaller images
_FIT_PIXELS = 7_000_000  # the most that go through a frozen backbone, whose maps are kept
_VIEWS, _PASSES = 16, 8  # the most views of each annotated image, and the passes over them


def fit_teacher(weights: str, student: Any, dataset: AnnotatedBatches) -> Model:
    """A model for the student's classes, in eval mode and on its device. All processes call it."""
    device, expects = device_of(student), student.preprocessing
    head, is_whole = read_head(weights), is_whole_detector(weights)
    ours = head is not None and task_of(head.model).targets == task_of(student).targets
    is_ready = head is not None and ours and tuple(head.model["classes"]) == student.classes
    teacher: Any = load_model(weights).to(device) if is_ready and not is_whole else None
    if getattr(student, "has_masks", False) and not getattr(teacher, "has_masks", False):
        raise SelfsupError(
            f"{weights} gives no masks of these classes, so it cannot teach Mask R-CNN. Use a "
            "mask_rcnn run of the same classes as --teacher, or --pool alone."
        )
    if is_whole and isinstance(dataset, DetectionDataset):
        plain = dataset.unaugmented()
        plain.image_size = max(plain.image_size, _LEAST_SIDE)
        teacher = build_detector(weights, student.classes, plain.image_size, expects.pixels)
        teacher.to(device).fit_classes(_batches(plain, min(len(plain), _FIT_IMAGES), device))
    elif teacher is None:
        if ours:
            logger.info(f"{weights} has other classes, so only its backbone teaches.")
        teacher = _head_on(load_backbone(weights), student).to(device)
        _fit_head(teacher, dataset.labels_only())
    return teacher.eval()


def _head_on(backbone: Backbone, student: Any) -> Model:
    ours = student.preprocessing
    expects = backbone.preprocessing.at(ours.image_size, 1.0).with_pixels(ours.pixels, True)
    shared: dict[str, Any] = {
        "backbone": with_channels(backbone, expects.channels).requires_grad_(False),
        "preprocessing": expects.to_dict(),
        "classes": student.classes,
    }
    if student.task_name == "detection":
        return LightDetector(**shared)
    return LinearSegmenter(**shared, scale=student.scale, dice_weight=student.dice_weight)


class _Remembering(nn.Module):
    """A frozen backbone that computes the maps of each batch once. `batch` says which is next."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self._backbone, self.batch = [backbone.eval()], 0  # in a list, so that it stays in eval
        self._maps: dict[int, list[Tensor]] = {}

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        if self.batch not in self._maps:
            with quick_precision(images.device).autocast():
                self._maps[self.batch] = self._backbone[0].feature_maps(images)
        return [level.float() for level in self._maps[self.batch]]


def _fit_head(model: Model, dataset: AnnotatedBatches) -> None:
    logger.info("Fitting a head to the teacher's frozen features.")
    device, backbone = device_of(model), model.backbone
    pixels = math.prod(dataset.batch([0], Moment())["inputs"].shape[2:])
    views = min(_VIEWS * len(dataset.images), max(8 * _BATCH, _FIT_PIXELS // pixels))
    batches = list(_batches(dataset, views, device))
    model.backbone = cast(Backbone, frozen := _Remembering(backbone))
    steps = _PASSES * len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    rate = 1e-2 if isinstance(model, LinearSegmenter) else 2e-3
    model.train()
    with torch.enable_grad():
        for step in progress(range(steps), "fitting the teacher", steps):
            frozen.batch = step % len(batches)
            optimizer.param_groups[0]["lr"] = rate * min(10 * (step + 1) / steps, 1 - step / steps)
            model(**batches[frozen.batch], mode="loss")["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    model.backbone = backbone


def _batches(dataset: AnnotatedBatches, samples: int, device: torch.device) -> Iterator[Any]:
    for first in range(0, samples, _BATCH):
        epoch, start = divmod(first, len(dataset))
        indices = dataset.order(0, epoch).take(range(start, start + _BATCH), mode="wrap")
        batch = dataset.batch(indices.tolist(), Moment(epoch=epoch))
        yield to_device({key: batch[key] for key in batch if key != "skipped"}, device)
