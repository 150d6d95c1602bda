"""The page of `selfsup auto`: what was tried, and why the winner won."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfsup.evaluation import names
from selfsup.evaluation.outcomes import Difference
from selfsup.reports.markup import section, table, tag
from selfsup.reports.page import document
from selfsup.storage.auto import Candidate, Search


def render(search: Search, key: str, gains: Mapping[str, Difference]) -> str:
    """`gains` are the runs' differences in the score `key` from the start."""
    winner = search.named(search.winner)
    assert winner is not None
    keys = names.main_keys(winner.scores)[:2]

    def row(each: Candidate) -> list[Any]:
        name: Any = tag("b", each.name, " (winner)") if each is winner else each.name
        if (search.work_dir / each.weights / "report.html").is_file() and each.options:
            name = tag("a", name, href=f"{each.weights}/report.html")
        minutes = f"{each.options['minutes']:.2g}" if each.options else ""
        if each.error:
            return [name, minutes, f"Failed: {each.error}", *[""] * len(keys)]
        gain = gains.get(each.name)
        change = f"{gain.value:+.1f} ({gain.low:+.1f} to {gain.high:+.1f})" if gain else ""
        return [name, minutes, *(names.shown(each.scores, score) for score in keys), change]

    caption = (
        "All candidates are scored on the same labelled images, with 95% intervals in brackets. "
        f"They are ranked by {names.in_words(key)}, which has the least noise. The winner's scores "
        "are a little too high, because the same labels chose it."
    )
    head = ["Candidate", "Minutes", *map(names.heading, keys), f"Gain in {names.in_words(key)}"]
    repeat = tag("div.card", tag("code", winner.command, style="overflow-wrap:anywhere"))
    body = [
        section(f"The winner: {winner.name}", None, tag("div.card", tag("p", search.reason))),
        [tag("p.caption", note) for note in search.notes],
        section("What was tried", caption, table(head, map(row, search.candidates))),
        section("To repeat the winner", None, repeat) if winner.command else None,
    ]
    return document(search.work_dir.name, body)
