"""Each image's effect on a score, for confidence intervals and paired comparisons of models.

The method is the jackknife, which resamples by leaving out one image, or one group, at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from selfsup.errors import SelfsupError


@dataclass(frozen=True, eq=False)
class Outcomes:
    """A score from 0 to `full`, with each image's part in it.

    Attributes:
        effects: (N,) how much lower the score is without each image.
        groups: (N,) names or numbers, shared by images that are not independent.
        step: What one image turning from wrong to right adds to an accuracy, or else 0. For a
            balanced score it is `balanced_step`.
        inflation: A factor on the variance, for images that were judged by one another.
    """

    score: float
    effects: np.ndarray
    groups: np.ndarray | None = None
    full: float = 100.0
    step: float = 0.0
    inflation: float = 1.0

    def __float__(self) -> float:
        return self.score

    def __len__(self) -> int:
        return len(self.effects)

    def variance(self) -> tuple[float, int]:
        """The score's variance, and the number of independent images or groups behind it."""
        numbers = np.arange(len(self))
        if self.groups is not None:
            numbers = np.unique(self.groups, return_inverse=True)[1]
        sizes = np.bincount(numbers)
        if len(sizes) < 2:
            return math.inf, len(sizes)
        effects = np.bincount(numbers, self.effects) * (len(self) - 1) / (len(self) - sizes)
        return self.inflation * (len(sizes) - 1) * float(effects.var()), len(sizes)

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, for as many independent images as would give this variance."""
        if not 0 <= self.score <= self.full:
            return math.nan, math.nan
        share, (variance, units) = self.score / self.full, self.variance()
        if units < 2:
            return 0.0, self.full
        count, z = units / self.inflation, float(special.ndtri(0.975))
        if not self.step or units < len(self) or self.step * len(self) > 1.001 * self.full:
            z = float(special.stdtrit(units - 1, 0.975))
            if variance > 1e-18 and 0 < share < 1:
                count = share * (1 - share) * self.full**2 / variance
            if self.step:  # a few groups or rare images that agree must not count as many
                count = min(count, self.full / self.step / self.inflation)
        centre = (count * share + z * z / 2) / (count + z * z)
        half = z * math.sqrt(count * share * (1 - share) + z * z / 4) / (count + z * z)
        low, high = max(0.0, centre - half) * self.full, min(1.0, centre + half) * self.full
        return min(low, self.score), max(high, self.score)


def accuracy(right: ArrayLike, groups: np.ndarray | None = None) -> Outcomes:
    """The percentage of (N,) booleans that are true."""
    hits = np.asarray(right, dtype=np.float64)
    if not len(hits):
        return Outcomes(math.nan, hits)
    score = 100 * float(hits.sum()) / len(hits)
    return Outcomes(
        score, (100 * hits - score) / max(len(hits) - 1, 1), groups, step=100 / len(hits)
    )


def balanced_accuracy(
    right: ArrayLike, labels: ArrayLike, groups: np.ndarray | None = None
) -> Outcomes:
    """The mean, over the classes that occur, of the percentage of their images that are right."""
    hits = 100 * np.asarray(right, dtype=np.float64)
    _, numbers, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    each = np.bincount(numbers, hits) / sizes
    effects = (hits - each[numbers]) / np.maximum(sizes - 1, 1)[numbers] / len(sizes)
    step = balanced_step(sizes) if is_unequal(numbers) else 0.0
    return Outcomes(float(each.mean()), effects, groups, step=step)


def is_unequal(labels: ArrayLike) -> bool:
    """Whether one of the classes that occur has over one and a half times the images of another."""
    sizes = np.unique(np.asarray(labels), return_counts=True)[1]
    return len(sizes) > 1 and bool(sizes.max() > 1.5 * sizes.min())


def balanced_step(sizes: np.ndarray) -> float:
    """100 over the number of images that would tell as much, if their classes were equal."""
    return 100 * float((1 / sizes).sum()) / len(sizes) ** 2


def mean_ratio(parts: ArrayLike, wholes: ArrayLike, groups: np.ndarray | None = None) -> Outcomes:
    """The mean over columns of sum(parts) / sum(wholes) in percent, from two (N, C) arrays.

    Intersections and unions give mIoU. Columns whose wholes are all 0 are left out.
    """
    above, below = (np.asarray(values, dtype=np.float64) for values in (parts, wholes))
    above, below = above[:, below.any(0)], below[:, below.any(0)]
    if not below.size:
        return Outcomes(math.nan, np.zeros(len(below)))
    ratios, others = above.sum(0) / below.sum(0), below.sum(0) - below
    effects = np.divide(above - ratios * below, others, np.zeros_like(above), where=others > 0)
    return Outcomes(100 * float(ratios.mean()), 100 * effects.mean(1), groups)


def precision_effects(
    scores: np.ndarray, hits: np.ndarray, owners: np.ndarray, positives: np.ndarray
) -> np.ndarray:
    """Each image's effect on one class's average precision, on a scale of 0 to 1.

    It is the derivative by the image's weight, which takes one pass where leaving each image out
    would take a pass for each.

    Args:
        scores, hits, owners: (D,) each guess's confidence, whether it is right, and its image.
        positives: (N,) what there is to find in each image.
    """
    order = np.argsort(-scores, kind="stable")
    ranked, hits, owners = -scores[order], hits[order].astype(np.float64), owners[order]
    passed = np.searchsorted(ranked, ranked, side="right")  # equal scores pass together
    precision = np.cumsum(hits)[passed - 1] / passed
    tied_from = np.searchsorted(ranked, ranked, side="left")

    def over_later_hits(values: np.ndarray) -> np.ndarray:
        return np.cumsum((hits * values)[::-1])[::-1][tied_from]

    own = hits * (precision + over_later_hits(1 / passed)) - over_later_hits(precision / passed)
    total = positives.sum()
    average = (hits * precision).sum() / total
    effects = np.bincount(owners, own, len(positives)) - average * positives
    return effects / np.maximum(total - positives, 1)


@dataclass(frozen=True)
class Difference:
    """One model's score minus another's on the same images.

    Attributes:
        error: Its standard error.
        units: The independent images or groups behind it.
        full: The scores' highest value, which no difference can exceed.
    """

    value: float
    error: float
    units: int
    full: float = 100.0

    def margin(self, comparisons: int = 1) -> float:
        """Half the 95% interval's width; wider for the best of several `comparisons`."""
        if self.units < 2:
            return math.inf
        return self.error * float(special.stdtrit(self.units - 1, 1 - 0.025 / comparisons))

    @property
    def low(self) -> float:
        return max(self.value - self.margin(), -self.full)

    @property
    def high(self) -> float:
        return min(self.value + self.margin(), self.full)

    def sureness(self, comparisons: int = 1) -> float:
        """1 minus the one-sided p-value, Bonferroni-corrected for `comparisons`."""
        if self.units < 2 or not self.error:
            return 0.0
        chance = float(special.stdtr(self.units - 1, -abs(self.value) / self.error))
        return max(0.0, 1 - comparisons * chance)

    def units_to_tell(self, size: float) -> int:
        """About how many images or groups would detect a difference of `size`, at 80% power."""
        needed = self.units * (2.8 * self.error / size) ** 2
        return int(float(f"{max(needed, 1.5 * self.units):.2g}"))


def compare(first: Outcomes, second: Outcomes) -> Difference:
    """`first` minus `second`, image by image. What both get right or wrong adds no noise."""
    if len(first) != len(second):
        raise SelfsupError(
            f"Scores on {len(first):,} and on {len(second):,} images cannot be compared in pairs."
        )
    variance, units = dataclasses.replace(first, effects=first.effects - second.effects).variance()
    # Agresti and Min's correction, so that a handful of disagreements is not significant.
    error = math.sqrt(variance + first.step**2)
    return Difference(first.score - second.score, error, units, first.full)


class Measured(dict[str, float]):
    """Scores by name. Those given as `Outcomes` keep them in `outcomes`, also through `|=`."""

    def __init__(self, scores: Mapping[str, float | Outcomes] | None = None) -> None:
        self.outcomes: dict[str, Outcomes] = {}
        self |= scores or {}

    def __ior__(self, scores: Any) -> Any:  # type: ignore[misc]
        for key, value in scores.items():
            if isinstance(value, Outcomes):
                self[key], self.outcomes[key] = value.score, value
            else:
                self[key] = value
        self.outcomes |= getattr(scores, "outcomes", {})
        return self


def as_numbers(scores: Mapping[Any, Any]) -> Measured:
    """Scores from a user's code, whose values may be tensors, as floats under text keys."""
    found = Measured(scores)
    numbers = Measured({str(key): float(value) for key, value in found.items()})
    numbers.outcomes = found.outcomes
    return numbers


def with_intervals(scores: Mapping[str, float | Outcomes]) -> Measured:
    """`scores` with `KEY_low` and `KEY_high` after each that has outcomes."""
    given, found = as_numbers(scores), Measured()
    for key, value in given.items():
        found[key] = value
        if key in given.outcomes:
            found[f"{key}_low"], found[f"{key}_high"] = given.outcomes[key].interval()
    found.outcomes = given.outcomes
    return found
