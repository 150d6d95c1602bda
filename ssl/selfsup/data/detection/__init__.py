"""Detection sets: COCO JSON, VOC XML and YOLO text. Reading them does not import torch."""

from selfsup.data.detection.geometry import letterbox
from selfsup.data.detection.splits import is_detection_set, open_detection, split_names
from selfsup.data.detection.summary import describe
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections

__all__ = [
    "Boxes",
    "Detections",
    "describe",
    "is_detection_set",
    "letterbox",
    "open_detection",
    "split_names",
]
