"""Readers of boxes: COCO, VOC, YOLO, CVAT, LabelMe and CSV. They do not import torch."""
