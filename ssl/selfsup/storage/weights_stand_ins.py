"""Inert stand-ins for the Python objects in other projects' checkpoints.

mmengine pickles its log buffers beside the weights, and Lightning its hyperparameters. torch's
restricted unpickler stays in charge: it is told that each unknown name means a stand-in, so
nothing that the file names is imported or called.
"""

from __future__ import annotations

import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import _weights_only_unpickler as unpickler


class _Object:
    name = ""

    def __new__(cls, *arguments: Any) -> Any:
        if arguments:
            return super().__new__(cls)
        # An object made without arguments may be a dict subclass. An OrderedDict suits both
        # cases, because torch lets the file set its items and its attributes.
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


def refused_names(path: Path) -> list[str]:
    """The classes and functions that a torch file names and `weights_only=True` refuses."""
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:  # before torch 1.6: three pickles of header, then the content
        names = set().union(*(unpickler.get_globals_in_pkl(file) for _ in range(4)))
    return list(names - unpickler._get_allowed_globals().keys())


def standing_in(names: Iterable[str]) -> AbstractContextManager[None]:
    """Within this block, torch's restricted unpickler builds a stand-in for each of `names`."""
    return torch.serialization.safe_globals([(_stand_in(name), name) for name in names])
