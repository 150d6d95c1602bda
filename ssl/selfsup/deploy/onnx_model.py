"""An ONNX file, used like the torch model that it came from."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.deploy.description import stored_description
from selfsup.deploy.runtimes.backends import open_runtime
from selfsup.deploy.runtimes.base import RuntimeOptions, parse_device
from selfsup.deploy.signature import read_signature
from selfsup.tasks.base import build_pipeline, task_for
from selfsup.tasks.foreign import completed
from selfsup.tasks.loaded import LoadedModel


class OnnxModel(LoadedModel):
    def __init__(
        self,
        path: str | Path,
        backend: str = "onnxruntime",
        device: Any = None,
        threads: int | None = None,
        image_size: int | None = None,
    ) -> None:
        self.path = Path(path)
        signature = read_signature(self.path)
        description = completed(stored_description(self.path, signature), signature)
        super().__init__(str(path), build_pipeline(signature, description, image_size))
        name, index = parse_device(str(device) if device else None)
        name = name or ("cuda" if backend == "tensorrt" else "cpu")
        shapes = self.pipeline.shapes(1, 32) if backend == "tensorrt" else {}
        options = RuntimeOptions(name, index, threads, shapes=shapes)
        self.runtime = open_runtime(backend, self.path, signature, options)

    def execute(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return self.runtime(inputs)

    def __call__(self, images: Tensor) -> Tensor:
        """Pooled features (N, D) of images as `outputs` takes them."""
        return task_for(self.description).features(self, images)
