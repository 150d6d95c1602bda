"""The weights that `auto` may start from, and the teachers that it may distil from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfsup.engine.assembly import is_a
from selfsup.errors import SelfsupError
from selfsup.models.build import backbone_spec
from selfsup.storage.auto import Candidate
from selfsup.weights.load import load_backbone

_ASKED = ("weights", "teacher", "backbone", "task")
_TEACHER = "hf:facebook/dinov2-small"
_DETECTOR = "hf:facebook/detr-resnet-50"
_PUBLIC = {"resnet18": "timm:resnet18.a1_in1k", "resnet50": "timm:resnet50.a1_in1k"}


def starts_and_teachers(
    request: Mapping[str, Any], on_gpu: bool
) -> tuple[list[Candidate], list[str]]:
    """The candidates and notes on their choice. Only default weights may fail to load."""
    weights, teacher, backbone, task = (request[key] for key in _ASKED)
    notes: list[str] = []

    def available(name: str) -> bool:
        try:
            load_backbone(name)
        except SelfsupError as error:
            notes.append(f"{name} is not available: {error}")
            return False
        return True

    defaults = [_DETECTOR, _TEACHER] if task == "detection" else [_TEACHER]
    opened = {name: load_backbone(name) for name in (*weights, *([teacher] if teacher else []))}
    starts = list(dict.fromkeys(weights))
    teachers = [teacher] if teacher else list(filter(available, defaults))
    if backbone is not None:
        backbone_spec(backbone)  # refuses an unknown name
        others = [name for name in starts if not is_a(opened[name], backbone)]
        notes += [f"{name} is not a {backbone}, so it is only a teacher." for name in others]
        starts, teachers = [name for name in starts if name not in others], teachers + others
    if not starts:
        name = backbone or ("resnet50" if on_gpu else "resnet18")
        public = _PUBLIC.get(name, f"timm:{name.removeprefix('timm:')}")
        starts = [public] if available(public) else []
        if backbone is None and task == "backbone" and _TEACHER in teachers:
            starts.append(_TEACHER)
        if not starts:
            starts = [f"random:{name}"]
            notes.append(f"With no pretrained weights at hand, {name} is trained from scratch.")
    if backbone is None and task == "classification":
        starts = list(dict.fromkeys([*starts, *teachers]))
    candidates = [Candidate(name, "start", name) for name in starts]
    unique = dict.fromkeys(teachers)
    return candidates + [Candidate(f"teacher {name}", "teacher", name) for name in unique], notes


def starting_from(weights: str) -> dict[str, Any]:
    """For `train`. As `weights`, a random backbone would get the low rate of pretrained ones."""
    origin = "backbone" if weights.startswith("random:") else "weights"
    return {origin: weights.removeprefix("random:")}
