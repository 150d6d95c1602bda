"""The images that supervised training sees: the labelled ones, or a share of them."""

from __future__ import annotations

import numpy as np

from selfsup.console import logger
from selfsup.data.images import ImageSet
from selfsup.data.opening import supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError


def labelled_images(data: DataSettings) -> ImageSet:
    """`data.label_fraction` of each class, and at least one image of it.

    With one `split_seed`, a smaller share is a subset of a larger one. An image with several
    labels is kept if any of its classes picks it.
    """
    share = data.label_fraction
    if not is_number(share, 1e-9, 1):
        raise SelfsupError(f"data.label_fraction must be above 0 and at most 1, but is {share!r}.")
    bank = supervised_splits(data).bank
    if bank is None or bank.labels is None:
        raise SelfsupError(
            f"This recipe trains on labels, but {data.val_source or data.source} has none to "
            "train on. Give --data class folders, or a list file with `path label` lines."
        )
    if share == 1:
        return bank
    order = np.random.default_rng([data.split_seed, len(bank)]).permutation(len(bank))
    labels = bank.labels[order]
    if labels.ndim == 1:
        by_class = order[np.argsort(labels, kind="stable")]
        classes = np.split(by_class, np.cumsum(np.bincount(labels))[:-1])
    else:
        present = labels == 1
        classes = [order[column] for column in (*present.T, ~present.any(axis=1))]
    kept = np.unique(np.concatenate([own[: max(1, round(share * len(own)))] for own in classes]))
    logger.info(f"Training on the labels of {len(kept):,} of {len(bank):,} images.")
    return bank.subset(kept)
