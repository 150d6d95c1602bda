"""Pickles of numpy arrays, detectron2's and CIFAR's, read without importing what they name."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path
from selfsup.storage.checkpoint import DamagedFile

_NUMBERS = {"f2", "f4", "f8", "u1", "i4", "i8"}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # numpy 2 pickles arrays through a private module that older releases lack.
        array = value.numpy()
        return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


def write_array_pickle(content: Mapping[str, Any], path: Path) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        _Pickler(file, protocol=4).dump(dict(content))


class _Call:
    """Records the arguments and the state that numpy would have been given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class RunsCode(pickle.UnpicklingError):
    """The pickle names something other than arrays and plain containers."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin1")
        if module.partition(".")[0] == "numpy" or name == "bytearray":
            return type("Call", (_Call,), {})  # a new class each time, since the file can modify it
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        raise RunsCode(f"it asks to run {module}.{name}")


def _array(call: Any) -> np.ndarray:
    if call.state is not None:
        _, shape, dtype, fortran, data = call.state
    elif isinstance(call.arguments[0], tuple):
        (shape, dtype, data), fortran = call.arguments, False
    else:  # protocol 5
        data, dtype, shape, order = call.arguments
        fortran = order == "F"
    code = dtype.arguments[0] if isinstance(dtype, _Call) else dtype.removeprefix("<")
    if code not in _NUMBERS:
        raise ValueError(code)
    data = data.arguments[0] if isinstance(data, _Call) else data
    array = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, code)
    return array.reshape(shape, order="F" if fortran else "C")


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {_decoded(key): _decoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin1")
    is_array = isinstance(value, _Call) and (value.state is not None or len(value.arguments) > 2)
    return _array(value) if is_array else value


def unpickle(path: Path) -> Any:
    """A pickle of Python 2 or 3, with read-only arrays, and with its byte strings as text."""
    with path.open("rb") as file:
        return _decoded(_Unpickler(file, encoding="latin1").load())


def read_array_pickle(path: Path) -> dict[str, torch.Tensor]:
    """The arrays under the file's `model` key, or at its top."""
    try:
        content = unpickle(path)
        arrays = content.get("model", content).items()
        return {k: torch.from_numpy(v.copy()) for k, v in arrays if isinstance(v, np.ndarray)}
    except RunsCode as error:
        raise SelfsupError(f"Loading {path} could run code: {error}.") from None
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DamagedFile(f"{path} is damaged or is not a weights file.") from error
