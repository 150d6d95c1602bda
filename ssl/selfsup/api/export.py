"""Take a backbone away: as our own file, for another framework, or as ONNX."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from selfsup.api.outputs import files_behind
from selfsup.console import logger
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.export import save_native, save_state, sidecar_path, write_sidecar
from selfsup.storage.file_kinds import FORMATS, is_onnx
from selfsup.storage.outputs import Output
from selfsup.storage.records import read_json
from selfsup.storage.work_folders import owner_of
from selfsup.weights.exporters.classification import name_of, state_of, to_timm, to_torchvision
from selfsup.weights.exporters.detection import export_detectron2, export_mmdet
from selfsup.weights.exporters.transformers import export_transformers
from selfsup.weights.exporters.whole_detector import export_detector
from selfsup.weights.heads import is_detr_run
from selfsup.weights.load import load_backbone, weights_name
from selfsup.weights.yolo import export_ultralytics

_FILES = {  # what follows OUT in the names of a format's files, besides OUT.json
    "mmdet": ("", ".py"),
    "detectron2": ("", ".yaml"),
    "transformers": ("/model.safetensors", "/config.json", "/preprocessor_config.json"),
}


def export(weights: str | Path, out: str | Path, format: str | None = None, **options: Any) -> Path:
    """Write the backbone of `weights` to `out`, and its description to OUT.json.

    Args:
        format: One of `FORMATS`. By default 'native', or 'onnx' when `out` ends in .onnx.
            With 'transformers', `out` is a folder, and a `detr` run is written whole.
        options: `recipe` ('coco' or 'voc') picks the config that is written for detectron2 and
            mmdet. For ONNX, see `export_onnx`.
    """
    weights, out = weights_name(weights), Path(out).expanduser()
    format = format or ("onnx" if is_onnx(out) else "native")
    _check(out, format, options)
    names = [out.name + ending for ending in (*_FILES.get(format, [""]), ".json")]
    output = Output(out.parent, "export", out.name, files_behind(weights))
    with output.draft(*names, prune=True) as draft:
        if format == "onnx":
            from selfsup.deploy.onnx.export import export_onnx

            export_onnx(weights, draft / out.name, **options)
        else:
            write_backbone(weights, draft / out.name, format, **options)
        architecture = read_json(sidecar_path(draft / out.name))["architecture"]
        written = [str(out.parent / name) for name in names if (draft / name).exists()]
    logger.info(f"Wrote {architecture} ({format}): {', '.join(written)}")
    return out


def write_backbone(weights: str | Path, out: Path, format: str = "native", **options: Any) -> None:
    backbone = load_backbone(weights)
    backbone.preprocessing = replace(
        backbone.preprocessing, converted=not backbone.preprocessing.is_ours
    )
    description = {
        "export_format": format,
        "architecture": name_of(backbone),
        **backbone.preprocessing.to_dict(),
        "out_features": backbone.out_features,
        "backbone": backbone.spec,
        "seen": backbone.seen_images.to_dict(),
    }
    if format == "native":
        save_native(
            backbone.spec, state_of(backbone), backbone.preprocessing, out, backbone.seen_images
        )
    elif format == "ultralytics":
        description |= export_ultralytics(backbone, out).to_dict()
    elif format in ("torchvision", "timm", "transformers"):
        if format == "transformers" and is_detr_run(str(weights)):
            converted = export_detector(str(weights), backbone, out)
        elif format == "transformers":
            converted = export_transformers(backbone, out)
        else:
            converted = (to_timm if format == "timm" else to_torchvision)(backbone)
            save_state(converted.state, out)
        description["architecture"] = converted.architecture
        description["arguments"] = converted.arguments
        description["backbone"] = {**backbone.spec, **converted.spec_changes}
    else:
        write = export_mmdet if format == "mmdet" else export_detectron2
        write(backbone, out, **options)
    write_sidecar(out, description)


def _check(out: Path, format: str, options: dict[str, Any]) -> None:
    if format not in FORMATS:
        raise SelfsupError(f"Unknown format '{format}'. {suggest(format, FORMATS)}")
    if format == "transformers":
        if out.is_file() or owner_of(out) or out.name in ("", ".."):
            raise SelfsupError(f"--format transformers writes a folder of its own, not {out}.")
    elif out.is_dir():
        raise SelfsupError(f"{out} is a folder. Name a file, such as {out / 'backbone.pth'}.")
    if is_onnx(out) and format != "onnx":
        raise SelfsupError(f"{out} is named like an ONNX model. Use --format onnx, or .pth.")
    for key in options:
        formats = ("mmdet", "detectron2") if key == "recipe" else ("onnx",)
        if format not in formats:
            raise SelfsupError(f"The option '{key}' is for --format {' or '.join(formats)}.")
