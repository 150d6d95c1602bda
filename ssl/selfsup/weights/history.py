"""What any WEIGHTS say about their training: the images they saw, and how those were read."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.checkpoint import is_checkpoint, load_tensors
from selfsup.storage.export import is_native, sidecar_path
from selfsup.storage.file_kinds import is_onnx
from selfsup.storage.records import read_json_or_empty
from selfsup.storage.run_folder import holds_run, resolve_checkpoint
from selfsup.storage.seen import Seen
from selfsup.weights.repository import WEIGHT_FILES

ONNX_KEY = "selfsup.history"
_EXPORTED = ("mask_values", "pages")  # the keys of `data` without which files are read otherwise


@dataclass(frozen=True)
class History:
    """It is empty for weights from elsewhere.

    Attributes:
        tile: The `data.tile` of a classifier, which means nothing on whole scenes.
        data: The `data` section of a checkpoint's config. An ONNX export keeps `_EXPORTED`.
    """

    seen: Seen = field(default_factory=Seen)
    tile: int | None = None
    data: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The keys that an export and its sidecar store."""
        stated = {"tile": self.tile, **{key: self.data.get(key) for key in _EXPORTED}}
        return {"seen": self.seen.to_dict(), **{k: value for k, value in stated.items() if value}}


def seen_by(*weights: Any) -> Seen:
    """The joint record of any WEIGHTS, ONNX files or loaded backbones."""
    seen = Seen()
    for each in weights:
        is_name = isinstance(each, str | os.PathLike)
        seen |= history_of(each).seen if is_name else getattr(each, "seen_images", Seen())
    return seen


def history_of(weights: str | os.PathLike[str]) -> History:
    """A file that cannot be read has none. Whatever opens its model says what is wrong."""
    path, content = Path(weights).expanduser(), None
    with contextlib.suppress(SelfsupError):
        if path.is_dir() and (holds_run(path) or any(path.glob("*.pth"))):
            path = resolve_checkpoint(path)
        if not is_onnx(path):
            content = load_tensors(path)
    return history_in(content, path)


def history_in(content: Any, path: Path) -> History:
    """The history in the loaded `content` of the file `path`, or else in its sidecar."""
    if is_checkpoint(content, path):
        data = (content.get("config") or {}).get("data") or {}
        is_classifier = "multi_label" in (content.get("model") or {})
        return History(
            Seen.of_checkpoint(content, path), data.get("tile") if is_classifier else None, data
        )
    stored = content if is_native(content, path) else read_json_or_empty(sidecar_path(path))
    if "seen" not in stored and is_onnx(path) and path.is_file():
        stored = _embedded(path)
    if "seen" not in stored and path.name in WEIGHT_FILES:  # in an export to transformers
        stored = read_json_or_empty(sidecar_path(path.absolute().parent))
    data = {key: stored[key] for key in _EXPORTED if key in stored}
    return History(Seen.from_dict(stored.get("seen"), path), stored.get("tile"), data)


def _embedded(path: Path) -> dict[str, Any]:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise missing_extra("ONNX", "onnx") from error
    with contextlib.suppress(OSError, DecodeError):
        for entry in onnx.load(str(path), "protobuf", load_external_data=False).metadata_props:
            if entry.key == ONNX_KEY:
                return dict(json.loads(entry.value))
    return {}
