"""Export to ONNX."""

from __future__ import annotations

import copy
import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from selfsup.console import logger
from selfsup.data.images import ImageSet
from selfsup.deploy import libraries
from selfsup.deploy.loading import load_deployed
from selfsup.deploy.onnx import graph_edits
from selfsup.deploy.onnx.calibration import Calibration, check_batches
from selfsup.deploy.onnx.quantize import to_fp16, to_int8
from selfsup.deploy.onnx.self_check import SelfCheck
from selfsup.deploy.onnx.tracing import trace
from selfsup.deploy.samples import sample_pictures
from selfsup.deploy.signature import METADATA_KEY, read_signature
from selfsup.errors import SelfsupError, suggest
from selfsup.models.fuse import for_inference
from selfsup.storage.atomic import atomic_path
from selfsup.storage.export import write_sidecar
from selfsup.storage.file_kinds import is_onnx
from selfsup.tasks.base import task_of
from selfsup.tasks.graph import PROBE
from selfsup.tasks.loaded import free_signature
from selfsup.tasks.ports import INPUT, Port, Signature
from selfsup.version import __version__
from selfsup.weights.exporters.classification import name_of
from selfsup.weights.history import ONNX_KEY, history_of

_CHOICES = {"precision": ("fp32", "fp16", "int8"), "postprocess": ("full", "decode", "none")}


def export_onnx(
    weights: str | Path,
    out: str | Path,
    *,
    image_size: int | tuple[int, int] | None = None,
    dynamic_size: bool | None = None,
    batch_size: int | None = None,
    precision: str = "fp32",
    calibration: str | Path | ImageSet | None = None,
    calibration_images: int = 64,
    symmetric: bool = False,
    postprocess: str = "full",
    fuse: bool = True,
    backbone_only: bool = False,
    opset: int = 17,
    recall: Mapping[str, float] | None = None,
) -> Path:
    """Write `out` and `out`.json, but only if the model agrees with torch in ONNX Runtime.

    Args:
        image_size: The size that it is used at, or an exact (height, width). None: as trained.
        dynamic_size: Whether it takes any size. None: only a detector given no exact size does.
        batch_size: None leaves it dynamic.
        calibration: Images that set the int8 ranges. Of a set with splits, the training images.
        symmetric: int8 with zero points of 0, for TensorRT.
        postprocess: How far a detector's graph goes: `full`, `decode` (no NMS) or `none`.
        recall: The share of each named class that a classifier's stored threshold is to find.
    """
    out = Path(out).expanduser()
    _check_options(out, precision, postprocess, calibration, symmetric, opset)
    sides = image_size if isinstance(image_size, tuple) else (image_size,)
    if any(n is not None and n < 1 for n in (*sides, batch_size, calibration_images)):
        raise SelfsupError("The image size, batch size and --calibration-images must be above 0.")
    onnx = libraries.onnx()
    libraries.onnxruntime()
    model = load_deployed(weights, backbone_only)
    task = task_of(model)
    reference = task.graph(model, postprocess, **task.options(task.graph, recall=recall)).eval()
    if reference.postprocess != postprocess:
        raise SelfsupError(f"--no-nms and --no-postprocess are for detectors, not for {weights}.")
    if not task.any_size and len(set(sides)) > 1:
        raise SelfsupError(f"A {task.kind} takes no HxW. For other shapes, use --dynamic-size.")
    if dynamic_size is None:
        dynamic_size = task.any_size and not isinstance(image_size, tuple)

    description = dataclasses.replace(
        task.describe(model), postprocess=postprocess, decoding=reference.decoding()
    )
    free, make_pipeline = free_signature(description), task.pipeline(description)
    plan = make_pipeline(free, description, image_size)
    description, size = plan.description, plan.usual_size
    port = Port(INPUT, (batch_size, free.image.shape[1], *((None, None) if dynamic_size else size)))
    pipeline = make_pipeline(Signature((port,), ()), description)
    pixels = description.preprocessing.pixels
    pictures = None if calibration is None else Calibration(calibration, calibration_images, pixels)
    check = SelfCheck(reference, pipeline, check_batches(pipeline, size, pictures))

    traced = for_inference(model) if fuse else copy.deepcopy(model)
    traced.to(memory_format=torch.contiguous_format)
    example = pipeline.feed(sample_pictures(batch_size or 2, size, 0, pixels))[INPUT]
    graph = trace(
        task.graph(traced, postprocess).eval(),
        torch.from_numpy(example),
        dynamic_batch=batch_size is None,
        dynamic_size=dynamic_size,
        fuse=fuse,
        opset=opset,
    )
    names = [value.name for value in graph.graph.output if not value.name.startswith(PROBE)]
    exact = [name for name in names if name != "features"]
    with tempfile.TemporaryDirectory(prefix="selfsup-export-") as folder:
        path = Path(folder, "model.onnx")
        onnx.save(graph, path)
        figures = check(path, "fp32")
        if precision == "fp16":
            to_fp16(graph, exact)
        elif pictures is not None:
            graph = to_int8(graph, exact, pictures.feeds(pipeline), Path(folder), symmetric)
        if precision != "fp32":
            onnx.save(graph, path)
            figures = check(path, precision)
        if precision == "int8" and not symmetric:
            check.warn_of_openvino(path, figures["error"])
        graph_edits.prune(graph.graph, names)
        history = history_of(weights).to_dict()
        embedded = {METADATA_KEY: description.to_dict(), ONNX_KEY: history}
        onnx.helper.set_model_props(graph, {key: json.dumps(embedded[key]) for key in embedded})
        onnx.save(graph, path)
        onnx.checker.check_model(path)
        signature = read_signature(path)

    backbone: Any = model.backbone if task.has_head else model
    sidecar = {
        "export_format": "onnx",
        "architecture": type(model).__name__ if task.has_head else name_of(backbone),
        "backbone": backbone.spec,
        **description.to_dict(),
        "inputs": [dataclasses.asdict(port) for port in signature.inputs],
        "outputs": [dataclasses.asdict(port) for port in signature.outputs],
        "precision": precision,
        "opset": opset,
        "check": figures,
        "selfsup_version": __version__,
        **history,
    }
    with atomic_path(out) as scratch:
        onnx.save(graph, scratch)
        write_sidecar(out, sidecar)
    _report(signature, figures)
    return out


def _check_options(
    out: Path, precision: str, postprocess: str, calibration: Any, symmetric: bool, opset: int
) -> None:
    for key, value in (("precision", precision), ("postprocess", postprocess)):
        if value not in _CHOICES[key]:
            raise SelfsupError(f"Unknown {key} '{value}'. {suggest(value, _CHOICES[key])}")
    if not is_onnx(out) or out.is_dir():
        raise SelfsupError(f"OUT must be a file whose name ends in .onnx, not {out}.")
    if precision == "int8" and calibration is None:
        raise SelfsupError("int8 needs --calibration IMAGES: a few dozen like those it will see.")
    if precision != "int8" and (calibration is not None or symmetric):
        raise SelfsupError("--calibration and --symmetric go with --precision int8.")
    if opset not in range(17, 21):
        raise SelfsupError(f"--opset must be 17 to 20, not {opset}.")


def _report(signature: Signature, figures: dict[str, float]) -> None:
    outputs = signature.outputs
    shown = ", ".join(map(str, outputs[:4])) + (", ..." if len(outputs) > 4 else "")
    logger.info(f"{signature.image} -> {shown}")
    text = f"Checked against torch: relative error {figures['error']:.1e}"
    if figures.get("detections"):
        text += f"; {figures['matched']} of {figures['detections']} detections match"
    logger.info(text + ".")
    if signature.precision == "int8":
        logger.info("int8 can cost accuracy. Measure it: selfsup bench MODEL --data PATH")
