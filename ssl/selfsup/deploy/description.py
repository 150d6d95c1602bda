"""The description that is stored beside an ONNX model, or in it."""

from __future__ import annotations

from pathlib import Path

from selfsup.storage.export import read_sidecar, sidecar_path
from selfsup.storage.weights import read_preprocessing
from selfsup.tasks.description import Description
from selfsup.tasks.foreign import infer_description
from selfsup.tasks.ports import Signature


def stored_description(
    path: Path, signature: Signature | None, detr: str | None = None
) -> Description | None:
    """From the JSON beside `path`, else the copy in the model. None if there is neither.

    A JSON written by hand needs only the keys that differ from what would be assumed.
    `detr` overrides the JSON's DETR rule.
    """
    sidecar = sidecar_path(path)
    embedded = signature.embedded if signature else None
    if not sidecar.is_file():
        return None if embedded is None else Description.from_dict(embedded, path)
    values = read_sidecar(path)
    read_preprocessing(values, sidecar)
    if detr is not None:
        values["detr"] = detr
    if "classes" in values:
        values.setdefault("category_ids", range(len(values["classes"])))
    if signature is not None and "kind" not in values:
        values = (embedded or infer_description(signature, values.get("detr")).to_dict()) | values
    return Description.from_dict(values, sidecar)
