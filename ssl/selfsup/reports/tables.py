"""The parts of a report that list figures: classes, time and configs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from selfsup.console import duration
from selfsup.reports.content import RunContent
from selfsup.reports.markup import Markup, colour, number, section, swatch, table, tag
from selfsup.storage.flat import flatten

_EACH_END = 15  # the worst and the best classes shown, when there are many
_LONG_WAIT = 0.2  # of the time


def class_scores(run: RunContent) -> Markup | None:
    scores = run.class_scores
    if scores is None or not scores.after:
        return None
    rows = []
    for name, value in sorted(scores.after.items(), key=lambda item: item[1]):
        marks = [tag("i", style=f"width:{100 * value / scores.full:.1f}%")]
        if name in scores.before:
            before = scores.before[name]
            place = f"left:{100 * before / scores.full:.1f}%"
            marks.append(tag("u", style=place, title=f"before training: {number(before)}"))
        cells = tag("span", name, title=name), tag("span.bar", marks), tag("b", number(value))
        rows.append(tag("div.score", cells))
    if len(rows) > 3 * _EACH_END:
        between = rows[_EACH_END:-_EACH_END]
        folded = tag("details", tag("summary", f"{len(between):,} more classes"), between)
        rows[_EACH_END:-_EACH_END] = [folded]
    tick = " The vertical mark is the score before training." if scores.before else ""
    return section(
        "Per-class scores",
        f"{scores.caption} The worst class comes first.{tick}",
        tag("div.card", rows),
    )


def mean_of(run: RunContent, key: str) -> float | None:
    values = [point.value for point in run.series(key) if not math.isnan(point.value)]
    return statistics.fmean(values) if values else None


def seconds_spent(run: RunContent) -> dict[str, float]:
    """By activity. Without run.json, they are estimated from metrics.jsonl."""
    if recorded := run.summary.get("seconds"):
        return {key.replace("_", " "): value for key, value in recorded.items() if value > 0}
    total = max((point.value for point in run.series("time")), default=0.0)
    validation = sum(point.value for point in run.series("val_seconds"))
    rest, waiting = max(total - validation, 0), mean_of(run, "train/data_wait") or 0
    spent = {
        "training": rest * (1 - waiting),
        "data wait": rest * waiting,
        "validation": validation,
    }
    return {activity: seconds for activity, seconds in spent.items() if seconds > 0}


def clock(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else duration(seconds)


def time_spent(run: RunContent) -> Markup | None:
    spent = seconds_spent(run)
    total = sum(spent.values())
    if not total:
        return None
    parts, legend = [], []
    for index, (activity, seconds) in enumerate(spent.items()):
        share = seconds / total
        parts.append(
            tag("i", style=f"width:{share:.2%};background:{colour(index)}", title=activity)
        )
        legend.append(swatch(colour(index), f"{activity} {clock(seconds)} ({share:.0%})"))
    caption = f"{clock(total)} in all."
    if (waiting := mean_of(run, "train/data_wait") or 0) > _LONG_WAIT:
        caption += f" Training waited for data {waiting:.0%} of the time. Try more --workers."
    bar = tag("div.card", tag("div.stack", parts), tag("div.legend", legend))
    return section("Where the time went", caption, bar)


def config(run: RunContent) -> Markup | None:
    rows = [(key, str(value)) for key, value in flatten(run.config).items()]
    if not rows:
        return None
    return tag("details.config", tag("summary", "Full config"), table(["Key", "Value"], rows))


def config_differences(runs: Sequence[RunContent]) -> Markup:
    configs = [{key: str(value) for key, value in flatten(run.config).items()} for run in runs]
    keys = dict.fromkeys(key for values in configs for key in values if key != "work_dir")
    rows = [[key, *(values.get(key, "–") for values in configs)] for key in keys]
    rows = [row for row in rows if len(set(row[1:])) > 1]
    if not rows:
        return section("Config differences", "The configs are the same.")
    head = ["Key", *(swatch(colour(index), run.name) for index, run in enumerate(runs))]
    return section("Config differences", None, tag("div.config", table(head, rows)))
