"""Reading weights files of any origin. None of them can run code."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.array_pickle import read_array_pickle
from selfsup.storage.checkpoint import DamagedFile, load_tensors
from selfsup.storage.file_kinds import is_onnx
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.seen import Seen

_OTHER_FORMATS = {
    ".distcp": "one shard of a torch.distributed checkpoint",
    ".h5": "a Keras file",
    ".keras": "a Keras file",
    ".msgpack": "a Flax file",
    ".npz": "a numpy archive",
    ".pt2": "a torch.export archive",
}


@dataclass
class Weights:
    """A backbone's spec, its tensors (None: random) and the input it expects (None: unknown)."""

    spec: dict[str, Any]
    state: dict[str, Tensor] | None
    preprocessing: Preprocessing | None
    seen: Seen = field(default_factory=Seen)


def read_weights_file(path: Path) -> Any:
    """The content of a .safetensors file, of detectron2's .pkl, or else of a torch file."""
    if is_onnx(path):
        raise SelfsupError(f"{path} is an ONNX model. Pass the weights it was exported from.")
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        if path.suffix == ".pkl" and not zipfile.is_zipfile(path):  # torch.save writes a zip
            return read_array_pickle(path)
        return load_tensors(path, stand_ins=True)
    except OSError as error:
        raise SelfsupError(f"Cannot read {path}: {error.strerror or error}.") from error
    except DamagedFile as error:
        if kind := _other_format(path):
            raise SelfsupError(
                f"{path} is {kind}, which selfsup does not read. Load it in its own library, and "
                "pass a PyTorch state dict that torch.save wrote."
            ) from None
        raise DamagedFile(
            f"{error} Its extension must say what it is: .safetensors, .pkl for detectron2's, or "
            ".pth for torch's. If it is a Git LFS pointer, run `git lfs pull`."
        ) from error


def _other_format(path: Path) -> str | None:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            return "a TorchScript archive"
    return _OTHER_FORMATS.get(path.suffix)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ModuleNotFoundError as error:
        raise missing_extra("safetensors", "timm") from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise DamagedFile(f"{path} is damaged or is not a weights file.") from error


def read_preprocessing(values: Mapping[str, Any] | None, source: Path) -> Preprocessing | None:
    """The preprocessing that a file states, checked."""
    if not values:
        return None
    try:
        read = Preprocessing.from_dict(values)
        valid = (
            values.get("channel_order", "RGB") in ("RGB", read.to_dict()["channel_order"])
            and isinstance(read.image_size, int)
            and min(read.image_size, read.crop_ratio, *read.std) > 0
            and len(read.mean) == len(read.std) == read.channels
            and all(math.isfinite(value) and abs(value) <= 1 for value in read.mean + read.std)
        )
    except (TypeError, ValueError, AttributeError):
        valid = False
    if not valid:
        raise SelfsupError(
            f"The preprocessing stated for {source} is invalid. It needs RGB or stated pixels, a "
            "positive image_size and crop_ratio, and a mean and std on the 0 to 1 scale for each "
            "channel."
        )
    return read
