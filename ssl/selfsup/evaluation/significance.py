"""Whether models differ by more than their seeds and the choice of scored images explain."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.evaluation import names
from selfsup.evaluation.outcomes import Measured, Outcomes, compare


def standings(scored: Sequence[Measured]) -> list[dict[str, Any]]:
    """For each model: `metric`, `rank`, and the `difference` from the best with its interval.

    The best was picked from among them, so the intervals are widened by the number of the others.
    Only a score with outcomes can rank. Without one, the dicts are empty.
    """
    key = min((key for each in scored for key in each.outcomes), key=names.importance, default=None)
    if key is None:
        return [{} for _ in scored]
    rows: list[dict[str, Any]] = [{"metric": key} for _ in scored]
    ranked = [(each.outcomes[key], row) for each, row in zip(scored, rows) if key in each.outcomes]
    ranked = sorted((p for p in ranked if math.isfinite(p[0].score)), key=lambda p: -p[0].score)
    for place, (outcomes, row) in enumerate(ranked):
        found = compare(outcomes, ranked[0][0])
        margin = found.margin(len(ranked) - 1) if place else 0.0
        word = "best" if not place else "worse" if found.value + margin < 0 else "cannot tell"
        row |= {"rank": place + 1, "difference": found.value, "verdict": word}
        row["difference_low"] = max(found.value - margin, -found.full)
        row["difference_high"] = min(found.value + margin, found.full)
    return rows


def difference_margin(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Half the width of Welch's 95% interval for the difference of means. None from one run."""
    from scipy.stats import t

    if min(len(first), len(second)) < 2:
        return None
    parts = [(statistics.variance(runs) / len(runs), len(runs) - 1) for runs in (first, second)]
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(t.ppf(0.975, freedom)) * math.sqrt(variance)


def against(
    first: Sequence[Measured], second: Sequence[Measured], key: str
) -> tuple[float, float | None, str]:
    """The difference of two means over seeds, half its 95% interval, and the verdict."""
    values = [[run[key] for run in runs] for runs in (first, second)]
    difference = statistics.fmean(values[0]) - statistics.fmean(values[1])
    margin = difference_margin(*values)
    if margin is not None and all(key in run.outcomes for run in (*first, *second)):
        margin = math.hypot(margin, compare(_mean(first, key), _mean(second, key)).margin())
    return difference, margin, verdict(difference, margin)


def _mean(runs: Sequence[Measured], key: str) -> Outcomes:
    own = [run.outcomes[key] for run in runs]
    return Outcomes(0.0, np.mean([each.effects for each in own], 0), own[0].groups)


def stored(scores: Measured, keys: Sequence[str]) -> dict[str, Any]:
    """The outcomes of those `keys` that have any, as JSON can hold them."""
    found = {key: scores.outcomes[key] for key in keys if key in scores.outcomes}
    return {
        key: [own.effects.tolist(), None if own.groups is None else own.groups.tolist()]
        for key, own in found.items()
    }


def restored(scores: dict[str, float], effects: dict[str, Any]) -> Measured:
    """`scores`, with as much of their outcomes as `against` needs. JSON has null for NaN."""
    found = Measured({key: math.nan if value is None else value for key, value in scores.items()})
    for key, (own, groups) in effects.items():
        found |= {key: Outcomes(found[key], np.array(own, float), groups and np.array(groups))}
    return found


def verdict(difference: float, margin: float | None) -> str:
    if margin is None:
        return "one seed: noise unknown"
    if not abs(difference) > margin:
        return "within noise"
    return "better" if difference > 0 else "worse"
