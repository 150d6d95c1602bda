"""A small anchor-free detector that learns in a few hundred steps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import Conv2dNormActivation, batched_nms, clip_boxes_to_image

from selfsup.registry import MODELS
from selfsup.tasks.detection import box_ops
from selfsup.tasks.detection.aligned import aligned_losses
from selfsup.tasks.detection.decoding import MAX_LOG_SCALE
from selfsup.tasks.detection.detector import Detector, Target

_FIRST_SCORE = 0.01
_READOUT_RATE = 0.25  # hundreds of normalised inputs move together, so full steps are mostly noise


def _layers(widths: Sequence[int], channels: int, kernel: int) -> nn.ModuleList:
    return nn.ModuleList(Conv2dNormActivation(width, channels, kernel) for width in widths)


class _TopDown(nn.Module):
    """A feature pyramid with BatchNorm, in which each level builds on the finished one above."""

    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.laterals = _layers(widths, channels, 1)
        self.blend = _layers([channels] * len(widths), channels, 3)

    def forward(self, maps: Mapping[str, Tensor]) -> dict[str, Tensor]:
        levels = {name: layer(x) for layer, (name, x) in zip(self.laterals, maps.items())}
        above = None
        for layer, name in reversed(list(zip(self.blend, levels))):
            x = levels[name]
            above = levels[name] = layer(x if above is None else x + F.interpolate(above, None, 2))
        return levels


class _Head(nn.Module):
    """Class scores and distances to a box's sides, under the names that torchvision's FCOS uses.

    The scores are also read linearly from the backbone's deepest maps. Pretrained features reach
    them at once that way, and not only after the narrow pyramid has learned to pass them on.
    """

    topk_candidates = 300

    def __init__(self, deep: Sequence[int], channels: int, levels: int, classes: int) -> None:
        super().__init__()
        self.box_towers = _layers([channels] * levels, channels, 3)
        self.class_towers = _layers([channels] * levels, channels, 1)
        self.boxes = nn.Conv2d(channels, 4, 3, padding=1)
        self.classes = nn.Conv2d(channels, classes, 1)
        for layer, start in ((self.boxes, 2), (self.classes, _FIRST_SCORE)):
            nn.init.normal_(layer.weight, std=0.01)
            layer.bias = nn.Parameter(torch.full((layer.out_channels,), math.log(start)))
        self.readouts = nn.ModuleList()
        for width in deep:
            nn.init.zeros_((linear := nn.Conv2d(width, classes, 1, bias=False)).weight)
            # A large eps, or a channel that is nearly always 0 swamps the scores when it fires.
            norm = nn.BatchNorm2d(width, eps=0.01, affine=False)
            self.readouts.append(nn.Sequential(norm, linear))

    def forward(self, levels: Sequence[Tensor], maps: Sequence[Tensor]) -> list[Target]:
        direct = [layer(x) for layer, x in zip(self.readouts, maps[-len(self.readouts) :])]
        outputs = []
        for x, box_tower, class_tower in zip(levels, self.box_towers, self.class_towers):
            logits = self.classes(class_tower(x)).float()
            for own in direct:
                logits = logits + F.interpolate(own.float(), x.shape[2:], mode="bilinear")
            distances = self.boxes(box_tower(x)).float().clamp(max=MAX_LOG_SCALE).exp()
            found = {"cls_logits": logits, "bbox_regression": distances}
            outputs.append({name: y.flatten(2).transpose(1, 2) for name, y in found.items()})
        return outputs


@MODELS.register_module()
class LightDetector(Detector):
    """One box for each cell, with a score that estimates its IoU. See `aligned.py`."""

    fusion = _TopDown

    def __init__(
        self,
        *,
        channels: int = 64,
        strides: Sequence[int] = (8, 16, 32),
        score_threshold: float = 0.03,
        nms_threshold: float = 0.6,
        max_detections: int = 100,
        **detector: Any,
    ) -> None:
        super().__init__(channels=channels, strides=strides, **detector)
        deep = self.backbone.channels[-2:]
        self.network = _Head(deep, channels, len(self.strides), len(self.classes))
        self.network.score_thresh, self.network.nms_thresh = score_threshold, nms_threshold
        self.limit_detections(max_detections)

    def rate_factor(self, name: str) -> float:
        """The readouts and a transformer backbone need lower learning rates than the rest."""
        if name.startswith("network.readouts."):
            return _READOUT_RATE
        slow = name.startswith("backbone.") and self.backbone.has_tokens
        return super().rate_factor(name) * (0.1 if slow else 1.0)

    def cell_anchors(self) -> list[Tensor]:
        """For each level, its first cell: the unit of the distances, which start at its centre."""
        return [torch.tensor([[0.0, 0.0, stride, stride]]) for stride in self.strides]

    def level_outputs(self, images: Tensor) -> list[tuple[Tensor, Target]]:
        maps = self.feature_maps(self.pyramid.scale_input(images))
        levels = self.pyramid(maps)
        return list(zip(levels, self.network(levels, maps)))

    def _decoded(self, images: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each level: logits (N, P, classes), boxes (N, P, 4) and cell centres (1, P, 2)."""
        parts = []
        for stride, (level, outputs) in zip(self.strides, self.level_outputs(images)):
            height, width = level.shape[2:]
            rows, columns = box_ops.divide(torch.arange(height * width, device=level.device), width)
            points = (torch.stack([columns, rows], 1)[None] + 0.5) * stride
            before, after = (stride * outputs["bbox_regression"]).chunk(2, 2)
            boxes = torch.cat([points - before, points + after], 2)
            parts.append((outputs["cls_logits"], boxes, points))
        return parts

    def _terms(self, images: ImageList, targets: list[Target]) -> Mapping[str, Tensor]:
        logits, boxes, points = (torch.cat(part, 1) for part in zip(*self._decoded(images.tensors)))
        return aligned_losses(logits, boxes, points[0], targets, self.strides[0] / 2)

    def predict(self, inputs: Tensor, sizes: Any = None, **extras: Any) -> list[Target]:
        images, head, parts = self._image_list(inputs, sizes), self.network, []
        for logits, boxes, _ in self._decoded(images.tensors):
            scores, places = box_ops.best(logits.sigmoid().flatten(1), head.topk_candidates)
            rows, labels = box_ops.divide(places, len(self.classes))
            parts.append((box_ops.take(boxes, rows), scores, labels))
        results = []
        for size, *found in zip(images.image_sizes, *(torch.cat(part, 1) for part in zip(*parts))):
            boxes, scores, labels = (each[found[1] > head.score_thresh] for each in found)
            boxes = clip_boxes_to_image(boxes, size)
            kept = batched_nms(boxes, scores, labels, head.nms_thresh)[: head.detections_per_img]
            results.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
        return results
