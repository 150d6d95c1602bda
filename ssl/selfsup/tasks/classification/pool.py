"""The data of self-training: a few labelled images, a pool, and any held-out images."""

from __future__ import annotations

from typing import Any

import numpy as np

from selfsup.console import quoted
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.dataset import BOXES, LABELS
from selfsup.data.identity import among
from selfsup.data.images import Chain, ImageSet
from selfsup.data.opening import open_dataset, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import HOLDOUT, Splits
from selfsup.data.views.dataset import ViewDataset
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from selfsup.storage.preprocessing import Preprocessing

_FEW_HELD_OUT = 100


def few_labels(splits: Splits, data: DataSettings) -> ImageSet | None:
    """All labelled images, if they are too few to hold any out.

    A val split is always held out, and so is a share that the user has set.
    """
    bank, queries = splits.bank, splits.queries
    is_drawn = splits.query_split == HOLDOUT and splits.chooses
    if not is_drawn or data.holdout != DataSettings.holdout or len(queries) >= _FEW_HELD_OUT:
        return None
    assert bank is not None and bank.labels is not None and queries.labels is not None
    labels = np.concatenate([bank.labels, queries.labels])
    groups = None if bank.groups is None else np.concatenate([bank.groups, queries.groups])
    return Chain([bank, queries]).relabelled(labels, bank.classes).grouped(groups)


def refuse_objects(data: DataSettings) -> None:
    """Boxes and masks have their own way to learn from a pool."""
    labelled = open_dataset(data.val_source or data.source, data, None)
    if labelled.targets != LABELS and not open_dataset(labelled, data).classes:
        recipe = "detect" if labelled.targets == BOXES else "segment"
        plain = data.plain()
        pool = "IMAGES" if plain.val_source is None else quoted(plain.source)
        raise SelfsupError(
            f"selftrain learns class labels, and {labelled} has {labelled.targets}. To learn those "
            f"with a pool, run: selfsup train {recipe} --data "
            f"{quoted(plain.val_source or plain.source)} --pool {pool}"
        )


@DATASETS.register_module()
class PoolDataset(ViewDataset):
    """Views and `indices` of the labelled images, the pool, and the labelled ones over again.

    Labels that the pool itself may have are never read.

    Args:
        labelled_share: The least share of an epoch that the labelled images make up.
        cross_validate: With `few_labels`, hold none out.

    Attributes:
        known: The labelled images, which come first.
        learned: Flags of those whose labels the starting weights have learned.
        distinct: Where the repeats begin.
        holds_out: Whether there are other labelled images to validate on.
    """

    trains_a_head = True

    def __init__(
        self, *, labelled_share: float = 0.1, cross_validate: bool = False, **views: Any
    ) -> None:
        if not is_number(labelled_share, 0, 0.9):
            raise SelfsupError(f"labelled_share must be from 0 to 0.9, not {labelled_share!r}.")
        self._share, self._cross_validate = labelled_share, cross_validate
        super().__init__(**{**views, "indexed": True, "labelled": False})

    def open(self, data: DataSettings) -> ImageSet:
        splits = open_splits(data)
        few = few_labels(splits, data) if self._cross_validate else None
        known, pool, self.holds_out = few or splits.bank, splits.train, few is None
        if known is None or known.labels is None or len(np.unique(known.labels)) < 2:
            raise SelfsupError(
                "selftrain needs labels of two classes or more, and some to hold out. Give them "
                "as --val-data: class folders, or a table that `selfsup select` wrote, filled in."
            )
        if known.labels.ndim == 2:
            raise SelfsupError(
                "selftrain takes one label an image. For several, use the finetune recipe."
            )
        if data.label_fraction != 1:
            raise SelfsupError("data.label_fraction is for the linear and finetune recipes.")
        self.seen = splits.record(known)
        self.known, self.learned = known, among(known, data.seen.learned)
        self.distinct = len(known) + len(pool)
        repeats = max(0, round(len(pool) * self._share / (1 - self._share) / len(known)) - 1)
        return Chain([known, pool, *[known] * repeats])

    def model_arguments(self) -> dict[str, Any]:
        return {"classes": list(self.known.classes), "multi_label": False}


@DATASETS.register_module()
class PoolHeldOut(EvaluationSet):
    """For ValidateHook's `dataset`: the labelled images that PoolDataset leaves out."""

    def __init__(self, data: DataSettings, preprocessing: Preprocessing) -> None:
        splits = open_splits(data)
        super().__init__(splits.queries, preprocessing, data)
        self.chooses = splits.chooses
