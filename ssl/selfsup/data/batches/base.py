"""The contract between data sets and the engine: whole batches, by index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfsup.storage.seen import Seen


@dataclass(frozen=True)
class Moment:
    """Where in a run a batch falls. With a sample's index, it fixes that sample's augmentation."""

    seed: int = 0
    epoch: int = 0
    iteration: int = 0
    progress: float = 0.0


class BatchSet:
    """A data set that makes whole batches. It runs in loader workers and keeps no state.

    Attributes:
        unit: What `len` counts, for the log.
        seen: The record of the images whose targets it teaches, and of its hold-out. None: for a
            model with a head, the bank of the run's splits.
    """

    unit = "images"
    seen: Seen | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        """The keyword arguments of `Model.forward`: `inputs` as levels, `labels` and any extras.

        An optional `skipped` lists (path, reason) for each unreadable image that was replaced;
        the engine takes it out, logs it and counts it.
        """
        raise NotImplementedError

    def finish(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Last work on a batch, in the training process, once it is on the device."""
        return batch

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """The order in which an epoch visits the samples."""
        return np.random.default_rng([seed, epoch]).permutation(len(self))

    def model_arguments(self) -> dict[str, Any]:
        """Plain values that the model takes from the data, such as `classes`."""
        return {}
