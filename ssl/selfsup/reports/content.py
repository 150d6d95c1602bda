"""The plain data that a report is drawn from."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from selfsup.errors import SelfsupError
from selfsup.evaluation import names
from selfsup.storage import metrics
from selfsup.storage.run_folder import read_summary
from selfsup.tasks.results import Example

# The keys of `data` that decide which images are scored, besides the source.
_SPLIT_KEYS = {"holdout": 0.1, "split_seed": 0, "columns": None}


@dataclass(frozen=True)
class Sample:
    """An image, (H, W, 3) uint8 RGB, with its file's name and its class."""

    name: str
    pixels: np.ndarray
    label: str | None = None


@dataclass(frozen=True)
class Embedding:
    """The neighbours and the map of a run's samples under one checkpoint.

    Attributes:
        neighbours: (rows, k) sample numbers, nearest to each of the first samples.
        positions: (N, 2) places of the first N samples on a map.
    """

    title: str
    neighbours: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class ClassChart:
    """A score for each class, from 0 to `full`, and the same before training where known."""

    caption: str
    full: float
    after: Mapping[str, float]
    before: Mapping[str, float] = field(default_factory=dict)


class Point(NamedTuple):
    epoch: float
    value: float  # NaN where the score was not finite
    row: Mapping[str, Any]

    def interval(self, key: str) -> tuple[float, float] | None:
        low, high = (_number(self.row.get(f"{key}_{end}")) for end in ("low", "high"))
        return (low, high) if low <= high else None


@dataclass
class RunContent:
    """One run: its metrics.jsonl, config.json and run.json, and whatever pictures could be made.

    Attributes:
        views: One strip for each training image: the image, and then its views.
        patches: One strip for each image: the image, and then its patch features as colours.
        notes: Why some part is missing.
    """

    name: str
    rows: list[dict[str, Any]]
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    views: list[np.ndarray] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    embeddings: list[Embedding] = field(default_factory=list)
    class_scores: ClassChart | None = None
    predictions: Sequence[Example] = ()
    notes: list[str] = field(default_factory=list)
    patches: list[np.ndarray] = field(default_factory=list)
    pseudo_labels: Sequence[Example] = ()

    def logged(self, prefix: str) -> list[str]:
        """The main keys that start with `prefix`, in the order in which they first appear."""
        lowest: dict[str, float] = {}
        for row in self.rows:
            for key in row:
                if key.startswith(prefix):
                    lowest[key] = min(lowest.get(key, math.inf), _number(row[key]))
        return names.main_keys(lowest)

    def series(self, key: str) -> list[Point]:
        # A line's `epoch` is the one it falls in, so the lines that end an epoch show its length.
        # A resume with another batch size changes that length.
        trained = (row for row in self.rows if row["epoch"] and row["iter"])
        lengths = {row["epoch"]: row["iter"] / row["epoch"] for row in trained}
        if lengths:  # the last epoch may be unfinished
            lengths[max(lengths)] = self.summary.get("iters_per_epoch") or max(lengths.values())

        def place(row: dict[str, Any]) -> float:
            return min(
                max(row["iter"] / lengths.get(row["epoch"], 1), row["epoch"] - 1), row["epoch"]
            )

        return [Point(place(row), _number(row[key]), row) for row in self.rows if key in row]

    @property
    def monitor(self) -> str | None:
        """The key, with `val/`, that the run is judged by."""
        keys = self.logged("val/")
        named = "val/" + str(self.summary.get("monitor")).removeprefix("val/")
        return named if named in keys else min(keys, key=names.importance, default=None)

    @property
    def scored_on(self) -> str:
        """The validation data in words. Scores compare only where this is the same."""
        data = self._scored_data()
        split = (
            f"{k}={data[k]}" for k, usual in _SPLIT_KEYS.items() if data.get(k, usual) != usual
        )
        return ", ".join([str(data.get("val_source") or data.get("source") or "unknown"), *split])

    def _scored_data(self) -> dict[str, Any]:
        data = dict(self.config.get("data") or {})
        name = (self.monitor or "").removeprefix("val/").rpartition("/")[0] or None
        for hook in self.config.get("custom_hooks") or ():
            if isinstance(hook, dict) and "ValidateHook" in str(hook.get("type")):
                own = hook.get("data") or hook.get("dataset")
                if hook.get("name") == name and isinstance(own, dict):
                    data |= {"val_source": None, **own} if own.get("source") else own
        return data


def read_run(folder: str | os.PathLike[str], name: str | None = None) -> RunContent:
    """A run folder's figures. Nothing in it is executed."""
    folder = Path(folder)
    if not (folder / metrics.FILE_NAME).is_file():
        raise SelfsupError(f"{folder} is not a run folder: it has no {metrics.FILE_NAME}.")
    rows = metrics.read_metrics(folder)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not all(_is_number(row.get(k)) for k in ("epoch", "iter")):
            raise SelfsupError(
                f"{folder / metrics.FILE_NAME}, line {number}: no epoch and iter. Remove that line."
            )
    rows = [*rows[:-1], *map(_as_trained, rows[-1:])]
    content = RunContent(name or folder.resolve().name, rows, summary=read_summary(folder))
    try:
        content.config = dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        content.notes.append("config.json cannot be read, so there are no pictures.")
    content.class_scores = _logged_class_scores(rows)
    return content


def _as_trained(row: dict[str, Any]) -> dict[str, Any]:
    """Where selftrain went back to its probe, the curves still end with the trained model."""
    ours, probe = row.get("val/selftrain_top1"), row.get("val/probe_top1")
    if not _is_number(ours) or not row.get("val/probe_kept", _number(probe) > _number(ours)):
        return row
    kept = {key: value for key, value in row.items() if not key.startswith("val/head0_")}
    trained = {
        key.replace("/selftrain_", "/head0_", 1): value
        for key, value in row.items()
        if key.startswith("val/selftrain_")
    }
    return {**kept, **trained, "val/probe_kept": 1}


def _logged_class_scores(rows: Sequence[dict[str, Any]]) -> ClassChart | None:
    when = "at the last validation"
    if rows and rows[-1].get("pool/start_kept"):
        when = "of the start, which this run holds"
        rows = [row for row in rows if row.get("pool/start")]
    for start, (what, full) in names.PER_CLASS.items():
        prefix = f"val/{start}"
        by_step = {
            row["iter"]: {
                key.removeprefix(prefix): value
                for key, value in row.items()
                if key.startswith(prefix) and _is_number(value)
            }
            for row in rows
        }
        if last := max((step for step, scores in by_step.items() if scores), default=0):
            return ClassChart(f"{what} {when}.", full, by_step[last], by_step.get(0, {}))
    return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _number(value: Any) -> float:
    return float(value) if _is_number(value) else math.nan
