"""Comparing each validation with the one before training, image by image."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from selfsup.evaluation.outcomes import Outcomes, compare


@dataclasses.dataclass
class Start:
    """The monitored score before training, in the types that a checkpoint may hold."""

    key: str
    score: float
    effects: Tensor

    @classmethod
    def of(cls, key: str, outcomes: Outcomes) -> Start:
        return cls(key, float(outcomes.score), torch.tensor(outcomes.effects))

    def gain(self, outcomes: Mapping[str, Outcomes]) -> dict[str, float]:
        """`KEY_gain`, its standard error, and the independent images or groups behind them.

        Where those are groups, `KEY_images` counts the images.
        """
        now = outcomes.get(self.key)
        if now is None or len(now) != len(self.effects):  # the data has changed since
            return {}
        before = dataclasses.replace(now, score=self.score, effects=np.asarray(self.effects.cpu()))
        found = compare(now, before)
        figures = {"gain": found.value, "gain_error": found.error, "units": float(found.units)}
        if found.units < len(now):
            figures["images"] = float(len(now))
        return {f"{self.key}_{name}": value for name, value in figures.items()}
