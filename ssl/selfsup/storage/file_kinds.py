"""The formats that models are exported in, and what a file's name says about its format."""

from __future__ import annotations

from pathlib import Path

FORMATS = (
    "native",
    "torchvision",
    "timm",
    "mmdet",
    "detectron2",
    "transformers",
    "ultralytics",
    "onnx",
)


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def is_engine(path: str | Path) -> bool:
    """Whether `path` names a TensorRT engine."""
    return Path(path).suffix.lower() in (".engine", ".plan", ".trt")
