"""The folder of a `transfer` comparison: its settings, and the scores of each of its runs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.storage.atomic import write_json
from selfsup.storage.checkpoint import plain
from selfsup.storage.flat import flatten
from selfsup.storage.records import check_version, read_json_or_empty
from selfsup.storage.work_folders import check_work_dir

# Version 1 has no `least_iters`, and no `effects` beside the scores. Up to version 2, a hold-out
# was drawn by the order of the files.
FORMAT_VERSION = 3
_TRAINING = (
    *("model", "train_dataloader", "train_cfg", "optim_wrapper", "auto_scale_lr"),
    *("param_scheduler", "amp", "custom_hooks", "default_hooks"),
)


def claim(folder: Path, settings: Mapping[str, Any], least_iters: int) -> int:
    """Refuse to mix schedules or labels in one table. Returns the `least_iters` that it keeps."""
    check_work_dir(folder, "transfer")
    now = json.loads(json.dumps(plain(settings)))
    earlier = read_json_or_empty(folder / "settings.json")
    version = earlier.get("format_version", 1)
    check_version(version, FORMAT_VERSION, folder)
    if not earlier or not any(folder.glob("*/*/seed_*/last_checkpoint")):
        head = {"format_version": FORMAT_VERSION, "least_iters": least_iters}
        write_json(folder / "settings.json", {**head, **now})
        return least_iters
    if version < 3:  # recipes have gained keys since
        known, recipe = flatten(earlier.get("recipe", {})), flatten(now["recipe"])
        earlier["recipe"] = known
        now["recipe"] = {key: recipe.get(key, known[key]) for key in known}
    if changed := [key for key, value in now.items() if earlier.get(key) != value]:
        raise SelfsupError(
            f"{folder} holds a comparison with a different {' and '.join(changed)}. "
            "Repeat its settings to resume it, or choose another --work-dir."
        )
    return earlier.get("least_iters", 0)


def earlier_runs(folder: Path) -> list[str]:
    """One run of a folder before version 3, whose hold-out its further runs must share."""
    if read_json_or_empty(folder / "settings.json").get("format_version", 1) >= 3:
        return []
    pointers = sorted(folder.glob("*/*/seed_*/last_checkpoint"))
    return [str(pointer.parent) for pointer in pointers[:1]]


def earlier_recipe(folder: Path, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The sections that such a folder was trained with, if `recipe` is today's form of them.

    Recipes have changed their defaults since, and one table must not mix the two.
    """
    stored = read_json_or_empty(folder / "settings.json").get("recipe", {})
    then, now = (flatten(plain(each.get("model", {}))) for each in (stored, recipe))
    if not earlier_runs(folder) or any(
        now.get(key) != then[key] for key in ("type", "frozen") if key in then
    ):
        return {}
    return {key: stored[key] for key in _TRAINING if key in stored}


def read_scores(path: Path, truth: str) -> tuple[dict[str, float], dict[str, Any]] | None:
    """A run's scores and each image's effects on them, if scored on the labels `truth`."""
    scores = read_json_or_empty(path)
    if scores.pop("truth", None) != truth or "effects" not in scores:
        return None
    effects = scores.pop("effects")
    return scores, effects


def write_scores(
    path: Path, truth: str, scores: Mapping[str, float], effects: Mapping[str, Any]
) -> None:
    write_json(path, {**scores, "truth": truth, "effects": effects})
