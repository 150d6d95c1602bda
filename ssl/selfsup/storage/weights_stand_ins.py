"""Inert stand-ins for the Python objects in other projects' checkpoints.

mmengine pickles its log buffers beside the weights, and Lightning its hyperparameters. torch's
restricted unpickler stays in charge: it is told that each unknown name means a stand-in, so
nothing that the file names is imported or called.
"""

from __future__ import annotations

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

_MAX_NAMES = 100


class _Object:
    name = ""

    def __new__(cls, *arguments: Any) -> Any:
        if arguments:
            return super().__new__(cls)
        # Dict subclasses are made without arguments, and torch fills only dicts that it knows.
        # It also gives this kind the attributes of whatever object it stands for.
        made: Any = OrderedDict()
        made._stands_for = cls.name
        return made

    def __setstate__(self, state: Any) -> None:
        pass


class _Dict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(arguments[0] if arguments and isinstance(arguments[0], dict) else ())


class _List:
    def __new__(cls, *arguments: Any) -> Any:
        return []


def _stand_in(name: str) -> type:
    if not name.startswith("torch.nn."):  # ModuleList and ModuleDict are objects
        if name.lower().endswith("dict"):
            return _Dict
        if name.lower().endswith(("list", "deque")):
            return _List
    return type("Object", (_Object,), {"name": name})


def class_of(value: Any) -> str:
    """The full name of the class that `value` stands in for. Empty if it is no stand-in."""
    return getattr(value, "_stands_for", "")


def load_with_stand_ins(path: Path) -> Any:
    """`torch.load(weights_only=True)`, with a stand-in for each global that it refuses."""
    names: list[str] = []
    while True:
        try:
            with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            refused = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if not refused or len(names) > _MAX_NAMES:
                raise
            names.append(refused[1] if "." in refused[1] else f"builtins.{refused[1]}")
            if len(names) == 1:  # saves reading a large file once for each name
                try:
                    names += torch.serialization.get_unsafe_globals_in_checkpoint(path)
                except ValueError:
                    pass  # the format before torch 1.6, whose tensors come last anyway
