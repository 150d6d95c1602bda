"""A detector's inference path, written to trace with no size baked in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import roi_align

from selfsup.errors import SelfsupError
from selfsup.tasks.detection import box_ops
from selfsup.tasks.detection.agreement import compare
from selfsup.tasks.detection.light import LightDetector
from selfsup.tasks.detection.one_stage import FCOS, RetinaNet
from selfsup.tasks.graph import PROBE, Graph, Outputs
from selfsup.tasks.loaded import as_arrays

_FOUND = ("boxes", "scores", "labels")
_FAMILIES = ((LightDetector, "light"), (FCOS, "fcos"), (RetinaNet, "retinanet"))
_MIN_BOX_SIZE = 0.01  # as in torchvision's RoIHeads
# Some detections may differ: rounding reorders close scores, and NMS then keeps other boxes.
_LEAST_AGREEMENT = 0.8


class DetectorGraph(Graph):
    """`eager` runs torchvision's own post-processing, to which the export is compared."""

    def __init__(self, model: Any, postprocess: str = "full") -> None:
        super().__init__(model)
        self.postprocess = postprocess

    def eager_arguments(self, images: Tensor) -> dict[str, Any]:
        return {"sizes": box_ops.content_limits(images)[:, 0, [1, 0]].int().tolist()}

    def eager(self, images: Tensor, **arguments: Any) -> Mapping[str, Any]:
        found = self.model(images, mode="predict", **arguments)
        return {name: [item[name] for item in found] for name in found[0]}

    def is_comparable(self, name: str) -> bool:
        return name.startswith(PROBE)  # the order of boxes is arbitrary among ties

    @torch.no_grad()
    def agreement(
        self,
        batches: Sequence[np.ndarray],
        results: Sequence[Mapping[str, Any]],
        pipeline: Any,
        exact: bool,
    ) -> dict[str, float]:
        same = total = 0
        for images, outputs in zip(map(torch.from_numpy, batches), results):
            sizes = self.eager_arguments(images)["sizes"]
            expected = as_arrays(self.eager(images, sizes=sizes))
            for index, size in enumerate(sizes):
                theirs = {name: rows[index] for name, rows in expected.items()}
                matched, compared = compare(pipeline.decode(outputs, index, size), theirs, exact)
                same, total = same + matched, total + compared
        if exact and same < _LEAST_AGREEMENT * total:
            raise SelfsupError(f"Only {same} of {total} detections match torch's")
        return {"detections": total, "matched": same}


class DenseGraph(DetectorGraph):
    """The detectors that give a box for each cell or anchor: light, FCOS and RetinaNet."""

    def decoding(self) -> dict[str, Any]:
        network = self.model.network
        values = {
            "family": next(name for kind, name in _FAMILIES if isinstance(self.model, kind)),
            "score_threshold": network.score_thresh,
            "candidates_per_level": network.topk_candidates,
            "nms_threshold": network.nms_thresh,
            "max_detections": network.detections_per_img,
            "strides": list(self.model.strides),
            "anchors": [anchors.tolist() for anchors in self.model.cell_anchors()],
        }
        if values["family"] == "retinanet":
            values["box_weights"] = list(network.box_coder.weights)
        return values

    def size_axes(self, name: str) -> tuple[int, ...]:
        if name not in _FOUND:
            return (1, 2)
        return (1,) if self.postprocess == "decode" else ()

    def is_comparable(self, name: str) -> bool:
        return name not in _FOUND

    def outputs(self, images: Tensor) -> Outputs:
        network, raw, parts = self.model.network, {}, []
        names = {"cls_logits": "class_logits", "bbox_regression": "box_deltas"}
        for index, (level, heads) in enumerate(self.model.level_outputs(images)):
            cell_anchors = self.model.cell_anchors()[index]
            for key, values in heads.items():
                shape = (-1, *level.shape[2:], len(cell_anchors), int(values.shape[2]))
                raw[f"{names.get(key, 'centerness')}_{index}"] = values.reshape(shape)
            parts.append(self._candidates(heads, level, self.model.strides[index], cell_anchors))
        if self.postprocess == "none":
            return raw
        boxes, scores, labels = (torch.cat(part, 1) for part in zip(*parts))
        boxes = box_ops.clip(boxes, box_ops.content_limits(images))
        scores = box_ops.only(scores, scores > network.score_thresh)
        if self.postprocess == "decode":
            found = box_ops.padded(boxes, scores, labels)
        else:
            limit = network.detections_per_img
            found = box_ops.suppress(boxes, scores, labels, network.nms_thresh, limit)
        return dict(zip(_FOUND, found)) | {PROBE + name: values for name, values in raw.items()}

    def _candidates(
        self, heads: Outputs, level: Tensor, stride: int, cell_anchors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        network, scores = self.model.network, heads["cls_logits"].sigmoid()
        if "bbox_ctrness" in heads:
            scores = (scores * heads["bbox_ctrness"].sigmoid()).relu().sqrt()
        # The best K pairs of anchor and class are among the best K anchors. Picking those first
        # is quicker, and keeps indices within what `divide` can take.
        classes = len(self.model.classes)
        _, rows = box_ops.best(scores.amax(2), network.topk_candidates)
        scores = box_ops.take(scores, rows, classes).flatten(1)
        scores, places = box_ops.best(scores, network.topk_candidates)
        places, labels = box_ops.divide(places, classes)
        rows = rows.gather(1, places)
        deltas = box_ops.take(heads["bbox_regression"], rows)
        anchors = box_ops.anchors_at(rows, level.shape[3], stride, cell_anchors)
        if not isinstance(self.model, RetinaNet):
            return box_ops.from_distances(deltas, anchors), scores, labels
        return box_ops.from_deltas(deltas, anchors, network.box_coder.weights), scores, labels


class RegionGraph(DetectorGraph):
    """Faster and Mask R-CNN. Every image gets as many proposals, so that batches trace."""

    def decoding(self) -> dict[str, Any]:
        heads = self.model.network.roi_heads
        return {
            "family": "rcnn",
            "score_threshold": heads.score_thresh,
            "nms_threshold": heads.nms_thresh,
            "max_detections": heads.detections_per_img,
            "box_weights": list(heads.box_coder.weights),
            "min_size": _MIN_BOX_SIZE,
        }

    def size_axes(self, name: str) -> tuple[int, ...]:
        return (2, 3) if name.startswith(PROBE) else ()

    def outputs(self, images: Tensor) -> Outputs:
        heads, classes = self.model.network.roi_heads, len(self.model.classes)
        levels, limits = self.model.pyramid_features(images), box_ops.content_limits(images)
        objectness, shifts = self.model.network.rpn.head(levels)
        probes = {f"{PROBE}objectness_{i}": values for i, values in enumerate(objectness)}
        probes |= {f"{PROBE}shifts_{i}": values for i, values in enumerate(shifts)}
        proposals = self._proposals(objectness, shifts, limits)
        count = int(proposals.shape[1])

        pooled = _pool(heads.box_roi_pool, levels, _regions(proposals))
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        logits = logits.reshape(-1, count, classes + 1)
        deltas = deltas.reshape(-1, count, classes + 1, 4)
        if self.postprocess == "none":
            return {"proposals": proposals, "class_logits": logits, "box_deltas": deltas} | probes

        real = proposals[..., 2:3] > proposals[..., :1]
        scores = box_ops.only(logits.softmax(2)[..., 1:], real).flatten(1)
        boxes = box_ops.from_deltas(
            deltas[:, :, 1:], proposals[:, :, None], heads.box_coder.weights
        )
        boxes = box_ops.clip(boxes.reshape(-1, count * classes, 4), limits)
        keep = (scores > heads.score_thresh) & box_ops.large_enough(boxes, _MIN_BOX_SIZE)
        scores = box_ops.only(scores, keep)
        labels = torch.zeros_like(scores).long() + torch.arange(classes).repeat(count)
        if self.postprocess == "decode":
            return dict(zip(_FOUND, box_ops.padded(boxes, scores, labels))) | probes

        found = box_ops.suppress(boxes, scores, labels, heads.nms_thresh, heads.detections_per_img)
        outputs = dict(zip(_FOUND, found))
        if self.model.has_masks:
            outputs["masks"] = self._masks(levels, outputs["boxes"], outputs["labels"])
        return outputs | probes

    def _proposals(self, objectness: list[Tensor], shifts: list[Tensor], limits: Tensor) -> Tensor:
        rpn, parts = self.model.network.rpn, []
        for index, (logits, deltas) in enumerate(zip(objectness, shifts)):
            top, rows = box_ops.best(logits.permute(0, 2, 3, 1).flatten(1), rpn.pre_nms_top_n())
            cell_anchors = rpn.anchor_generator.cell_anchors[index]
            stride = self.model.strides[index]
            anchors = box_ops.anchors_at(rows, logits.shape[3], stride, cell_anchors)
            deltas = box_ops.take(deltas.permute(0, 2, 3, 1).reshape(deltas.shape[0], -1, 4), rows)
            boxes = box_ops.from_deltas(deltas, anchors, rpn.box_coder.weights)
            parts.append((boxes, top.sigmoid(), torch.zeros_like(rows) + index))
        boxes, scores, level = (torch.cat(part, 1) for part in zip(*parts))
        boxes = box_ops.clip(boxes, limits)
        keep = box_ops.large_enough(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
        scores = box_ops.only(scores, keep)
        return box_ops.suppress(boxes, scores, level, rpn.nms_thresh, rpn.post_nms_top_n())[0]

    def _masks(self, levels: list[Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
        heads, count = self.model.network.roi_heads, int(labels.shape[1])
        # Padding is skipped, except for each image's first entry: runtimes dislike empty batches.
        wanted = (labels >= 0) | (torch.arange(count) == 0)
        rows, labels = wanted.flatten().nonzero()[:, 0], labels.flatten()
        pooled = _pool(heads.mask_roi_pool, levels, _regions(boxes)[rows])
        logits = heads.mask_predictor(heads.mask_head(pooled))
        side, own = int(logits.shape[2]), labels[rows].reshape(-1, 1, 1, 1)
        masks = logits.gather(1, (own + 1).repeat(1, 1, side, side)).sigmoid()
        masks = box_ops.only(masks, own >= 0)
        everything = torch.zeros(labels.shape[0], 1, side, side).index_put((rows,), masks)
        return everything.reshape(-1, count, side, side)


def _regions(boxes: Tensor) -> Tensor:
    """(N, K, 4) boxes as (N * K, 5) rows that start with the image's index."""
    images = torch.arange(boxes.shape[0]).float().reshape(-1, 1, 1) + boxes[..., :1] * 0
    return torch.cat([images, boxes], 2).reshape(-1, 5)


def _pool(pooler: Any, levels: list[Tensor], regions: Tensor) -> Tensor:
    """RoIAlign, each region from the pyramid level that suits its size."""
    mapper = pooler.map_levels
    sides = regions[:, 3:] - regions[:, 1:3]
    scale = (sides[:, 0] * sides[:, 1]).clamp(min=1e-12).sqrt() / mapper.s0
    wanted = (mapper.lvl0 + scale.log2() + mapper.eps).floor().clamp(mapper.k_min, mapper.k_max)
    parts, places = [], []
    for index, (level, factor) in enumerate(zip(levels, pooler.scales)):
        rows = (wanted == mapper.k_min + index).nonzero()[:, 0]
        size, samples = pooler.output_size, pooler.sampling_ratio
        parts.append(roi_align(level, regions[rows], size, factor, samples))
        places.append(rows)
    order = torch.cat(places)
    inverse = torch.zeros_like(order).scatter(0, order, torch.arange(order.shape[0]))
    return torch.cat(parts)[inverse]
