"""Take a backbone away: as our own file, for another framework, or as ONNX."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from selfsup.console import logger
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.checkpoint import is_checkpoint, load_tensors
from selfsup.storage.export import save_native, save_state, write_sidecar
from selfsup.storage.file_kinds import FORMATS, is_onnx
from selfsup.storage.run_folder import holds_run
from selfsup.weights.exporters.classification import name_of, state_of, to_timm, to_torchvision
from selfsup.weights.exporters.detection import export_detectron2, export_mmdet
from selfsup.weights.exporters.transformers import export_transformers
from selfsup.weights.load import load_backbone, weights_name
from selfsup.weights.yolo import export_ultralytics


def export(weights: str | Path, out: str | Path, format: str | None = None, **options: Any) -> Path:
    """Write the backbone of `weights` to `out`, and its description to OUT.json.

    Args:
        format: One of `FORMATS`. By default 'native', or 'onnx' when `out` ends in .onnx.
            With 'transformers', `out` is a folder.
        options: `recipe` ('coco' or 'voc') picks the config that is written for detectron2 and
            mmdet. For ONNX, see `export_onnx`.
    """
    weights, out = weights_name(weights), Path(out).expanduser()
    format = format or ("onnx" if is_onnx(out) else "native")
    _check(weights, out, format, options)
    if format == "onnx":
        from selfsup.deploy.onnx.export import export_onnx

        return export_onnx(weights, out, **options)
    backbone = load_backbone(weights)
    description = {
        "export_format": format,
        "architecture": name_of(backbone),
        **backbone.preprocessing.to_dict(),
        "out_features": backbone.out_features,
        "backbone": backbone.spec,
    }
    written = [out]
    if format == "native":
        save_native(backbone.spec, state_of(backbone), backbone.preprocessing, out)
    elif format == "ultralytics":
        description |= export_ultralytics(backbone, out).to_dict()
    elif format in ("torchvision", "timm", "transformers"):
        if format == "transformers":
            converted = export_transformers(backbone, out)
        else:
            converted = (to_timm if format == "timm" else to_torchvision)(backbone)
            save_state(converted.state, out)
        description["architecture"] = converted.architecture
        description["arguments"] = converted.arguments
        description["backbone"] = {**backbone.spec, **converted.spec_changes}
    else:
        write = export_mmdet if format == "mmdet" else export_detectron2
        written.append(write(backbone, out, **options))
    written.append(write_sidecar(out, description))
    logger.info(f"Wrote {description['architecture']} ({format}): {', '.join(map(str, written))}")
    return out


def _check(weights: str | Path, out: Path, format: str, options: dict[str, Any]) -> None:
    if format not in FORMATS:
        raise SelfsupError(f"Unknown format '{format}'. {suggest(format, FORMATS)}")
    if format == "transformers":
        if out.is_file() or holds_run(out) or out.name in ("", ".."):
            raise SelfsupError(f"--format transformers writes a folder of its own, not {out}.")
    elif out.is_dir():
        raise SelfsupError(f"{out} is a folder. Name a file, such as {out / 'backbone.pth'}.")
    if is_onnx(out) and format != "onnx":
        raise SelfsupError(f"{out} is named like an ONNX model. Use --format onnx, or .pth.")
    for key in options:
        formats = ("mmdet", "detectron2") if key == "recipe" else ("onnx",)
        if format not in formats:
            raise SelfsupError(f"The option '{key}' is for --format {' or '.join(formats)}.")
    source = Path(weights).expanduser()
    if out.exists() and source.exists() and any(map(out.samefile, (source, source.parent))):
        raise SelfsupError(f"Exporting to {out} would overwrite its source. Name another file.")
    if out.is_file() and _is_training_checkpoint(out):
        raise SelfsupError(f"Exporting to {out} would overwrite a checkpoint. Name another file.")


def _is_training_checkpoint(path: Path) -> bool:
    try:
        return is_checkpoint(load_tensors(path), path)
    except SelfsupError:
        return False
