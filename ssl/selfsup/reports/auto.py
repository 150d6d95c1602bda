"""The page of `selfsup auto`: what was tried, and why the winner won."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfsup.evaluation import names
from selfsup.evaluation.outcomes import Difference
from selfsup.reports.markup import section, table, tag
from selfsup.reports.page import document
from selfsup.storage.auto import Candidate, Search


def render(search: Search, base: Candidate | None, gains: Mapping[str, Difference]) -> str:
    """`gains` are the runs' differences from `base`."""
    winner = search.named(search.winner)
    assert winner is not None
    listed = [each for each in search.candidates if each.scores or each.options]
    keys = names.main_keys(next(each.scores for each in listed if each.scores))[:2]
    digits = 1 if all(gain.full == 100 for gain in gains.values()) else 3

    def row(each: Candidate) -> list[Any]:
        name: Any = tag("b", each.name, " (winner)") if each is winner else each.name
        if (search.work_dir / each.weights / "report.html").is_file() and each.options:
            name = tag("a", name, href=f"{each.weights}/report.html")
        minutes = f"{each.options['minutes']:.2g}" if each.options else ""
        if each.error:
            return [name, minutes, f"Failed: {each.error}", *[""] * (len(keys) + 1)]
        scores = [names.shown(each.scores, key) if key in each.scores else "" for key in keys]
        change = ""
        if gain := gains.get(each.name):
            value, low, high = (f"{x:+.{digits}f}" for x in (gain.value, gain.low, gain.high))
            change = f"{value} ({low} to {high})"
        return [name, minutes, *scores, change, f"{each.speed:,.1f}" if each.speed else ""]

    caption = (
        "All candidates are scored on the same labelled images, with 95% intervals in brackets, "
        f"and ranked by {names.in_words(search.metric)}. The same labels chose the winner, so "
        "measure it on others. Speeds are those of torch on the machine that searched."
    )
    gain = f"Gain over {base.name}" if base else ""
    head = ["Candidate", "Minutes", *map(names.heading, keys), gain, "Images/s"]
    repeat = tag("div.card", tag("code", winner.command, style="overflow-wrap:anywhere"))
    body = [
        section(f"The winner: {winner.name}", None, tag("div.card", tag("p", search.reason))),
        [tag("p.caption", note) for note in search.notes],
        section("What was tried", caption, table(head, map(row, listed))),
        section("To repeat the winner", None, repeat) if winner.command else None,
    ]
    return document(search.work_dir.name, body)
