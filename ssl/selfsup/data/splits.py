"""Which images train, which label the kNN bank, and which are held out."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from selfsup.data import holdout
from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset, class_counts
from selfsup.data.images import Chain, ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

_UNLABELLED_QUERIES = 10_000


@dataclass(frozen=True)
class Splits:
    """The parts that a run uses.

    Attributes:
        train: What pretraining sees. It never has a held-out image.
        bank: The labelled images that queries are compared with, or None without labels.
        queries: The held-out images or, when there are none, a sample of `train`.
        query_split: Where they came from: 'val', 'valid', 'test', 'holdout' or 'train'.
        notes: Sentences for the log.
    """

    train: ImageSet
    bank: ImageSet | None
    queries: ImageSet
    query_split: str
    notes: list[str]


def split_layout(layout: Dataset, settings: DataSettings) -> Splits:
    """Choose the parts of one source."""
    notes = list(layout.notes)
    pool, own = _pool(layout), layout.splits.get("train") or layout.splits.get(UNSPLIT)
    held_out = {name: layout.splits[name] for name in HELD_OUT if name in layout.splits}
    if own is not None and own.labels is not None:
        for name, queries in held_out.items():
            if _can_score(own, queries, name, notes):
                return Splits(pool, own, queries, name, notes)
        parts = _hold_out(own, settings, notes)
        if parts:
            extra = layout.splits.get("unlabelled")
            train = parts[0] if extra is None else Chain([parts[0], _outside(extra, parts[1])])
            return Splits(train, *parts, "holdout", notes)
    for name, labelled in held_out.items():
        parts = None if labelled.labels is None else _hold_out(labelled, settings, notes)
        if parts:
            notes.append(f"The {name} split supplies both the kNN bank and the queries.")
            return Splits(pool, *parts, "holdout", notes)
    if held_out:
        name, queries = next(iter(held_out.items()))
        return Splits(pool, None, queries.relabelled(None), name, notes)
    order = np.random.default_rng(settings.split_seed).permutation(len(pool))
    sample = pool.subset(np.sort(order[:_UNLABELLED_QUERIES])).relabelled(None)
    return Splits(pool, None, sample, "train", notes)


def _pool(layout: Dataset) -> ImageSet:
    """Everything in a source that may be trained on."""
    parts = [images for name, images in layout.splits.items() if name not in HELD_OUT]
    if not parts and len(layout.splits) == 1:
        raise SelfsupError(
            f"The data has only a {next(iter(layout.splits))} split and no training images. Add "
            "a train split, or give the path of that split itself to use it as a whole set."
        )
    if not parts:
        raise SelfsupError(f"The data has no train split, only {' and '.join(layout.splits)}.")
    return parts[0] if len(parts) == 1 else Chain(parts)


def _can_score(bank: ImageSet, queries: ImageSet, name: str, notes: list[str]) -> bool:
    if queries.labels is None:
        notes.append(f"The {name} split has no labels, so it is not used for validation.")
        return False
    asked, known = class_counts(queries) > 0, class_counts(bank) > 0
    if not (asked & known).any():
        notes.append(f"The {name} split shares no class with train, so it is not used.")
        return False
    unseen = [queries.classes[index] for index in np.flatnonzero(asked & ~known)]
    if unseen:
        notes.append(
            f"{len(unseen)} class(es) of the {name} split have no training image and can only be "
            f"missed: {', '.join(unseen[:8])}."
        )
    if name == "test":
        notes.append("There is no labelled val split, so best.pth is being picked on test data.")
    return True


def _hold_out(
    images: ImageSet, settings: DataSettings, notes: list[str]
) -> tuple[ImageSet, ImageSet] | None:
    """The kept and the held-out part."""
    assert images.labels is not None
    held = holdout.draw(images.labels, images.groups, settings.holdout, settings.split_seed)
    unit = "images" if images.groups is None else "groups"
    if not held.any():
        why = f"No class has two {unit}" if settings.holdout else "data.holdout is 0"
        notes.append(f"{why}, so nothing is held out and the labels are not used.")
        return None
    how = "by class" if images.groups is None else "by class and in whole groups"
    notes.append(
        f"Held out {int(held.sum()):,} of {len(images):,} labelled images for validation, "
        f"{how}, with seed {settings.split_seed}."
    )
    return images.subset(np.flatnonzero(~held)), images.subset(np.flatnonzero(held))


def _outside(images: ImageSet, held: ImageSet) -> ImageSet:
    """`images` less those of the groups that are held out."""
    if images.groups is None or held.groups is None:
        return images
    return images.subset(np.flatnonzero(~np.isin(images.groups, held.groups)))


def _without(pool: ImageSet, queries: ImageSet, notes: list[str]) -> ImageSet:
    """`pool` less the files that are also queries: a labelled set often lies inside the pool."""
    paths = [queries.path(index) for index in range(len(queries))]
    real = set(map(os.path.realpath, paths))
    names = {path.rpartition("/")[2] for path in (*paths, *real)}
    keep = np.ones(len(pool), dtype=bool)
    for index in range(len(pool)):
        path = pool.path(index)
        # `Name[3]` is a place in a user's source, and two such sources can share a name.
        if path.rpartition("/")[2] in names and ("/" in path or os.path.exists(path)):
            keep[index] = os.path.realpath(path) not in real
    if keep.all():
        return pool
    if not keep.any():
        raise SelfsupError("Every image of --data is held out by --val-data. Leave --val-data out.")
    notes.append(f"{int((~keep).sum()):,} images of --data are held out by --val-data.")
    return pool.subset(np.flatnonzero(keep))
