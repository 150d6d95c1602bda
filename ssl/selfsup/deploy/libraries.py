"""The optional libraries, imported with their telemetry turned off."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from typing import Any

from selfsup.errors import SelfsupError, missing_extra

_CONVERTER = "openvino.tools.ovc"
_EXTRAS = {
    "onnx": ("ONNX", "onnx"),
    "onnxruntime": ("ONNX Runtime", "onnx"),
    "openvino": ("OpenVINO", "openvino"),
    "tensorrt": ("TensorRT", "tensorrt"),
}


def require(module: str) -> None:
    """Raise unless `module` is installed, without importing it."""
    if importlib.util.find_spec(module) is None:
        raise missing_extra(*_EXTRAS[module])


def _load(module: str) -> Any:
    require(module)
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        title = _EXTRAS[module][0]
        raise SelfsupError(f"{title} is installed but cannot be loaded: {error}") from error


def onnx() -> Any:
    return _load("onnx")


def onnxruntime() -> Any:
    # Read once, when the library starts. The call below covers releases that do not read it.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    module = _load("onnxruntime")
    module.disable_telemetry_events()
    return module


def openvino() -> Any:
    """OpenVINO without its model converter, whose import sends a usage event.

    The package treats the converter as optional, and reads ONNX files without it.
    """
    if _CONVERTER in sys.modules:
        return _load("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return _load("openvino")
    finally:
        del sys.modules[_CONVERTER]


@functools.cache
def openvino_core() -> Any:
    """The process's one Core.

    Each Core swaps the thread's signal stack for its own, and back when it is freed. Two that are
    freed out of order leave a stack that no longer exists, and the next signal is a crash.
    """
    return openvino().Core()


def tensorrt() -> Any:
    module = _load("tensorrt")
    if int(module.__version__.split(".")[0]) < 10:
        raise SelfsupError(
            f'TensorRT {module.__version__} is too old. Run: pip install "tensorrt>=10"'
        )
    return module
