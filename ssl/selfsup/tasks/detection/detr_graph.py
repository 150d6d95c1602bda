"""The inference path of transformers' detectors, for export."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from selfsup.tasks.detection import box_ops
from selfsup.tasks.detection.graphs import DetectorGraph
from selfsup.tasks.graph import PROBE, Outputs


class QueryGraph(DetectorGraph):
    """These detectors need no NMS, so `full` and `decode` are the same graph."""

    def decoding(self) -> dict[str, Any]:
        return {
            "family": "queries",
            "scores": "softmax" if self.model.has_background else "sigmoid",
            "nms_threshold": 1.0,
            "max_detections": self.model.max_detections,
        }

    def outputs(self, images: Tensor) -> Outputs:
        logits, boxes = self.model.queries(images)
        # Sorted, since rounding may change the order in which RT-DETR picks its queries.
        probes = {f"{PROBE}logits": logits.sort(1)[0], f"{PROBE}boxes": boxes.sort(1)[0]}
        boxes = box_ops.clip(boxes, box_ops.content_limits(images))
        if self.postprocess == "none":
            return {"query_boxes": boxes, "class_logits": logits} | probes
        return dict(zip(("boxes", "scores", "labels"), self.model.best(logits, boxes))) | probes
