"""A backbone's kNN accuracy in the runtime that `bench` times."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from selfsup.console import progress
from selfsup.data.images import ImageSet
from selfsup.evaluation.base import Features
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.outcomes import with_intervals
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import RunPictures, Workload


class NeighbourWorkload(Workload):
    is_scored = True

    def __init__(self, queries: ImageSet, bank: ImageSet, split: str) -> None:
        super().__init__(queries)
        self._bank, self._split = bank, split

    def score(self, results: list[Result], run: RunPictures, batch_size: int) -> dict[str, Any]:
        bank, known = self._bank, []
        starts = range(0, len(bank), batch_size)
        for start in progress(starts, "kNN bank", len(starts)):
            known += run([bank.load(i) for i in range(start, min(start + batch_size, len(bank)))])
        features = Features(
            torch.from_numpy(np.stack([result["features"] for result in results])),
            torch.tensor(self.images.labels),
            torch.from_numpy(np.stack([result["features"] for result in known])),
            torch.tensor(bank.labels),
            bank.classes,
            query_groups=self.images.groups,
        )
        return {"split": self._split, **with_intervals(KNN()(features))}
