"""A forward pass over held-out images, shared by the evaluators that need the same results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.data.images import ImageSet
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.data.splits import choose_splits
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator


class Pass:
    """Chooses its images once, and scores a model on them at each validation.

    Attributes:
        evaluator: The usual evaluator that it feeds, for messages.
        scored: The images that it scores, if it knows them.
        chooses: False if those are of a test split, whose scores nothing may follow.
    """

    evaluator = ""
    scored: ImageSet | None = None
    chooses = True

    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        data: DataSettings,
        *,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        self.evaluators, self.data = list(evaluators), data
        self.batch_size, self.workers = batch_size, workers

    def bank_and_queries(self, targets: str) -> tuple[ImageSet, ImageSet]:
        """The training and the held-out images of `--val-data`, or else of `--data`."""
        dataset = open_dataset(self.data.val_source or self.data.source, self.data, targets)
        splits = choose_splits(dataset, None, self.data)
        if not splits.bank or not splits.queries:
            raise SelfsupError(f"{self.evaluator} needs two images with {targets} in {dataset}.")
        self.scored, self.chooses = splits.queries, splits.chooses
        return splits.bank, splits.queries

    def sample(self, images: ImageSet, count: int) -> ImageSet:
        """Up to `count` of `images` in their order, the same ones in every run."""
        order = np.random.default_rng(self.data.split_seed).permutation(len(images))
        return images.subset(np.sort(order[:count]))

    def check(self, model: Any) -> None:
        """Refuse a model that cannot be scored, before it is trained."""

    def run(self, model: Any) -> dict[str, float]:
        """Called on all processes, in eval mode and without gradients. Rank 0's result counts."""
        raise NotImplementedError
