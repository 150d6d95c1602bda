"""Following one score: its best value, and how long it has not improved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from selfsup.errors import SelfsupError, suggest
from selfsup.evaluation import names
from selfsup.evaluation.collapse import collapse_warning


@dataclass
class BestScore:
    """The record of one score.

    Attributes:
        monitor: The score's key. None picks the most informative one of the first validation.
        rule: `max` or `min`. None: `max`, except for the scores of ours where less is better.
        best: The best `score` with its `epoch` and `iter`, once there is a finite one.
        to_beat: The score at the last gain above `min_delta`, so that small gains add up.
        waited: Validations since then.
    """

    monitor: str | None = None
    rule: str | None = None
    min_delta: float = 0.0
    best: dict[str, Any] | None = None
    to_beat: float | None = None
    waited: int = 0

    def __post_init__(self) -> None:
        self.rule = {"greater": "max", "less": "min"}.get(str(self.rule), self.rule)  # mmengine's
        if self.rule not in ("max", "min", None):
            raise SelfsupError(f"ValidateHook's rule is 'max' or 'min', not {self.rule!r}.")
        self._choose_rule()

    def _choose_rule(self) -> None:
        if self.rule is None and self.monitor is not None:
            self.rule = "min" if self.monitor in names.LESS_IS_BETTER else "max"

    def update(
        self, scores: Mapping[str, float], epoch: int, iteration: int, preferred: Sequence[str] = ()
    ) -> bool:
        """Take a validation's scores in, and say whether they are the best so far.

        Without a `monitor`, it becomes the first of `preferred` that they have.
        """
        if not scores:
            return False
        if self.monitor is None:
            known = (key for key in preferred if key in scores)
            self.monitor = next(known, min(scores, key=names.importance))
            self._choose_rule()
        if self.monitor not in scores:
            raise SelfsupError(
                f"ValidateHook monitors '{self.monitor}', which no evaluator reports. "
                f"{suggest(self.monitor, scores)}"
            )
        score = scores[self.monitor]
        self.waited += 1
        if self.gain(score, self.to_beat) > self.min_delta:
            self.to_beat, self.waited = score, 0
        is_best = self.gain(score, self.best["score"] if self.best else None) > 0
        if is_best:
            self.best = {"score": score, "epoch": epoch, "iter": iteration}
        return is_best

    def prefer_latest(self, scores: Mapping[str, float], epoch: int, iteration: int) -> bool:
        """Make the latest scores the best, unless they show a collapse. Call after `update`."""
        score = scores[str(self.monitor)]
        sound = math.isfinite(score) and collapse_warning(scores) is None
        if sound:
            self.best = {"score": score, "epoch": epoch, "iter": iteration}
        return sound

    def gain(self, score: float, before: float | None) -> float:
        if not math.isfinite(score):
            return -math.inf
        if before is None:
            return math.inf
        return before - score if self.rule == "min" else score - before
