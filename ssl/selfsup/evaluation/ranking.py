"""Several models' scores on the same images, each set against the best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from selfsup.evaluation import names
from selfsup.evaluation.outcomes import Measured, compare


def standings(scored: Sequence[Measured]) -> list[dict[str, Any]]:
    """For each model: `metric`, `rank`, and the `difference` from the best with its interval.

    The best was picked from among them, so the intervals are widened by the number of the others.
    Only a score with outcomes ranks. Without one, the dicts are empty.
    """
    key = min((key for each in scored for key in each.outcomes), key=names.importance, default=None)
    if key is None:
        return [{} for _ in scored]
    ranked = [each for each in scored if key in each.outcomes and math.isfinite(each[key])]
    ranked.sort(key=lambda each: -each[key])
    rows: list[dict[str, Any]] = []
    for each in scored:
        row: dict[str, Any] = {"metric": key}
        rows.append(row)
        place = next((n for n, other in enumerate(ranked) if other is each), None)
        if place is None:
            continue
        found = compare(each.outcomes[key], ranked[0].outcomes[key])
        margin = found.margin(len(ranked) - 1) if place else 0.0
        verdict = "best" if not place else "worse" if found.value + margin < 0 else "cannot tell"
        row |= {"rank": place + 1, "difference": found.value, "verdict": verdict}
        row["difference_low"] = max(found.value - margin, -found.full)
        row["difference_high"] = min(found.value + margin, found.full)
    return rows
