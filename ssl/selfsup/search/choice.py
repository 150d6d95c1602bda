"""Which candidate leads and which wins, when few labels make every score noisy."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.evaluation import names
from selfsup.evaluation.outcomes import Difference, Outcomes, compare
from selfsup.reports.auto import render
from selfsup.storage.auto import Candidate, Search

_RANKING = "ranking_mAP"
_TO_LEAD = 0.75  # how sure a lead over a default must be. A wrong choice here costs little.
_TO_WIN = 0.95  # how sure a gain over the start must be


def stored(outcomes: Outcomes) -> dict[str, Any]:
    values = dataclasses.asdict(outcomes)
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}


def difference(first: Candidate, second: Candidate) -> Difference:
    def restored(values: Any) -> Outcomes:
        arrays = {k: np.array(v) for k, v in values.items() if isinstance(v, list)}
        return Outcomes(**values | arrays)

    return compare(restored(first.outcomes), restored(second.outcomes))


def scored(candidates: Sequence[Candidate], *roles: str) -> list[Candidate]:
    return [each for each in candidates if each.outcomes and each.role in roles]


def score(candidate: Candidate) -> float:
    return (candidate.outcomes or {})["score"]


def best(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=score)


def leader(candidates: Sequence[Candidate]) -> Candidate:
    """The first, which is the default, unless the labels favour another."""
    top = best(candidates)
    return top if difference(top, candidates[0]).sureness() >= _TO_LEAD else candidates[0]


def decide(start: Candidate, runs: Sequence[Candidate]) -> tuple[Candidate, str]:
    """The winner, and why. `runs` has the one that is expected to be best first."""
    if not runs:
        return start, f"{start.name} stays as it is, since no run finished."
    gains = ((run, difference(run, start)) for run in runs)
    better = [run for run, gain in gains if gain.value > 0 and gain.sureness(len(runs)) >= _TO_WIN]
    top = leader(better) if better else best(runs)
    gain = difference(top, start)
    sureness = gain.sureness(len(runs))
    figures = (
        f"{gain.value:+.1f} points of {names.in_words(_RANKING)} (95%: {gain.low:+.1f} to "
        f"{gain.high:+.1f}) on the same labelled images"
    )
    if better:
        return top, (
            f"{top.name} wins. Against {start.name} it has {figures}. That is "
            f"{min(sureness, 0.999):.1%} sure, allowing for the choice among {len(runs)} runs."
        )
    said = f"{start.name} stays as it is. The best run, {top.name}, has {figures}. "
    if gain.value > 0:
        needed = gain.units_to_tell(max(gain.value, 1))
        unit = "labels" if (start.outcomes or {}).get("groups") is None else "labelled groups"
        return start, f"{said}That may be noise: about {needed:,} {unit} would settle it."
    return start, (
        f"{said}Training on this pool did not help. Check that it shows the same kind of thing as "
        "the labelled images."
    )


def decide_among(runs: Sequence[Candidate]) -> tuple[Candidate, str]:
    """The winner where no start competes, and why. `runs` has the expected winner first."""
    winner = leader(runs)
    if not (others := [run for run in runs if run is not winner]):
        return winner, f"{winner.name} is the only candidate, and scores {score(winner):.3g}."
    second = best(others)
    gain = difference(winner, second)
    sure = gain.sureness(len(others)) >= _TO_WIN and gain.value > 0
    return winner, (
        f"{winner.name} wins with {score(winner):.3g}, against {score(second):.3g} for "
        f"{second.name}. The difference is {gain.value:+.3g} (95%: {gain.low:+.3g} to "
        f"{gain.high:+.3g}) on the same held-out images{'' if sure else ', and may be noise'}."
    )


def page(search: Search) -> str:
    """The report of a search that has ended. Gains are over the best start, or the first try."""
    starts, tries = (scored(search.candidates, role) for role in ("start", "try"))
    base = best(starts) if starts else next(iter(tries), None)
    runs = [run for run in scored(search.candidates, "fitted", "try", "final") if run is not base]
    gains = {run.name: difference(run, base) for run in runs} if base else {}
    return render(search, base, gains)
