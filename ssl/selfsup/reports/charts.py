"""Line charts as inline SVG. Positions are percentages, so text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from selfsup.evaluation import names
from selfsup.reports.content import Point
from selfsup.reports.markup import Markup, number, tag

_MOST_POINTS = 400
_MOST_DOTS = 40


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: Sequence[Point]
    best: Point | None = None

    def band(self, key: str) -> list[tuple[float, float, float]]:
        """The epoch, low end and high end of each point that has an interval."""
        return [(point.epoch, *ends) for point in self.points if (ends := point.interval(key))]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Axis:
        low, high = min(values), max(values)
        flat = high - low <= 1e-6 * abs(high) + 1e-30
        margin = (0.05 * abs(high) + 1e-30 if high else 1) if flat else 0.08 * (high - low)
        return cls(low - margin, high + margin)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[float]:
        """Up to six round values."""
        rough = (self.high - self.low) / 5
        unit = 10 ** math.floor(math.log10(rough))
        step = next((unit * factor for factor in (1, 2, 5) if unit * factor >= rough), 10 * unit)
        return [n * step for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]


def _thinned(points: Sequence[Point]) -> list[tuple[float, float]]:
    """A long curve as the means of equal stretches."""
    pairs = np.array([point[:2] for point in points])
    return [tuple(part.mean(0)) for part in np.array_split(pairs, min(len(pairs), _MOST_POINTS))]


def _corners(pairs: Iterable[tuple[float, float]], x: Axis, y: Axis) -> str:
    return " ".join(f"{x.percent(a):g},{100 - y.percent(b):g}" for a, b in pairs)


def _strokes(line: Line, x: Axis, y: Axis) -> list[Markup]:
    """The line, broken where a value is NaN."""
    pieces = groupby(_thinned(line.points), key=lambda pair: math.isnan(pair[1]))
    return [
        tag("polyline", points=_corners(piece, x, y), style=f"stroke:{line.colour}")
        for missing, piece in pieces
        if not missing
    ]


def _band(line: Line, key: str, x: Axis, y: Axis) -> Markup | None:
    band = line.band(key)
    if not band:
        return None
    band = band[:: len(band) // _MOST_POINTS + 1]
    outline = [(epoch, low) for epoch, low, _ in band]
    outline += [(epoch, high) for epoch, _, high in reversed(band)]
    return tag("polygon.band", points=_corners(outline, x, y), style=f"color:{line.colour}")


def _dots(line: Line, x: Axis, y: Axis) -> list[Markup]:
    shown = [(point, "circle") for point in line.points if len(line.points) <= _MOST_DOTS]
    shown += [(line.best, "circle.best")] if line.best else []
    return [
        tag(
            selector,
            tag("title", f"{line.name}: {number(point.value)} at epoch {round(point.epoch, 2):g}"),
            cx=f"{x.percent(point.epoch):g}%",
            cy=f"{100 - y.percent(point.value):g}%",
            r=2.5 if selector == "circle" else 5,
            style=f"color:{line.colour}",
        )
        for point, selector in shown
        if not math.isnan(point.value)
    ]


def line_chart(key: str, lines: Sequence[Line], last_epoch: float) -> Markup:
    lines = [line for line in lines if line.points]
    values = [p.value for line in lines for p in line.points if not math.isnan(p.value)]
    latest = [tag("b", number(n.points[-1].value), style=f"color:{n.colour}") for n in lines[:4]]
    words = names.in_words(key.removeprefix("train/"))
    title = words if key.endswith(words) else words[0].upper() + words[1:]
    heading = tag("figcaption", tag("span", title, tag("small", key)), latest)
    if not values:
        return tag("figure.card", heading, tag("p.caption", "No finite values."))
    values += [end for line in lines for _, *ends in line.band(key) for end in ends]
    x, y = Axis(0, last_epoch or 1), Axis.around(values)
    marks = []
    for tick in y.ticks():
        height = f"{100 - y.percent(tick):g}%"
        marks.append(tag("line", x1=0, x2="100%", y1=height, y2=height))
        marks.append(tag("text", f"{tick:,.6g}", x=-7, y=height, dy=4, text_anchor="end"))
    for tick in x.ticks():
        left = f"{x.percent(tick):g}%"
        marks.append(tag("text", f"{tick:,.6g}", x=left, y="100%", dy=17, text_anchor="middle"))
    marks.append(tag("text", "epoch", x="50%", y="100%", dy=32, text_anchor="middle"))
    strokes = [_strokes(line, x, y) for line in lines]
    bands = [_band(line, key, x, y) for line in lines]
    stretched = tag("svg", bands, strokes, viewBox="0 0 100 100", preserveAspectRatio="none")
    dots = [_dots(line, x, y) for line in lines]
    plot = tag("svg", marks, stretched, dots, role="img", aria_label=f"{title} by epoch")
    return tag("figure.card", heading, tag("div.plot", plot))
