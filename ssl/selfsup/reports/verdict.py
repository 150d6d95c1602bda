"""What a run's validation scores allow one to say, and no more.

The verdict is on the last weights, which a run folder stands for. That is one test, fixed in
advance, and it errs towards "better" 2.5% of the time. A claim for the best epoch has another 2.5%,
shared among all the epochs that it was picked from.
"""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from selfsup.evaluation import names
from selfsup.evaluation.collapse import collapse_warning
from selfsup.evaluation.outcomes import Difference, accuracy
from selfsup.reports.content import Point, RunContent, read_run
from selfsup.reports.markup import number

BETTER, WORSE, CANNOT_TELL = "better", "worse", "cannot tell"
_SMALLEST_OF_INTEREST = 0.02  # of the full score
_MOST_IMAGES = 1_000_000
_ACCURACY = re.compile(r"(.+/)?(knn|box_knn|linear|svm|head\d+)_top\d+(_k\d+)?|recall_at_\d+")


@dataclass(frozen=True)
class Verdict:
    """A run's last weights against those it started from. `str` gives it in words.

    Attributes:
        tone: `good`, `neutral` or `bad`.
        best: The validation with the best score, which is partly luck.
        outcome: `better`, `worse` or `cannot tell`.
        monitor: The score that `start` and `last` are values of.
        gain: `last` less `start`, with its standard `error` and its interval, `low` to `high`.
        labels_needed: About how many labelled images, or groups, would tell, where these cannot.
        use_best: Whether there is evidence that best.pth serves where the last weights do not.
    """

    headline: str
    tone: str
    explanation: str
    best: Point | None = field(default=None, repr=False)
    outcome: str = CANNOT_TELL
    monitor: str | None = None
    start: float | None = None
    last: float | None = None
    gain: Difference | None = None
    labels_needed: int | None = None
    use_best: bool = False

    def __str__(self) -> str:
        return f"{self.headline}. {self.explanation}"


def verdict_of(folder: str | os.PathLike[str]) -> Verdict:
    """The verdict on a run folder. It reads no checkpoint and no image."""
    return judge(read_run(folder))


def judge(run: RunContent) -> Verdict:
    if run.monitor is None:
        advice = 'The run was never validated. Add dict(type="ValidateHook") to custom_hooks.'
        return Verdict("No verdict", "neutral", advice)
    key = run.monitor
    if names.is_label_free(key):  # labels tell more, even where best.pth does not follow them
        key = min(run.logged("val/"), key=names.importance)
    curve = _Curve(run, key)
    name, start, last = curve.name, curve.start, curve.last
    facts: dict[str, Any] = dict(best=curve.best, monitor=name, last=last.value)
    facts["start"] = start and start.value
    if collapse := _collapse(run, curve):
        return Verdict("Collapsed", "bad", collapse, outcome=WORSE, **facts)
    if math.isnan(last.value):
        return Verdict("No verdict", "neutral", f"The last {name} is not a number.", **facts)
    if names.is_label_free(name):
        return Verdict("Cannot tell without labels", "neutral", _unlabelled(run, curve), **facts)
    head = ""
    if names.is_of_a_head(name):
        head = "Whether pretraining helped this head is a question for `selfsup transfer`."
    probe, own = (last.row.get(f"val/{kind}_top1") for kind in ("probe", "selftrain"))
    if probe is not None and own is not None:
        head = "The start is a linear probe on the same labels."
        if probe > own:
            story = f"Self-training scored {number(own)} and a linear probe on the same labels"
            story += f" {number(probe)}, so this run holds the probe."
            return Verdict("The probe is kept", "neutral", story, **facts)
    if start is None or start is last:
        why = "Nothing was scored before training" if start is None else "That is before training"
        story = f"{name} is {curve.shown(last)}. {why}, so there is no start to compare with."
        return Verdict("No verdict", "neutral", _joined(story, _peak(curve), head), **facts)
    story = f"{name} went from {number(start.value)} to {curve.shown(last)}"
    gain = facts["gain"] = curve.difference(last, start)
    if gain is None:
        story += ". This score has no interval, so that may be noise."
        return Verdict("Cannot tell", "neutral", _joined(story, _peak(curve)), **facts)

    story += f": {_signed(gain.value)}"
    if math.isfinite(gain.margin()):
        how = f"paired over {gain.units:,} {curve.unit}" if curve.is_paired(last) else "unpaired"
        story += f" (95% interval {_signed(gain.low)} to {_signed(gain.high)}, {how})"
    facts["use_best"] = use_best = curve.best_is_safer()
    peak = _peak(curve)
    if curve.beats(last, start):
        rising = curve.is_rising() and not use_best
        longer = "It still rose in the last third, so a longer run may gain more." if rising else ""
        text = _joined(f"{story}, {_sureness(gain)}.", longer, peak, head)
        return Verdict("Better than the start", "good", text, outcome=BETTER, **facts)
    if curve.beats(start, last):
        text = _joined(f"{story}, {_sureness(gain)}.", peak, _remedy(run, curve, use_best))
        return Verdict("Worse than the start", "bad", text, outcome=WORSE, **facts)
    needed, advice = _more_labels(curve, gain)
    text = _joined(f"{story}, which is within the noise.", advice, peak, head)
    return Verdict("Cannot tell", "neutral", text, labels_needed=needed, **facts)


class _Curve:
    """The validations of one score, and which of their differences are more than noise."""

    def __init__(self, run: RunContent, key: str) -> None:
        self.key, self.name = key, key.removeprefix("val/")
        self.picks = key == run.monitor  # best.pth
        self.sign = -1 if self.picks and run.summary.get("rule") in ("min", "less") else 1
        points = run.series(key)
        self.points = [point for point in points if not math.isnan(point.value)]
        self.last = points[-1]
        self.start = next((point for point in self.points[:1] if not point.row["iter"]), None)
        self.best = max(self.points, key=lambda point: self.sign * point.value, default=None)
        self.tries = max(1, len(self.points) - 1)
        self.unit = "groups" if f"{key}_images" in self.last.row else "images"
        self.count = None
        if _ACCURACY.fullmatch(self.name) and f"{key}_low" not in self.last.row:
            self.count = _fewest_images([point.value for point in self.points])

    @functools.cached_property
    def full(self) -> float:
        """A detector's scores are shares, and the others percentages."""
        highest = max((self.interval(point) or (0, 0))[1] for point in self.points)
        return 100 if highest > 1 or _ACCURACY.fullmatch(self.name) else 1

    def interval(self, point: Point) -> tuple[float, float] | None:
        if self.count and not point.interval(self.key):
            return accuracy(
                np.arange(self.count) < round(point.value * self.count / 100)
            ).interval()
        return point.interval(self.key)

    def shown(self, point: Point) -> str:
        ends = point.interval(self.key)
        return number(point.value) + (f" ({number(ends[0])} to {number(ends[1])})" if ends else "")

    def is_paired(self, point: Point) -> bool:
        return all(point.row.get(f"{self.key}_{end}") is not None for end in ("gain", "units"))

    def difference(self, first: Point, second: Point) -> Difference | None:
        """Image by image where one is the start. Else as if independent, which is cautious."""
        value = first.value - second.value
        for one, other in ((first, second), (second, first)):
            if other is self.start and self.is_paired(one):
                error = one.row.get(f"{self.key}_gain_error")
                units = int(one.row[f"{self.key}_units"])
                return Difference(value, math.inf if error is None else error, units, self.full)
        upper, lower = sorted((first, second), key=lambda point: -point.value)
        above, below = self.interval(upper), self.interval(lower)
        if above is None or below is None:
            return None
        # Newcombe's interval: the arms that face each other.
        error = math.hypot(upper.value - above[0], below[1] - lower.value) / 1.96
        return Difference(value, error, self.count or _MOST_IMAGES, self.full)

    def beats(self, first: Point | None, second: Point | None, tries: int = 1) -> bool:
        found = self.difference(first, second) if first and second else None
        return found is not None and self.sign * found.value > found.margin(tries)

    def best_is_safer(self) -> bool:
        if self.best is self.start or not self.picks:
            return False
        alone = not self.beats(self.last, self.start)
        return self.beats(self.best, self.start if alone else self.last, self.tries)

    def is_rising(self) -> bool:
        early = [point for point in self.points[1:] if point.epoch <= self.last.epoch * 2 / 3]
        return bool(early) and all(self.beats(self.last, point) for point in early)


def _fewest_images(percentages: Sequence[float]) -> int | None:
    """The smallest set on which all these accuracies can occur. Release 0.1 logged no count."""
    shares = [Fraction(value / 100).limit_denominator(_MOST_IMAGES) for value in percentages]
    count = math.lcm(*(share.denominator for share in shares))
    return count if count <= _MOST_IMAGES and all(0 <= share <= 1 for share in shares) else None


def _collapse(run: RunContent, curve: _Curve) -> str | None:
    latest = {key: run.series(key)[-1].value for key in run.logged("val/")}
    if all(map(math.isnan, latest.values())):
        return f"The last {curve.name} is not a number. Try a lower learning rate, or no --amp."
    return collapse_warning(latest)


def _from_pretrained(run: RunContent) -> bool:
    return not str(run.config.get("weights") or "random:").startswith("random:")


def _unlabelled(run: RunContent, curve: _Curve) -> str:
    first, last = curve.points[0], curve.last
    story = f"went from {number(first.value)} to" if first is not last else "is"
    if curve.name.endswith("teacher_agreement"):
        worth = "It tends to move with accuracy if the teacher suits your images, but is no proof."
    elif _from_pretrained(run):
        worth = "When adapting pretrained weights, it does not predict accuracy."
    else:
        worth = "It can rise while accuracy falls."
    return (
        f"{curve.name} {story} {number(last.value)}, and the features have not collapsed. {worth} "
        "About 200 labelled images would show a change of 10 points, and 800 one of 5: choose them "
        "with `selfsup select`, then compare this run with its initial.pth in `selfsup probe`."
    )


def _peak(curve: _Curve) -> str:
    best = curve.best
    if best is None or best is curve.start or best.value == curve.last.value:
        return ""
    peak = f"{number(best.value)} at epoch {best.row['epoch']}"
    if curve.best_is_safer():
        return (
            f"Use best.pth: its {peak} is optimistic, as the pick of {curve.tries} validations, "
            "but stands out even allowing for that."
        )
    return f"The peak, {peak}, is the pick of {curve.tries} noisy validations, and so optimistic."


def _remedy(run: RunContent, curve: _Curve, use_best: bool) -> str:
    if names.is_of_a_head(curve.name):
        return "Lower the learning rate, and look for wrong labels with `selfsup check`."
    if not _from_pretrained(run):
        return (
            "Short runs often dip before they rise. Train longer, check in the report that the "
            "views keep what tells your classes apart, or lower the learning rate."
        )
    keep = "" if use_best else "Keep the weights that you started from. "
    return (
        f"{keep}Try the --views that suit your images, a lower learning rate, the distill recipe, "
        "or `selfsup auto`, which compares them."
    )


def _more_labels(curve: _Curve, gain: Difference) -> tuple[int | None, str]:
    smallest = _SMALLEST_OF_INTEREST * gain.full
    if max(-gain.low, gain.high) < smallest:
        return None, f"Any change is under {smallest:g}, so more labels would add little."
    if not math.isfinite(gain.margin()) or not curve.is_paired(curve.last):
        return None, "`selfsup probe` compares this run with its initial.pth image by image."
    size = max(abs(gain.value), smallest)
    needed = gain.units_to_tell(size)
    more = f"{needed - gain.units:,} more labelled {curve.unit}"
    return needed, f"About {more} would tell a change of {number(size)}."


def _sureness(gain: Difference) -> str:
    chance = 1 - gain.sureness()
    odds = "under 0.1%" if chance < 0.001 else f"{chance:.1%}"
    return f"a gap that luck gives {odds} of the time"


def _signed(value: float) -> str:
    return ("+" if value >= 0 else "") + number(value)


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
