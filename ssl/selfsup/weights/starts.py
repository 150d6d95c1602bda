"""The backbones that `transfer` compares: those named, what they began as, and random ones."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from selfsup.console import warn_once
from selfsup.errors import SelfsupError
from selfsup.models.build import architecture
from selfsup.storage import auto
from selfsup.storage.records import read_json_or_empty
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.weights.load import load_backbone


@dataclass(frozen=True)
class Contender:
    """A backbone to fine-tune. Without `weights` it is random.

    Attributes:
        key: Names its folder by content, so that changed weights are never taken as done.
        baseline: The key of the random start with its architecture.
        origin: The key of the weights that its own run started from.
    """

    name: str
    key: str
    spec: dict[str, Any]
    weights: str | None = None
    baseline: str | None = None
    origin: str | None = None


def find_starts(weights: Sequence[str | Path]) -> list[Contender]:
    """The random starts, then the origins that were not named, then `weights`."""
    randoms: dict[str, Contender] = {}

    def opened(source: str) -> Contender:
        backbone = load_backbone(source)
        spec, state = architecture(backbone.spec), backbone.state_dict()
        shapes = [(key, tuple(value.shape)) for key, value in state.items()]
        baseline = "random-" + _digest(repr((shapes, backbone.strides)).encode())
        random = Contender(f"random {spec.get('name', spec['type'])}", baseline, spec)
        randoms.setdefault(baseline, random)
        content = (value.to(torch.float32).numpy().tobytes() for value in state.values())
        stem = re.sub(r"[^\w.-]+", "_", os.path.basename(os.path.abspath(source)))
        return Contender(source, f"{stem}-{_digest(*content)}", spec, source, baseline)

    named = [opened(source) for source in dict.fromkeys(map(str, weights))]
    named = [start for start in named if not start.name.startswith("random:")]
    origins: list[Contender] = []
    for place, start in enumerate(named):
        if found := _origin(start.name):
            origin = replace(opened(found[0]), name=f"{found[1]} (start of {start.name})")
            twins = (other for other in (*named, *origins) if other.key[-8:] == origin.key[-8:])
            twin = next(twins, origin)
            if twin is origin:
                origins.append(origin)
            if twin is not start:
                named[place] = replace(start, origin=twin.key)
    names = [start.name for start in randoms.values()]
    if len(set(names)) < len(names):
        randoms = {key: replace(s, name=f"{s.name} {key[-8:]}") for key, s in randoms.items()}
    return [*randoms.values(), *origins, *named]


def _run_of(weights: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]] | None:
    """The folder and the config of a run, or of a checkpoint's run."""
    path = Path(weights).expanduser()
    if (path / auto.FILE_NAME).is_file():
        path = auto.Search.open(path).winning_run or path
    if path.is_dir() and not (path / "initial.pth").is_file():
        try:
            path = resolve_checkpoint(path)
        except SelfsupError:  # a repository
            return None
    if not path.is_dir() and not re.fullmatch(r"(best(_.+)?|(epoch|iter)_\d+)\.pth", path.name):
        return None
    folder = path if path.is_dir() else path.parent
    config = read_json_or_empty(folder / "config.json")
    return (folder, config) if config else None


def _origin(weights: str) -> tuple[str, str] | None:
    """The file and the name of the weights that their run started from."""
    if (found := _run_of(weights)) is None:
        return None
    folder, name = found[0], found[1].get("weights")
    if not name or str(name).startswith("random:"):
        return None
    if not (folder / "initial.pth").is_file():
        warn_once(f"{folder} has lost its initial.pth. To compare with its start, add {name}.")
        return None
    return str(folder / "initial.pth"), str(name)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]
