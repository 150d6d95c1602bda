"""Accuracy from a few labels a class, over many draws of those labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.console import warn_once
from selfsup.evaluation import arrays
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels, whole, wholes
from selfsup.evaluation.outcomes import Measured, Outcomes, accuracy
from selfsup.registry import EVALUATORS


@EVALUATORS.register_module()
class FewShot(Evaluator):
    """Nearest class mean of normalised features: `fewshot_top1` and `fewshot_top1_std`.

    Args:
        shots: Bank images a class. Further numbers in a list add a suffix: `fewshot_top1_s10`.
        episodes: Draws that the mean and the standard deviation are taken over.
        ways: Classes in an episode, which is scored on their queries. None: all.
    """

    def __init__(
        self,
        shots: int | Sequence[int] = 5,
        episodes: int = 20,
        ways: int | None = None,
        seed: int = 0,
    ) -> None:
        self.shots = wholes(self, "shots", shots)
        self.episodes = whole(self, "episodes", episodes)
        self.ways = None if ways is None else whole(self, "ways", ways, least=2)
        self.seed = whole(self, "seed", seed, least=0)

    def __call__(self, data: Features) -> dict[str, float]:
        labels, truth = both_labels(self, data)
        assert data.bank is not None
        keys = ["fewshot_top1", *(f"fewshot_top1_s{shots}" for shots in self.shots[1:])]
        if not arrays.all_finite(data.queries, data.bank):
            return arrays.nan_scores(key + end for key in keys for end in ("", "_std"))
        classes, sizes = labels.unique(return_counts=True)
        if sizes.min() < max(self.shots):
            warn_once(
                f"Classes with fewer than {max(self.shots)} images give FewShot all they have."
            )
        if self.ways is not None and self.ways > len(classes):
            warn_once(f"There are only {len(classes)} classes, so FewShot is {len(classes)}-way.")
        queries = arrays.unit_rows(data.queries.to(data.device))
        rng = np.random.default_rng(self.seed)
        results = torch.empty(len(self.shots), self.episodes, dtype=torch.float64)
        effects = np.zeros((len(self.shots), len(truth)))
        for episode in range(self.episodes):
            groups = arrays.rows_by_class(labels, rng)
            drawn = np.sort(rng.permutation(len(groups))[: self.ways]).tolist()
            asked: Any = np.isin(truth, classes[drawn]) if self.ways else slice(None)
            for number, shots in enumerate(self.shots):
                means = [arrays.unit_rows(data.bank[groups[c][:shots]]).mean(0) for c in drawn]
                cosines = queries[asked] @ arrays.unit_rows(torch.stack(means)).to(data.device).T
                nearest = (cosines == cosines.amax(1, keepdim=True)).cpu()
                wanted = classes[drawn] == truth[asked, None]
                right = accuracy((nearest == wanted).all(1) & wanted.any(1))  # a tie is a miss
                results[number, episode] = right.score
                effects[number, asked] += right.effects
        scores: dict[str, float | Outcomes] = {}
        for key, each, own in zip(keys, results, effects):
            each = each[~each.isnan()]  # episodes whose classes have no queries
            scores[key] = Outcomes(float(each.mean()), own / max(len(each), 1), data.query_groups)
            scores[f"{key}_std"] = float((each - each.mean()).square().mean().sqrt())
        return Measured(scores)
