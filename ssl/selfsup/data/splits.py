"""Which images are trained on and which are held out, whatever their targets are."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace

import numpy as np

from selfsup.data import holdout
from selfsup.data.dataset import HELD_OUT, LABELS, UNSPLIT, Dataset, class_counts
from selfsup.data.images import Chain, ImageSet
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError

HOLDOUT = "holdout"
_UNLABELLED_QUERIES = 10_000


@dataclass(frozen=True)
class Splits:
    """The parts that a run uses.

    Attributes:
        train: What pretraining sees. It never has a held-out image.
        bank: The images whose targets may be learned, by a model or by kNN. None if there are none.
        queries: The held-out images or, when there are none, a sample of `train`.
        query_split: Where they came from: 'val', 'valid', 'test', 'holdout' or 'train'.
        notes: Sentences for the log.
    """

    train: ImageSet
    bank: ImageSet | None
    queries: ImageSet
    query_split: str
    notes: list[str] = field(default_factory=list)

    def drawn(self) -> list[str] | None:
        """The paths of the hold-out, if one was drawn because the set has no split for it."""
        return self.queries.paths() if self.query_split == HOLDOUT else None


def choose_splits(
    dataset: Dataset, other: Dataset | None, settings: DataSettings, supervised: bool = False
) -> Splits:
    """The parts of `--data`, given the `other` set of `--val-data`, if there is one.

    In pretraining, `other` supplies both the bank and the queries. A `supervised` model learns
    from `dataset` and is only scored on `other`, unless `dataset` lacks most of its classes.
    """
    if other is None or (supervised and dataset.is_from(other)):
        return _split(dataset, settings)
    if supervised and (splits := _scored_on(other, dataset, settings)):
        return splits
    scored = _split(other, settings)
    notes = [*dataset.notes, *scored.notes]
    if supervised:
        notes.append("--data lacks the classes of --val-data, so only --val-data is trained on.")
    if scored.query_split == "train":
        notes.append("--val-data has no labels, so only label-free scores are computed.")
        scored = replace(scored, query_split="val")
    if not len(pool := _without(_pool(dataset), scored.queries, notes)):
        raise SelfsupError("Every image of --data is held out by --val-data. Leave --val-data out.")
    return replace(scored, train=pool, notes=notes)


def held_out_split(dataset: Dataset) -> str | None:
    """The first of the set's val and test splits that has targets to score against."""
    return next((name for name in HELD_OUT if _has_targets(dataset, name)), None)


def _has_targets(dataset: Dataset, name: str) -> bool:
    if name not in dataset.splits or not len(images := dataset.splits[name].annotated()):
        return False
    # The test splits of COCO and VOC2012 list their images, but not the objects.
    if name == "test" and isinstance(images.targets, Boxes | Masks):
        return bool(images.targets.has_objects().any())
    return True


def _scored_on(other: Dataset, dataset: Dataset, settings: DataSettings) -> Splits | None:
    """Train on `dataset`, and score on the held-out split of `other` or else on all of it."""
    name, own = held_out_split(other) or other.training_split, dataset.training_split
    if name is None or own is None or not len(queries := other.splits[name].annotated()):
        return None
    train, notes = dataset.splits[own], [*dataset.notes, *other.notes]
    known = len(set(queries.classes) & set(train.classes))
    if queries.labels is not None and queries.classes and 2 * known <= len(queries.classes):
        return None
    notes.append("--data is trained on, and --val-data is only scored.")
    if not len(train := _without(train, queries, notes)):  # the same images by another path
        return _split(dataset, settings)
    parts = {"train": train, name if name in HELD_OUT else "val": queries}
    return _split(Dataset(dataset.kind, parts, notes, targets=dataset.targets), settings)


def _split(dataset: Dataset, settings: DataSettings) -> Splits:
    """The parts of one set."""
    notes: list[str] = []
    pool = _pool(dataset)
    if dataset.targets == LABELS:
        splits = _split_labels(dataset, pool, settings, notes)
    else:
        splits = _split_objects(dataset, pool, settings, notes)
    # The set's notes are taken last, because reading a lazy split adds to them.
    return replace(splits, notes=[*dataset.notes, *notes])


def _split_objects(
    dataset: Dataset, pool: ImageSet, settings: DataSettings, notes: list[str]
) -> Splits:
    """For boxes and masks: val, else test, else a drawn hold-out, which may be empty."""
    if name := next((name for name in HELD_OUT if _can_score(pool, dataset, name, notes)), None):
        queries = dataset.splits[name].annotated()
        # Annotation tools often list val images in train too, or name one folder for both.
        if len(train := _without(pool, queries, notes)):
            return Splits(train, train.annotated(), queries, name)
    bank, queries = _hold_out(pool.annotated(), settings, notes)
    return Splits(_without(pool, queries, []), bank, queries, HOLDOUT)


def _split_labels(
    dataset: Dataset, pool: ImageSet, settings: DataSettings, notes: list[str]
) -> Splits:
    """For class labels or none: the first case that applies in the table of docs/data.md."""
    own = dataset.splits.get(dataset.training_split or "")
    held = {name: dataset.splits[name] for name in HELD_OUT if name in dataset.splits}
    if own is not None and own.labels is not None:
        for name, queries in held.items():
            if _can_score(own, dataset, name, notes):
                return Splits(pool, own, queries, name)
        bank, queries = _hold_out(own, settings, notes)
        if len(queries):
            extra = dataset.splits.get("unlabelled")
            train = bank if extra is None else Chain([bank, _outside_groups(extra, queries)])
            return Splits(train, bank, queries, HOLDOUT)
    for name, images in held.items():
        if images.labels is not None:
            bank, queries = _hold_out(images, settings, notes)
            if len(queries):
                notes.append(f"The {name} split supplies both the kNN bank and the queries.")
                return Splits(pool, bank, queries, HOLDOUT)
    for name, images in held.items():
        return Splits(pool, None, images.with_targets(None), name)
    order = np.random.default_rng(settings.split_seed).permutation(len(pool))
    sample = pool.subset(np.sort(order[:_UNLABELLED_QUERIES]))
    return Splits(pool, None, sample.with_targets(None), "train")


def _pool(dataset: Dataset) -> ImageSet:
    """Everything in a set that may be trained on."""
    others = (UNSPLIT, "unlabelled") if dataset.targets == LABELS else ()
    names = (dataset.training_split, *others)
    parts = [dataset.splits[name] for name in dataset.splits if name in names]
    if not parts and len(dataset.splits) == 1:
        raise SelfsupError(
            f"The data has only a {next(iter(dataset.splits))} split and no training images. Add "
            "a train split, or give the path of that split itself to use it as a whole set."
        )
    if not parts:
        raise SelfsupError(f"The data has no train split, only {' and '.join(dataset.splits)}.")
    return parts[0] if len(parts) == 1 else Chain(parts)


def _can_score(bank: ImageSet, dataset: Dataset, name: str, notes: list[str]) -> bool:
    if not _has_targets(dataset, name):
        if name in dataset.splits:
            notes.append(f"The {name} split has no {dataset.targets}, so it is not validated on.")
        return False
    if (queries := dataset.splits[name]).labels is None or not queries.classes:
        return True
    asked, known = class_counts(queries) > 0, class_counts(bank) > 0
    if not (asked & known).any():
        notes.append(f"The {name} split shares no class with train, so it is not used.")
        return False
    if unseen := [queries.classes[index] for index in np.flatnonzero(asked & ~known)]:
        notes.append(
            f"{len(unseen)} class(es) of the {name} split have no training image and can only be "
            f"missed: {', '.join(unseen[:8])}."
        )
    return True


def _hold_out(
    images: ImageSet, settings: DataSettings, notes: list[str]
) -> tuple[ImageSet, ImageSet]:
    """The kept and the held-out part."""
    held = holdout.held_out(images, settings)
    by_class = images.labels is not None and bool(images.classes)
    if held.any():
        ways = ["by class"] * by_class + ["in whole groups"] * (images.groups is not None)
        notes.append(
            f"Held out {int(held.sum()):,} of {len(images):,} labelled images for validation, "
            f"{' and '.join(ways) or 'at random'}, with seed {settings.split_seed}."
        )
    elif images.labels is not None:
        unit = "images" if images.groups is None else "groups"
        why = f"No class has two {unit}" if settings.holdout else "data.holdout is 0"
        notes.append(f"{why}, so nothing is held out and the labels are not used.")
    return images.subset(np.flatnonzero(~held)), images.subset(np.flatnonzero(held))


def _outside_groups(images: ImageSet, held: ImageSet) -> ImageSet:
    """`images` less those of the groups that are held out."""
    if images.groups is None or held.groups is None:
        return images
    return images.subset(np.flatnonzero(~np.isin(images.groups, held.groups)))


def _without(pool: ImageSet, queries: ImageSet, notes: list[str]) -> ImageSet:
    """`pool` less the files that are also queries: a labelled set often lies inside the pool."""
    paths = queries.paths()
    real = set(map(os.path.realpath, paths))
    names = {path.rpartition("/")[2] for path in (*paths, *real)}
    keep = np.ones(len(pool), dtype=bool)
    for index, path in enumerate(map(pool.path, range(len(pool)))):
        # A user's source names its images like `Name[3]`. Equal names there are not one file.
        if path.rpartition("/")[2] in names and ("/" in path or os.path.exists(path)):
            keep[index] = os.path.realpath(path) not in real
    if keep.all():
        return pool
    if keep.any():
        notes.append(f"{int((~keep).sum()):,} validation images are left out of training.")
    return pool.subset(np.flatnonzero(keep))
