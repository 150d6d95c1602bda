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


def neighbour_workload(queries: ImageSet, bank: ImageSet, split: str) -> Workload:
    def score(results: list[Result], run: RunPictures, batch_size: int) -> dict[str, Any]:
        known, starts = [], range(0, len(bank), batch_size)
        for start in progress(starts, "kNN bank", len(starts)):
            known += run([bank.load(i) for i in range(start, min(start + batch_size, len(bank)))])
        features = Features(
            torch.from_numpy(np.stack([result["features"] for result in results])),
            torch.tensor(queries.labels),
            torch.from_numpy(np.stack([result["features"] for result in known])),
            torch.tensor(bank.labels),
            bank.classes,
            query_groups=queries.groups,
        )
        return {"split": split, **with_intervals(KNN()(features))}

    return Workload(queries, score)
