"""The data of self-training: a few labelled images, a pool, and held-out images in neither."""

from __future__ import annotations

from typing import Any

import numpy as np

from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.images import Chain, ImageSet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.views.dataset import ViewDataset
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from selfsup.storage.preprocessing import Preprocessing


@DATASETS.register_module()
class PoolDataset(ViewDataset):
    """Views and `indices` of the labelled images, the pool, and the labelled ones over again.

    Labels that the pool itself may have are never read.

    Args:
        labelled_share: The least share of an epoch that the labelled images make up.

    Attributes:
        known: The labels of the first images.
        distinct: Where the repeats begin.
    """

    def __init__(self, *, labelled_share: float = 0.1, **views: Any) -> None:
        if not is_number(labelled_share, 0, 0.9):
            raise SelfsupError(f"labelled_share must be from 0 to 0.9, not {labelled_share!r}.")
        self._share = labelled_share
        super().__init__(**{**views, "indexed": True, "labelled": False})

    def open(self, data: DataSettings) -> ImageSet:
        splits = open_splits(data)
        bank, pool, self.held_out = splits.bank, splits.train, splits.drawn()
        if bank is None or bank.labels is None or len(np.unique(bank.labels)) < 2:
            raise SelfsupError(
                "selftrain needs labels of two classes or more, and some to hold out. Give them "
                "as --val-data: class folders, or a table that `selfsup select` wrote, filled in."
            )
        if bank.labels.ndim == 2:
            raise SelfsupError(
                "selftrain takes one label an image. For several, use the finetune recipe."
            )
        if data.label_fraction != 1:
            raise SelfsupError("data.label_fraction is for the linear and finetune recipes.")
        self.known, self.classes, self.distinct = bank.labels, bank.classes, len(bank) + len(pool)
        repeats = max(0, round(len(pool) * self._share / (1 - self._share) / len(bank)) - 1)
        return Chain([bank, pool, *[bank] * repeats])

    def model_arguments(self) -> dict[str, Any]:
        return {"classes": list(self.classes), "multi_label": False}


@DATASETS.register_module()
class PoolHeldOut(EvaluationSet):
    """For ValidateHook's `dataset`: the labelled images that PoolDataset leaves out."""

    def __init__(self, data: DataSettings, preprocessing: Preprocessing) -> None:
        super().__init__(open_splits(data).queries, preprocessing, data)
