"""The form of a model that each back end needs."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

from selfsup.deploy import libraries
from selfsup.deploy.bench.process import Job
from selfsup.deploy.description import stored_description
from selfsup.deploy.onnx.calibration import training_images
from selfsup.deploy.onnx.export import export_onnx
from selfsup.deploy.onnx.quantize import to_fp16
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.signature import load_graph, read_signature
from selfsup.errors import SelfsupError
from selfsup.storage.file_kinds import is_engine, is_onnx
from selfsup.tasks.base import task_for
from selfsup.tasks.foreign import completed
from selfsup.tasks.scored_split import ScoredSplit


class ModelFiles:
    """Exports and converts a model on first use, into `folder`."""

    def __init__(
        self,
        model: str,
        weights: str | Path | None,
        precision: str | None,
        image_size: int | tuple[int, int] | None,
        data: ScoredSplit | None,
        detr: str | None,
        folder: Path,
    ) -> None:
        self.path, self.folder = Path(model), folder
        self.precision, self.image_size, self.data = precision, image_size, data
        self.detr = detr
        self.is_file = is_onnx(model) or is_engine(model)
        self.weights = weights if self.is_file else model
        if not self.is_file and weights is not None:
            raise SelfsupError("--weights goes with an ONNX model; MODEL is weights already.")
        is_name = not self.is_file and ":" in model  # such as timm:NAME
        if not (is_name or self.path.expanduser().exists()):
            raise SelfsupError(f"No such file or folder: {model}")
        if not self.is_file and precision == "int8" and data is None:
            raise SelfsupError("--precision int8 needs --data, to calibrate on its images.")
        if data is not None:
            data.calibrates = not self.is_file and precision == "int8"
        self.signature = read_signature(self.path) if is_onnx(model) else None
        stored = self.signature.precision if self.signature else None
        stated = precision not in (None, "auto")
        if stored and stated and (stored == "int8") != (precision == "int8"):
            raise SelfsupError(
                f"{model} is stored in {stored}, so it cannot run in {precision}. Export the "
                f"weights again with --precision {'int8' if precision == 'int8' else 'fp32'}."
            )

    def job(self, backend: str, options: RuntimeOptions) -> Job:
        job = functools.partial(
            Job, backend, options=options, image_size=self.image_size, detr=self.detr
        )
        if backend == "torch":
            if self.weights is None:
                raise SelfsupError(
                    f"torch cannot run {self.path}. Pass the weights it was exported from, as "
                    "MODEL or with --weights."
                )
            ours = self.signature is not None and self.signature.embedded is not None
            description = stored_description(self.path, self.signature) if ours else None
            if description is None:
                return job(str(self.weights))
            # torch gets the same inputs as the export, and does its own post-processing.
            description = dataclasses.replace(description, postprocess="full")
            return job(str(self.weights), signature=self.signature, description=description)
        libraries.require(backend)
        if is_engine(self.path):
            if backend != "tensorrt":
                raise SelfsupError(f"{self.path} is a TensorRT engine. Pass the ONNX model.")
            return job(str(self.path), description=stored_description(self.path, None))
        path = self.path if self.is_file else self._exported(backend == "tensorrt")
        signature = self.signature or read_signature(path)
        stored = stored_description(path, signature, self.detr)
        description = completed(stored, signature, self.detr)
        task = task_for(description)
        # OpenVINO takes a hint instead; the others run a graph in the types it is written in.
        if self.precision == "fp16" and signature.precision == "fp32" and backend != "openvino":
            path = self._in_fp16(path, task.has_head)
        steps = task.pipeline(description)
        return job(str(path), signature=signature, description=description, pipeline=steps)

    def _exported(self, for_tensorrt: bool) -> Path:
        options: dict[str, Any] = {"image_size": self.image_size}
        if self.precision == "int8":
            options |= {"precision": "int8", "symmetric": for_tensorrt}
        path = self.folder / ("symmetric.onnx" if options.get("symmetric") else "model.onnx")
        if not path.exists():
            if self.precision == "int8" and self.data is not None:
                options["calibration"] = training_images(self.data.data, self.data.settings)
            export_onnx(str(self.weights), path, **options)
        return path

    def _in_fp16(self, source: Path, exact_outputs: bool) -> Path:
        path = self.folder / "fp16.onnx"
        if not path.exists():
            graph = load_graph(source)
            to_fp16(graph, [value.name for value in graph.graph.output] if exact_outputs else [])
            libraries.onnx().save(graph, path)
        return path
