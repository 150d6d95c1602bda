"""The native export, and the OUT.json sidecar that every export has."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.atomic import atomic_path, write_json
from selfsup.storage.checkpoint import plain, save_tensors
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.records import check_version, read_json
from selfsup.storage.seen import Seen

NATIVE_FORMAT = "selfsup.backbone"
# Version 2 adds `seen`. A file without it has an empty record.
NATIVE_VERSION = SIDECAR_VERSION = 2


def save_state(state: Mapping[str, Tensor], out: Path) -> None:
    """A bare state dict, as safetensors if `out` has that extension."""
    if out.suffix != ".safetensors":
        save_tensors(dict(state), out)
        return
    try:
        from safetensors.torch import save
    except ModuleNotFoundError as error:
        raise missing_extra("safetensors", "timm") from error
    with atomic_path(out) as scratch:
        scratch.write_bytes(save({k: v.contiguous() for k, v in state.items()}, {"format": "pt"}))


def save_native(
    spec: Mapping[str, Any],
    state: Mapping[str, Tensor],
    preprocessing: Preprocessing,
    out: Path,
    seen: Seen | None = None,
) -> None:
    if out.suffix == ".safetensors":  # holds tensors only, so the sidecar describes it
        save_state(state, out)
        return
    content = {"backbone": spec, "preprocessing": preprocessing.to_dict(), "state_dict": state}
    content["seen"] = (seen or Seen()).to_dict()
    save_tensors({"format": NATIVE_FORMAT, "format_version": NATIVE_VERSION, **plain(content)}, out)


def is_native(content: Any, path: str | Path) -> bool:
    """Whether loaded `content` is a native export. One from a newer release is an error."""
    if not isinstance(content, dict) or content.get("format") != NATIVE_FORMAT:
        return False
    check_version(content.get("format_version"), NATIVE_VERSION, path)
    return True


def sidecar_path(out: str | Path) -> Path:
    return Path(f"{out}.json")


def write_sidecar(out: str | Path, description: Mapping[str, Any]) -> Path:
    """Write OUT.json beside the exported file `out`."""
    write_json(sidecar_path(out), {"format_version": SIDECAR_VERSION, **plain(description)})
    return sidecar_path(out)


def read_sidecar(out: str | Path) -> dict[str, Any]:
    """The OUT.json of the exported file `out`. One written by hand may leave out the version."""
    path = sidecar_path(out)
    if not path.is_file():
        raise SelfsupError(f"{path} is missing. Keep it beside {Path(out).name}, or export again.")
    description = read_json(path)
    check_version(description.get("format_version", 1), SIDECAR_VERSION, path)
    return description
