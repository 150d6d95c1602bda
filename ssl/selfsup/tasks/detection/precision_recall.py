"""Precision-recall curves of a detector, one for each class."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from selfsup.evaluation.detections import ClassScores
from selfsup.storage.atomic import atomic_path

_CURVES_IN_A_PANEL = 10  # as many as there are distinct colours


def plot_precision_recall(classes: Mapping[str, ClassScores], title: str, out: Path) -> Path:
    """Draw the classes from best to worst, ten to a panel."""
    from matplotlib.figure import Figure

    precision = {name: c.scores.get("AP_50", c.scores["AP"]) for name, c in classes.items()}
    names = sorted(classes, key=lambda name: -precision[name])
    groups = [names[i : i + _CURVES_IN_A_PANEL] for i in range(0, len(names), _CURVES_IN_A_PANEL)]
    columns = max(1, math.ceil(math.sqrt(len(groups))))
    rows = max(1, math.ceil(len(groups) / columns))
    figure = Figure(figsize=(5.5 * columns, 4.2 * rows), layout="constrained")
    figure.suptitle(title)
    for position, group in enumerate(groups, 1):
        axes = figure.add_subplot(rows, columns, position)
        lines = []
        for name in group:
            curve = classes[name]
            reached = curve.recall[-1] if len(curve.recall) else 0
            heights = np.r_[curve.precision[:1].sum(), curve.precision, 0]
            lines += axes.step(np.r_[0, curve.recall, reached], heights, where="pre")
        axes.set(xlim=(0, 1.02), ylim=(0, 1.03), xlabel="recall", ylabel="precision")
        axes.grid(alpha=0.3)
        labels = [f"{name}  {precision[name]:.3f}".replace("$", r"\$") for name in group]
        axes.legend(lines, labels, loc="lower left", fontsize="small", title="AP")
    with atomic_path(out) as scratch:
        figure.savefig(scratch, dpi=110, format="png")
    return out
