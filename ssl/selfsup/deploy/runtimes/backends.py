"""The runtimes by name. Each is imported only when it is used."""

from __future__ import annotations

import importlib
from pathlib import Path

from selfsup.deploy.runtimes.base import Runtime, RuntimeOptions
from selfsup.errors import SelfsupError, suggest
from selfsup.tasks.ports import Signature

# The class in the module of that name.
_FOR_FILES = {
    "onnxruntime": "OnnxRuntime",
    "openvino": "OpenVinoRuntime",
    "tensorrt": "TensorRtRuntime",
}
BACKENDS = ("torch", *_FOR_FILES)


def open_runtime(
    backend: str, path: Path, signature: Signature | None, options: RuntimeOptions
) -> Runtime:
    """Load a model file. Only a TensorRT engine comes without a `signature`."""
    if backend not in _FOR_FILES:
        raise SelfsupError(f"Unknown ONNX back end '{backend}'. {suggest(backend, _FOR_FILES)}")
    if signature is None and backend != "tensorrt":
        raise SelfsupError(f"{path} is a TensorRT engine. Use --backend tensorrt.")
    module = importlib.import_module(f"selfsup.deploy.runtimes.{backend}")
    return getattr(module, _FOR_FILES[backend])(path, signature, options)
