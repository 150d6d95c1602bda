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

# Version 1 has no `least_iters`, and no `effects` beside the scores.
FORMAT_VERSION = 2


def claim(folder: Path, settings: Mapping[str, Any], least_iters: int) -> int:
    """Refuse to mix schedules or labels in one table. Returns the `least_iters` that it keeps."""
    now = json.loads(json.dumps(plain(settings)))
    earlier = read_json_or_empty(folder / "settings.json")
    version = earlier.get("format_version", 1)
    check_version(version, FORMAT_VERSION, folder)
    if not earlier or not any(folder.glob("*/*/seed_*/last_checkpoint")):
        head = {"format_version": FORMAT_VERSION, "least_iters": least_iters}
        write_json(folder / "settings.json", {**head, **now})
        return least_iters
    if version == 1:  # recipes have gained keys since
        known, recipe = flatten(earlier.get("recipe", {})), flatten(now["recipe"])
        earlier["recipe"] = known
        now["recipe"] = {key: recipe.get(key, known[key]) for key in known}
    if changed := [key for key, value in now.items() if earlier.get(key) != value]:
        raise SelfsupError(
            f"{folder} holds a comparison with a different {' and '.join(changed)}. "
            "Repeat its settings to resume it, or choose another --work-dir."
        )
    return earlier.get("least_iters", 0)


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
