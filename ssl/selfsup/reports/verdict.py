"""Whether a run helped, judged from its validation scores.

The verdict compares the last weights with the first. That is one test, fixed in advance, which
wrongly says "better" 2.5% of the time. Advice to use the best epoch has another 2.5%, shared among
all the epochs that it was picked from.
"""

from __future__ import annotations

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
        gain: `last` minus `start`, with its standard `error` and its interval, `low` to `high`.
        labels_needed: If there are too few labelled images or groups, about how many would do.
        use_best: Whether best.pth is the better choice, even allowing for luck.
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
        advice = (
            'The run was never validated. That takes dict(type="ValidateHook") in custom_hooks, '
            "and more than a few images."
        )
        return Verdict("No verdict", "neutral", advice)
    key = run.monitor
    if names.is_label_free(key):  # prefer a score from labels, even if best.pth ignores it
        key = min(run.logged("val/"), key=names.importance)
    curve = _Curve(run, key)
    start, last = curve.start, curve.last

    def verdict(headline: str, *sentences: str, outcome: str = CANNOT_TELL, **more: Any) -> Verdict:
        tone = {BETTER: "good", WORSE: "bad", CANNOT_TELL: "neutral"}[outcome]
        text, first = " ".join(filter(None, sentences)), start and start.value
        return Verdict(
            headline, tone, text, curve.best, outcome, curve.name, first, last.value, **more
        )

    if collapse := _collapse(run):
        return verdict("Collapsed", collapse, outcome=WORSE)
    if math.isnan(last.value):
        return verdict("No verdict", f"The last {names.in_words(key)} is not a number.")
    if names.is_label_free(key):
        return verdict("Cannot tell without labels", _without_labels(run, curve))
    change, peak, caveat = curve.change(), _peak(curve), ""
    if names.is_of_a_head(key):
        caveat = "To see whether pretraining helped this model, run `selfsup transfer`."
    if "val/probe_top1" in last.row:
        caveat = f"The start is a linear probe on the same labels.{_how_scored(last)}"
    if last.row.get("val/probe_kept"):
        return verdict("The probe is kept", _probe_won(last))
    caveat = f"{names.by_class(last.row, key)} {caveat}".strip()
    if start and last.row.get("pool/start_kept"):
        kept: Any = {"gain": curve.difference(last, start), "use_best": curve.best_is_safer()}
        return verdict("The start is kept", _start_kept(curve), peak, **kept)
    if curve.has_pool:
        caveat = "The start is this model after it had learned the annotated images alone."
    if start is None or start is last:
        when = "before" if start is None else "after"
        why = f"Nothing was scored {when} training, so there is nothing to compare it with."
        return verdict("No verdict", f"{change}.", why, peak, caveat)
    gain = curve.difference(last, start)
    if gain is None:
        why = "This score has no confidence interval, so any change may be chance."
        return verdict("Cannot tell", f"{change}.", why, peak)

    found: dict[str, Any] = {"gain": gain, "use_best": curve.best_is_safer()}
    if curve.beats(last, start):
        rising = curve.is_rising() and not found["use_best"]
        longer = "It kept improving, so a longer run may gain more." if rising else ""
        text = [_evidence(curve, gain), longer, peak, caveat]
        return verdict("Better than the start", *text, outcome=BETTER, **found)
    if curve.beats(start, last):
        text = [_evidence(curve, gain), peak, _remedy(run, curve, found["use_best"])]
        return verdict("Worse than the start", *text, outcome=WORSE, **found)
    needed, doubt = _doubt(curve, gain)
    return verdict("Cannot tell", doubt, peak, caveat, labels_needed=needed, **found)


class _Curve:
    """The validations of one score, and which of their differences are more than noise."""

    def __init__(self, run: RunContent, key: str) -> None:
        self.key, self.name = key, key.removeprefix("val/")
        self.chooses_best = key == run.monitor
        self.is_test = bool(run.summary.get("watched"))
        self.sign = -1 if self.chooses_best and run.summary.get("rule") in ("min", "less") else 1
        points = run.series(key)
        self.points = [point for point in points if not math.isnan(point.value)]
        self.last = points[-1]
        starts = [point for point in self.points if point.row.get("pool/start")][-1:]
        self.has_pool = bool(starts)
        starts += [point for point in self.points[:1] if not point.row["iter"]]
        self.start = next(iter(starts), None)
        self.best = max(self.points, key=lambda point: self.sign * point.value, default=None)
        self.tries = max(1, len(self.points) - 1)
        self.labels = "labelled groups" if f"{key}_images" in self.last.row else "labels"
        self.count = None  # of the scored images, for a run that logged no intervals
        if _ACCURACY.fullmatch(self.name) and f"{key}_low" not in self.last.row:
            self.count = _fewest_images([point.value for point in self.points])
        highest = max(((self.interval(point) or (0, 0))[1] for point in self.points), default=0)
        self.full = 100 if names.unit(key) or highest > 1 else 1  # a user's score may be either

    def interval(self, point: Point) -> tuple[float, float] | None:
        if self.count and not point.interval(self.key):
            return accuracy(
                np.arange(self.count) < round(point.value * self.count / 100)
            ).interval()
        return point.interval(self.key)

    def shown(self, value: float) -> str:
        return _short(value) + names.unit(self.key)

    def points_of(self, size: float) -> str:
        """A change of this size, in words."""
        return _short(size) + (" points" if self.full == 100 else "")

    def change(self) -> str:
        """A clause such as `Mean IoU rose from 70% to 75%`."""
        name, first, last = names.subject(self.key), self.start, self.last
        if first is None or first is last:
            ends = last.interval(self.key)
            interval = f" (95% interval: {' to '.join(map(self.shown, ends))})" if ends else ""
            return f"{name} is {self.shown(last.value)}{interval}"
        before, after = self.shown(first.value), self.shown(last.value)
        if before == after:
            return f"{name} stayed at {after}"
        return f"{name} {'rose' if last.value > first.value else 'fell'} from {before} to {after}"

    def is_paired(self, point: Point) -> bool:
        return all(point.row.get(f"{self.key}_{end}") is not None for end in ("gain", "units"))

    def difference(self, first: Point, second: Point) -> Difference | None:
        """Paired if one of the two is the start. Otherwise as if independent, which is cautious."""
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
        # Newcombe's method, from the halves of the two intervals that face each other.
        error = math.hypot(upper.value - above[0], below[1] - lower.value) / 1.96
        return Difference(value, error, self.count or _MOST_IMAGES, self.full)

    def beats(self, first: Point | None, second: Point | None, tries: int = 1) -> bool:
        found = self.difference(first, second) if first and second else None
        return found is not None and self.sign * found.value > found.margin(tries)

    def best_is_safer(self) -> bool:
        if self.best is self.start or not self.chooses_best or self.is_test:
            return False
        to_beat = self.last if self.beats(self.last, self.start) else self.start
        return self.beats(self.best, to_beat, self.tries)

    def is_rising(self) -> bool:
        early = [point for point in self.points[1:] if point.epoch <= self.last.epoch * 2 / 3]
        return bool(early) and all(self.beats(self.last, point) for point in early)


def _fewest_images(percentages: Sequence[float]) -> int | None:
    """The smallest set on which all these accuracies can occur. Release 0.1 logged no count."""
    shares = [Fraction(value / 100).limit_denominator(_MOST_IMAGES) for value in percentages]
    count = math.lcm(*(share.denominator for share in shares))
    return count if count <= _MOST_IMAGES and all(0 <= share <= 1 for share in shares) else None


def _how_scored(last: Point) -> str:
    if not (count := last.row.get("val/cross_validated")):
        return ""
    return (
        f" The scores are cross-validated, and the result has learned from all {count:,.0f} labels."
    )


def _probe_won(last: Point) -> str:
    kind = "balanced" if "val/probe_balanced" in last.row else "top1"
    ours, probe = (_short(last.row[f"val/{name}_{kind}"]) for name in ("selftrain", "probe"))
    score = "a balanced accuracy" if kind == "balanced" else "an accuracy"
    return (
        f"Self-training reached {score} of {ours}%, but a linear probe on the same labels reached "
        f"{probe}%, so this run holds the probe.{_how_scored(last)} "
        f"{names.by_class(last.row, f'val/probe_{kind}')}"
    ).strip()


def _start_kept(curve: _Curve) -> str:
    return (
        f"With the pool, {curve.change()[0].lower()}{curve.change()[1:]}. So this run holds the "
        "model that had learned the annotated images alone. A longer run or a --teacher gives "
        "better pseudo-labels."
    )


def _collapse(run: RunContent) -> str | None:
    latest = {key: run.series(key)[-1].value for key in run.logged("val/")}
    if all(map(math.isnan, latest.values())):
        return "The last scores are all NaN. Try a lower learning rate, or train without --amp."
    return collapse_warning(latest)


def _from_pretrained(run: RunContent) -> bool:
    return not str(run.config.get("weights") or "random:").startswith("random:")


def _without_labels(run: RunContent, curve: _Curve) -> str:
    if curve.name.endswith("teacher_agreement"):
        worth = "This score tends to follow accuracy if the teacher suits your images."
    elif _from_pretrained(run):
        worth = "When pretrained weights are adapted, this score does not predict accuracy."
    else:
        worth = "This score can rise while accuracy falls."
    return (
        f"{curve.change()}, and the features have not collapsed. {worth} To be sure, label some "
        "images: about 200 show a change of 10 points, and 800 a change of 5. Choose them with "
        "`selfsup select`, then compare this run with its initial.pth in `selfsup probe`."
    )


def _peak(curve: _Curve) -> str:
    best = curve.best
    if best is None or best is curve.start or best.value == curve.last.value:
        return ""
    peak = f"{curve.shown(best.value)} at epoch {best.row['epoch']}"
    if curve.best_is_safer():
        return f"Use best.pth: it reached {peak}, which is more than luck explains."
    return f"It peaked with {peak}, but the best of {curve.tries} validations is partly luck."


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


def _evidence(curve: _Curve, gain: Difference) -> str:
    """The change of a run that is clearly better or worse, and how sure it is."""
    labels = f" on {gain.units:,} {curve.labels}" if curve.is_paired(curve.last) else ""
    low, high = sorted([abs(gain.low), abs(gain.high)])
    chance = 1 - gain.sureness()
    odds = "less than 0.1%" if chance < 0.001 else f"{chance:.1%}"
    return (
        f"{curve.change()}{labels}. The change is {curve.points_of(abs(gain.value))} (95% "
        f"interval: {_short(low)} to {_short(high)}), which luck alone gives {odds} of the time."
    )


def _doubt(curve: _Curve, gain: Difference) -> tuple[int | None, str]:
    """How many labels would settle a change that may be chance, and that in words."""
    change, smallest = curve.change(), _SMALLEST_OF_INTEREST * gain.full
    if max(-gain.low, gain.high) < smallest:
        size = curve.points_of(smallest)
        return None, f"{change}. Any real change is under {size}, so more labels would add little."
    if not math.isfinite(gain.margin()) or not curve.is_paired(curve.last):
        advice = "Compare this run with its initial.pth in `selfsup probe`."
        return None, f"{change}, but that may be chance. {advice}"
    needed = gain.units_to_tell(max(abs(gain.value), smallest))
    effect = "settle it"
    if abs(gain.value) < smallest:
        effect = f"show a change of {curve.points_of(smallest)}"
    few = f"{gain.units:,} {curve.labels} are too few to be sure"
    return needed, f"{change}, but {few}. About {needed:,} would {effect}."


def _short(value: float) -> str:
    return number(value).removesuffix(".0")
