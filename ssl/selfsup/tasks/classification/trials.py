"""Cross-validation of self-training: short trials that each hide a fold of the labels.

They take the first part of a run. The last one then goes on with all labels.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_SHARE = 0.4  # of a run's steps, for all the trials


@dataclass
class Trials:
    """Their plan and results, in the types that a checkpoint may hold.

    Attributes:
        rows, folds: The labelled images that a trial hides, and the number of that trial.
        probe: The linear probe's cross-validated logits for those images.
        logits: Their logits from the trials that have ended.
        references: The logits of each of those trials for a sample of the pool.
    """

    rows: Tensor
    folds: Tensor
    probe: Tensor
    logits: Tensor
    references: list[Tensor] = field(default_factory=list)

    @classmethod
    def plan(cls, rows: Tensor, folds: np.ndarray, probe: Tensor) -> Trials:
        """The same `folds` as the probe had, in which -1 is never hidden."""
        numbers = np.unique(folds[folds >= 0], return_inverse=True)[1]
        return cls(
            rows[torch.from_numpy(folds >= 0)],
            torch.from_numpy(numbers),
            probe,
            torch.zeros_like(probe),
        )

    @property
    def count(self) -> int:
        return int(self.folds.max()) + 1

    def hidden(self, trial: int) -> Tensor:
        return self.rows[self.folds == trial]

    def span(self, stage: int, steps: int) -> tuple[int, int]:
        """The first step and the end of a trial or, after the last, of the rest of the run."""
        start, end = (int(_SHARE * steps * n / self.count) for n in (stage, stage + 1))
        return start, end if stage < self.count else steps

    def record(self, logits: Tensor, reference: Tensor) -> None:
        """End a trial."""
        self.logits[self.folds == len(self.references)] = logits
        self.references.append(reference)

    def as_if_from(self, reference: Tensor) -> Tensor:
        """The hidden images' logits, on the scale of the model that gave `reference` for the pool.

        A longer run is surer of itself, so a threshold would not carry over. What does carry over
        is an image's rank in the pool, class by class.
        """
        moved, wanted = torch.empty_like(self.logits), _log_odds(reference).sort(0).values
        for trial, own in enumerate(self.references):
            known, rows = _log_odds(own).sort(0).values, self.folds == trial
            for column, values in enumerate(_log_odds(self.logits[rows]).T):
                ranks = np.interp(values, known[:, column], np.linspace(0, 1, len(known)))
                odds = np.interp(ranks, np.linspace(0, 1, len(wanted)), wanted[:, column])
                moved[rows, column] = F.logsigmoid(torch.from_numpy(odds).float())
        return moved


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class against all others."""
    own = logits.double().log_softmax(1)
    return own - own.expm1().neg().clamp_min(1e-15).log()
