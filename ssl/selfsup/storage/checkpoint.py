"""The checkpoint file: plain data and tensors, so that opening one never runs code."""

from __future__ import annotations

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path
from selfsup.storage.records import check_version
from selfsup.storage.weights_stand_ins import refused_names, standing_in

FORMAT = "selfsup.checkpoint"
FORMAT_VERSION = 2  # 1 has `held_out` in place of `seen`: see `Seen.of_checkpoint`


class DamagedFile(SelfsupError):
    """The file is cut short or its bytes have changed."""


def plain(value: Any) -> Any:
    """`value` as the built-in types and CPU tensors that `weights_only=True` accepts."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(item) for item in value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Path):
        return str(value)
    # Functions and data sets in a config: recorded by name, never restored.
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def save_tensors(content: Mapping[str, Any], path: str | Path) -> None:
    """`torch.save`, atomically."""
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch reports a failed write as a wrong position while it closes the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _verify(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum does not match")


def is_sound(path: Path) -> bool:
    """Whether a file that `save_tensors` wrote is there, whole and unchanged."""
    try:
        _verify(path)
    except Exception:  # zipfile has no one error for a damaged file
        return False
    return True


def load_tensors(path: str | Path, *, stand_ins: bool = False) -> Any:
    """`torch.load` on the CPU, restricted to plain data, after checking the file's checksums.

    With `stand_ins`, other Python objects in the file become inert placeholders, not an error.
    """
    path = Path(path)
    if not path.is_file():
        raise SelfsupError(f"No such file: {path}")
    names: list[str] = []
    try:
        if zipfile.is_zipfile(path):
            _verify(path)
        names = refused_names(path)
        with standing_in(names if stand_ins else []), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise SelfsupError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # torch has no one error for a damaged file
        if names and isinstance(error, pickle.UnpicklingError):
            raise SelfsupError(
                f"{path} holds Python objects besides tensors, and loading them could run code. "
                "If you trust it, save its state dict alone with torch.save and pass that file."
            ) from error
        raise DamagedFile(f"{path} is damaged or is not a weights file.") from error


def save_checkpoint(content: Mapping[str, Any], path: str | Path) -> None:
    save_tensors({"format": FORMAT, "format_version": FORMAT_VERSION, **plain(content)}, path)


def is_checkpoint(content: Any, path: str | Path) -> bool:
    """Whether loaded `content` is a selfsup checkpoint. One from a newer release is an error."""
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return False
    check_version(content.get("format_version"), FORMAT_VERSION, path)
    return True


def epochs_done(path: Path) -> float | None:
    """How far a resumable checkpoint is, without reading its tensors. None if it is damaged.

    Iterations do not compare, since those of an epoch change with the number of processes.
    """
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["resume"]
        return state["iter"] / state["steps_per_epoch"]
    except Exception:  # torch has no one error for a damaged file
        return None


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    content = load_tensors(path)
    if not is_checkpoint(content, path):
        raise SelfsupError(f"{path} is not a selfsup checkpoint. To start from it, use --weights.")
    return content
