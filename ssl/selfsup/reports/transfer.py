"""The table and the picture of a transfer comparison."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.evaluation.names import heading
from selfsup.evaluation.outcomes import Measured
from selfsup.evaluation.significance import against
from selfsup.storage.atomic import atomic_path, write_json
from selfsup.weights.starts import Contender

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    """One start at one label fraction. Random starts have no difference, margin or verdict.

    Attributes:
        runs: All scores of each seed's run; `mean` and `std` are of the compared metric.
        difference: From the random start of the same architecture.
        margin: Half the width of the difference's 95% interval, over seeds and scored images.
        start: The name of the row that this run began from. `start_*` compare with that row.
    """

    name: str
    fraction: float
    runs: list[dict[str, float]]
    mean: float
    std: float | None
    difference: float | None = None
    margin: float | None = None
    verdict: str | None = None
    start: str | None = None
    start_difference: float | None = None
    start_margin: float | None = None
    start_verdict: str | None = None


@dataclass(frozen=True)
class Comparison:
    """`full` is the metric's highest value: 1 or 100."""

    metric: str
    split: str
    rows: list[Row]
    work_dir: Path
    full: float = 1

    def write(self) -> None:
        metric, rows = self.metric, self.rows
        content = {"metric": metric, "split": self.split, "rows": list(map(asdict, rows))}
        write_json(self.work_dir / "transfer.json", {"format_version": FORMAT_VERSION, **content})
        series: dict[str, dict[float, list[float]]] = {}
        for row in rows:
            series.setdefault(row.name, {})[row.fraction] = [scores[metric] for scores in row.runs]
        label = f"{heading(metric)} on {self.split}"
        plot_transfer(series, label, self.work_dir / "transfer.png")


def rows_of(
    starts: Sequence[Contender], fraction: float, runs: Mapping[str, list[Measured]], metric: str
) -> list[Row]:
    """`runs` has each seed's scores under a start's key."""
    names, rows = {start.key: start.name for start in starts}, []
    for start in starts:
        own = runs[start.key]
        values = [scores[metric] for scores in own]
        spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
        cells: list[Any] = [list(map(dict, own)), statistics.fmean(values), spread]
        if start.baseline is not None:
            cells += against(own, runs[start.baseline], metric)
        if start.origin is not None:
            cells += [names[start.origin], *against(own, runs[start.origin], metric)]
        rows.append(Row(start.name, fraction, *cells))
    return rows


def plot_transfer(
    series: Mapping[str, Mapping[float, Sequence[float]]], label: str, out: Path
) -> None:
    """`series[start][label fraction]` has a score for each seed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.8), layout="constrained")
    axes = figure.add_subplot()
    fractions = sorted({fraction for scores in series.values() for fraction in scores})
    handles: list[Any] = []
    for position, scores in enumerate(series.values()):
        runs = np.array([scores[fraction] for fraction in fractions])
        x = np.arange(len(fractions)) + 0.3 * ((position + 0.5) / len(series) - 0.5)
        spread = runs.std(1, ddof=1) if runs.shape[1] > 1 else None
        colour = f"C{position}"
        handles.append(axes.errorbar(x, runs.mean(1), spread, fmt="o-", capsize=4, color=colour))
        axes.plot(x, runs, ".", color=colour, alpha=0.45)
    axes.set_xticks(range(len(fractions)), [f"{100 * fraction:g}%" for fraction in fractions])
    axes.set(xlabel="labelled training images", ylabel=label, xlim=(-0.5, len(fractions) - 0.5))
    axes.set_title("Mean and standard deviation over seeds", fontsize="medium")
    axes.grid(axis="y", alpha=0.3)
    names = [(n if len(n) < 45 else f"...{n[-42:]}").replace("$", r"\$") for n in series]
    figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False)
    with atomic_path(out) as scratch:
        figure.savefig(scratch, dpi=120, format="png")
