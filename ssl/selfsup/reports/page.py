"""The whole report: one HTML file with no script, which loads nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

from selfsup.evaluation import names
from selfsup.reports import galleries, tables
from selfsup.reports.charts import Line, line_chart
from selfsup.reports.content import RunContent, read_run
from selfsup.reports.markup import Markup, colour, number, section, swatch, table, tag
from selfsup.reports.verdict import Verdict, judge

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OPEN_CHARTS = 6
_PROMINENT = ("loss", *names.LABELLED, "rankme", "spread", "lr", "images_per_second")


def render(runs: Sequence[RunContent]) -> str:
    verdicts = [judge(run) for run in runs]
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    body: list[Any] = [tag("header", tag("span.brand", "selfsup report"), tag("h1", title))]
    if len(runs) == 1:
        body += [_verdict(runs[0], verdicts[0]), _curves(runs, verdicts, [0]), _details(runs[0])]
    else:
        body += [_comparison(runs, verdicts), tables.config_differences(runs)]
        for index, (run, verdict) in enumerate(zip(runs, verdicts)):
            name = tag("summary", swatch(colour(index), run.name))
            parts = name, _verdict(run, verdict), _details(run)
            body.append(tag("details.run", parts, open="" if index == 0 else None))
    return document(title, body)


def document(title: str, body: Any) -> str:
    """A whole page in the report's style."""
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · selfsup"),
        tag("style", Markup(style())),
    ]
    page = tag("html", tag("head", head), tag("body", tag("main", body)), lang="en")
    return _encodable(f"<!doctype html>\n{page}\n")


def fragment(folder: str | os.PathLike[str]) -> str:
    """A run's verdict and main curve, to go inside another page. Its styles affect nothing else."""
    run = read_run(folder)
    verdict = judge(run)
    keys = [key for key in (run.monitor, "train/loss") if key and run.series(key)]
    charts = tag("div.grid", _charts([run], [verdict], [0], keys), style="margin-top:14px")
    nested = re.sub(r"(:root|\bbody) \{", "& {", style())
    scoped = tag("style", Markup(f".selfsup-run {{{nested}}}"))
    return _encodable(tag("div.selfsup-run", scoped, _verdict(run, verdict), charts))


def style() -> str:
    return resources.files("selfsup.reports").joinpath("style.css").read_text("utf-8")


def _encodable(text: str) -> str:
    """File names need not be valid UTF-8."""
    return text.encode("utf-8", "replace").decode()


def _facts(run: RunContent, verdict: Verdict) -> dict[str, str]:
    facts = {}
    for when, score in (("First score", verdict.start), ("Last score", verdict.last)):
        if score is not None:
            facts[when] = number(score) + names.unit(str(verdict.monitor))
    if verdict.gain and verdict.gain.margin() < verdict.gain.full:
        facts["Change"] = f"{verdict.gain.value:+.3g} ± {verdict.gain.margin():.2g}"
    if verdict.best and not names.is_label_free(str(verdict.monitor)):
        facts["Best epoch"] = str(verdict.best.row["epoch"])
    if total := sum(tables.seconds_spent(run).values()):
        facts["Time"] = tables.clock(total)
    if speed := tables.mean_of(run, "train/images_per_second"):
        facts["Images/s"] = number(speed)
    return facts


def _setup(run: RunContent) -> str:
    model = run.config.get("model") or {}
    weights = run.config.get("weights")
    backbone = f"from {weights}" if weights else run.config.get("backbone") or model.get("backbone")
    if isinstance(backbone, dict):
        backbone = backbone.get("name", backbone.get("type"))
    data = run.config.get("data") or {}
    source = data.get("source")
    source = source.get("type") if isinstance(source, dict) else source
    parts = [model.get("type"), backbone, source]
    parts += [f"{data['image_size']} px"] if data.get("image_size") else []
    parts += [f"epoch {run.rows[-1]['epoch']}, step {run.rows[-1]['iter']:,}"] if run.rows else []
    return " · ".join(str(part) for part in [*parts, run.summary.get("status")] if part)


def _verdict(run: RunContent, verdict: Verdict) -> Markup:
    facts = [tag("div", tag("dt", k), " ", tag("dd", v)) for k, v in _facts(run, verdict).items()]
    return tag(
        f"section.card.verdict.{verdict.tone}",
        tag("h2", verdict.headline),
        tag("p", verdict.explanation),
        tag("dl", facts),
        tag("p.caption", _setup(run)),
    )


def _comparison(runs: Sequence[RunContent], verdicts: Sequence[Verdict]) -> list[Any]:
    """A table and curves for each validation set, since scores compare only within one."""
    sets: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        sets.setdefault(run.scored_on, []).append(index)
    parts: list[Any] = []
    if len(sets) > 1:
        note = "These runs were scored on different data, so their scores are not comparable."
        parts.append(tag("p.note", f"{note} Each data set has its own table and curves."))
    for data, chosen in sets.items():
        heading = tag("h2", f"Scored on {data}") if len(sets) > 1 else None
        parts.append(tag("section.overview", heading, _overview(runs, verdicts, chosen)))
        parts.append(_curves(runs, verdicts, chosen))
    return parts


def _overview(runs: Sequence[RunContent], verdicts: Sequence[Verdict], chosen: list[int]) -> Markup:
    facts = {n: _facts(runs[n], verdicts[n]) for n in chosen}
    columns = list(dict.fromkeys(name for known in facts.values() for name in known))
    rows = [
        [
            swatch(colour(n), runs[n].name),
            tag(f"span.badge.{verdicts[n].tone}", verdicts[n].headline),
            *(known.get(name, "–") for name in columns),
        ]
        for n, known in facts.items()
    ]
    return table(["Run", "Verdict", *columns], rows)


def _charts(
    runs: Sequence[RunContent], verdicts: Sequence[Verdict], chosen: list[int], keys: list[str]
) -> list[Markup]:
    end = max((point.epoch for n in chosen for point in runs[n].series("iter")), default=0)

    def line(n: int, key: str) -> Line:
        ringed = key == runs[n].monitor and not names.is_label_free(key)
        best = verdicts[n].best if ringed else None
        return Line(runs[n].name, colour(n), runs[n].series(key), best)

    return [line_chart(key, [line(n, key) for n in chosen], end) for key in keys]


def _curves(
    runs: Sequence[RunContent], verdicts: Sequence[Verdict], chosen: list[int]
) -> Markup | None:
    logged = (runs[n].logged(prefix) for n in chosen for prefix in ("val/", "train/"))
    keys = list(dict.fromkeys(key for some in logged for key in some))
    if not keys:
        return None
    monitors = {runs[n].monitor for n in chosen}

    def importance(key: str) -> tuple[bool, int]:
        name = key.rpartition("/")[2]
        return key not in monitors, (*_PROMINENT, name).index(name)

    charts = _charts(runs, verdicts, chosen, sorted(keys, key=importance))
    rest = charts[_OPEN_CHARTS:]
    folded = tag("details", tag("summary", f"{len(rest)} more"), tag("div.grid", rest))
    legend = [swatch(colour(n), runs[n].name) for n in chosen]
    return section(
        "Curves",
        "Epoch 0 is before training. Shaded bands are 95% confidence intervals. A ring marks the "
        "best validation, whose score is partly luck.",
        tag("div.legend", legend) if len(runs) > 1 else None,
        tag("div.grid", charts[:_OPEN_CHARTS]),
        folded if rest else None,
    )


def _details(run: RunContent) -> list[Any]:
    return [
        [tag("p.note", note) for note in run.notes],
        galleries.predictions(run),
        galleries.pseudo_labels(run),
        galleries.views(run),
        galleries.neighbours(run),
        galleries.feature_map(run),
        galleries.patches(run),
        tables.class_scores(run),
        tables.time_spent(run),
        tables.config(run),
    ]
