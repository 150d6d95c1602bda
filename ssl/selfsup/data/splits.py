"""Which images are trained on and which are held out, whatever their targets are."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from selfsup.data import holdout
from selfsup.data.dataset import HELD_OUT, LABELS, UNSPLIT, Dataset, class_counts
from selfsup.data.groups import with_path_groups
from selfsup.data.identity import among, keys_of, without
from selfsup.data.images import Chain, ImageSet
from selfsup.data.names import split_name, split_word
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError
from selfsup.storage.seen import Seen

HOLDOUT, TEST = "holdout", "test"
_UNLABELLED_QUERIES = 10_000
_LEAST_KEPT = 0.25  # of train. A val split that would leave less of it is taken for a copy.


class NothingUnseen(SelfsupError):
    """A model has learned from every image that it could be scored on."""


@dataclass(frozen=True)
class Splits:
    """The parts that a run uses.

    Attributes:
        train: What pretraining sees. It has no image of any held-out split.
        bank: The images whose targets may be learned, by a model or by kNN. None if there are none.
        queries: The held-out images or, when there are none, a sample of `train`. No model of
            `settings.seen` has learned from a held-out one.
        query_split: Where they came from: 'val', 'valid', 'test', 'holdout' or 'train'.
        notes: Sentences for the log.
        chooses: False if the queries come from a test split. No checkpoint, threshold or winner
            may then follow their scores.
        seed: The one that drew the hold-out.
    """

    train: ImageSet
    bank: ImageSet | None
    queries: ImageSet
    query_split: str
    notes: list[str] = field(default_factory=list)
    chooses: bool = True
    seed: int = 0

    def record(self, *learned: ImageSet) -> Seen:
        """The record of a model that has these splits, and learns the targets of `learned`."""
        drawn = [self.queries] if self.query_split == HOLDOUT else []
        return Seen(
            learned=keys_of(*learned),
            held=keys_of(*drawn),
            seed=self.seed,
            watched=not self.chooses,
        )


def choose_splits(
    dataset: Dataset, other: Dataset | None, settings: DataSettings, supervised: bool = False
) -> Splits:
    """The parts of `--data`, given the `other` set of `--val-data`, if there is one.

    In pretraining, `other` supplies both the bank and the queries. A `supervised` model learns
    from `dataset` and is only scored on `other`, unless `dataset` lacks most of its classes.
    """
    if other is None or (supervised and dataset.is_from(other)):
        return _split(dataset, settings, supervised)
    if supervised and (splits := _scored_on(other, dataset, settings)):
        return splits
    scored = _split(other, settings, supervised)
    notes = [*dataset.notes, *scored.notes]
    if supervised:
        notes.append("--data lacks the classes of --val-data, so only --val-data is trained on.")
    if scored.query_split == "train":
        notes.append("--val-data has no labels, so only label-free scores are computed.")
        scored = replace(scored, query_split="val")
    is_test = _is_test_itself(other)
    held = [scored.queries, *(other.splits.values() if is_test else ())]
    pool = _joined(_training_parts(dataset).values())
    if not len(pool := without_held_out(pool, dataset, other, also=held, notes=notes)):
        raise SelfsupError("Every image of --data is held out by --val-data. Leave --val-data out.")
    return replace(scored, train=pool, notes=notes, chooses=scored.chooses and not is_test)


def without_held_out(
    pool: ImageSet,
    *datasets: Dataset | None,
    also: Iterable[ImageSet] = (),
    notes: list[str] | None = None,
) -> ImageSet:
    """`pool` less every val and test image of `datasets`, and less `also`, such as a hold-out.

    Their copies and the other images of their groups go too. `notes` is told how many.
    """
    held = [part for each in datasets if each for part in held_out_parts(each).values()]
    held += also
    if pool.groups is None and any(part.groups is not None for part in held):
        grouped = with_path_groups(pool, by_subject=True)  # a pool is often a plain folder
        kept = pool.subset(np.flatnonzero(~among(grouped, keys_of(*held))))
    else:
        kept = without(pool, keys_of(*held))
    if notes is not None and 0 < len(kept) < len(pool):
        notes.append(
            f"{len(pool) - len(kept):,} images are left out of training: they are held out, or are "
            "copies of held-out images, or are in the same group as one."
        )
    return kept


def unseen(images: ImageSet, seen: Seen, title: str, notes: list[str]) -> ImageSet:
    """The images that no model of `seen` has learned from. `notes` is told how many others."""
    kept = without(images, seen.learned)
    if len(images) and not len(kept):
        raise _nothing_unseen(f"all {len(images):,} images of {title}")
    if len(kept) < len(images):
        notes.append(
            f"{len(images) - len(kept):,} of the {len(images):,} images of {title} are not scored, "
            "because the weights were trained on them or on their groups."
        )
    return kept


def _nothing_unseen(images: str) -> NothingUnseen:
    return NothingUnseen(
        f"The weights were trained on {images}, or on their groups, so none is left to score. "
        "Give labelled images that are new to them. `selfsup evaluate --split train` gives a "
        "training score, and data.holdout=0 custom_hooks=[] trains without validation."
    )


def held_out_split(dataset: Dataset) -> str | None:
    """The first of the set's val and test splits that has targets to score against."""
    names = (name for name in HELD_OUT if name in dataset.splits)
    return next((name for name in names if has_targets(dataset.splits[name], name)), None)


def has_targets(images: ImageSet, name: str) -> bool:
    if not len(images := images.annotated()):
        return False
    # The test splits of COCO and VOC2012 list their images, but not the objects.
    if name == TEST and isinstance(images.targets, Boxes | Masks):
        return bool(images.targets.has_objects().any())
    return True


def _is_test_itself(dataset: Dataset) -> bool:
    """Whether the path names a test split, as `set/test` and `test.csv` do."""
    source = dataset.opened_from
    is_named = isinstance(source, str | os.PathLike) and split_name(Path(source).stem) == TEST
    return is_named and not any(name in dataset.splits for name in HELD_OUT)


def held_out_parts(dataset: Dataset) -> dict[str, ImageSet]:
    """Every val and test split. A fault in one that is not validated on stops no training."""
    parts: dict[str, ImageSet] = {}
    for name in sorted(dataset.splits, key=lambda name: (*HELD_OUT, name).index(name)):
        if split_word(name) in ("val", TEST):
            is_needed = name in HELD_OUT and name != TEST and not parts
            with contextlib.suppress(*() if is_needed else (SelfsupError,)):
                parts[name] = dataset.splits[name]
    return parts


def _training_parts(dataset: Dataset) -> dict[str, ImageSet]:
    """Everything in a set that may be trained on."""
    others = (UNSPLIT, "unlabelled") if dataset.targets == LABELS else ()
    names = (dataset.training_split, *others)
    parts = {name: dataset.splits[name] for name in dataset.splits if name in names}
    if not parts and len(dataset.splits) == 1:
        raise SelfsupError(
            f"The data has only a {next(iter(dataset.splits))} split and no training images. Add "
            "a train split, or give the path of that split itself to use it as a whole set."
        )
    if not parts:
        raise SelfsupError(f"The data has no train split, only {' and '.join(dataset.splits)}.")
    return parts


def _joined(parts: Iterable[ImageSet]) -> ImageSet:
    first, *others = parts
    return Chain([first, *others]) if others else first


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
    if not len(train := without_held_out(train, dataset, other, also=[queries], notes=notes)):
        return _split(dataset, settings, True)  # the same images by another path
    name = name if name in HELD_OUT else TEST if _is_test_itself(other) else "val"
    parts = Dataset(dataset.kind, {"train": train, name: queries}, notes, targets=dataset.targets)
    return _split(parts, settings, True)


def _split(dataset: Dataset, settings: DataSettings, supervised: bool) -> Splits:
    """The parts of one set."""
    notes: list[str] = []
    training, held = _kept_apart(dataset, notes)
    own = training.get(dataset.training_split or "")
    if not _watches_test(settings):
        has_val = any(has_targets(part, name) for name, part in held.items() if name != TEST)
        if TEST in held and has_targets(held[TEST], TEST) and not has_val:
            notes.append(
                "The test split is kept for `selfsup evaluate` and `probe`, so that it chooses "
                "nothing. To follow it in training, set data.watch_test=True."
            )
        held.pop(TEST, None)
    if dataset.targets == LABELS:
        splits = _split_labels(own, training, held, settings, supervised, notes)
    else:
        splits = _split_objects(_joined(training.values()), held, dataset.targets, settings, notes)
    if splits.bank is not None:
        title = "the hold-out" if splits.query_split == HOLDOUT else splits.query_split
        splits = replace(splits, queries=unseen(splits.queries, settings.seen, title, notes))
    chooses = splits.chooses and splits.query_split != TEST
    # The set's notes are taken last, because reading a lazy split adds to them.
    return replace(
        splits, notes=[*dataset.notes, *notes], chooses=chooses, seed=settings.split_seed
    )


def _watches_test(settings: DataSettings) -> bool:
    """Whether a test split is scored where there is no val. A run keeps to how it began."""
    seen = settings.seen
    if seen.resumed:
        return seen.watched or seen.earlier is not None
    if settings.watch_test or not settings.holdout:
        return True
    return bool(seen.earlier and seen.earlier.supervised) and holdout.is_earlier_source(settings)


def _kept_apart(
    dataset: Dataset, notes: list[str]
) -> tuple[dict[str, ImageSet], dict[str, ImageSet]]:
    """The training and the held-out splits, with no image or group on both sides."""
    training, held = _training_parts(dataset), held_out_parts(dataset)
    first = training.get(dataset.training_split or "") or next(iter(training.values()))
    for name, images in held.items():
        # Annotation tools often name one folder for both. The images then count as training's.
        least = 1 if name == TEST else _LEAST_KEPT * len(first)
        if len(first) and len(without(first, keys_of(images))) < least:
            held[name] = without(images, keys_of(first))
            notes.append(
                f"{len(images) - len(held[name]):,} of the {len(images):,} images of {name} are "
                "not scored, because they or their groups are in the training split."
            )
    kept = {n: without_held_out(p, also=held.values(), notes=notes) for n, p in training.items()}
    if len(first) and not any(map(len, kept.values())):
        raise SelfsupError(f"Every training image of {dataset} is in {' or '.join(held)} too.")
    test = keys_of(
        *(part for name, part in held.items() if name == TEST and has_targets(part, name))
    )
    usable = {}
    for name in filter(held.get, HELD_OUT):
        usable[name] = held[name] if name == TEST else without(held[name], test)
        if shared := len(held[name]) - len(usable[name]):
            notes.append(
                f"{shared:,} images of {name} are in test too, and so are not validated on."
            )
    return kept, {name: images for name, images in usable.items() if images}


def _split_objects(
    pool: ImageSet,
    held: Mapping[str, ImageSet],
    targets: str,
    settings: DataSettings,
    notes: list[str],
) -> Splits:
    """For boxes and masks: the first of `held`, else a drawn hold-out, which may be empty."""
    for name, queries in held.items():
        if _can_score(pool, queries, name, targets, notes):
            return Splits(pool, pool.annotated(), queries.annotated(), name)
    bank, queries = _hold_out(pool.annotated(), settings, notes)
    return Splits(without_held_out(pool, also=[queries]), bank, queries, HOLDOUT)


def _split_labels(
    own: ImageSet | None,
    training: Mapping[str, ImageSet],
    held: Mapping[str, ImageSet],
    settings: DataSettings,
    supervised: bool,
    notes: list[str],
) -> Splits:
    """For class labels or none: the first case that applies in the table of docs/data.md."""
    pool = _joined(training.values())
    if own is not None and own.labels is not None:
        for name, queries in held.items():
            if _can_score(own, queries, name, LABELS, notes):
                return Splits(pool, own, queries, name)
        if supervised and not settings.holdout:
            return Splits(pool, own, own.subset([]), HOLDOUT)
        bank, queries = _hold_out(own, settings, notes)
        if len(queries):
            extra = [without_held_out(p, also=[queries]) for p in training.values() if p is not own]
            return Splits(_joined([bank, *extra]), bank, queries, HOLDOUT)
    for name, images in held.items():
        if images.labels is not None and not (supervised and name == TEST):
            bank, queries = _hold_out(images, settings, notes)
            if len(queries):
                notes.append(f"The {name} split supplies both the kNN bank and the queries.")
                return Splits(pool, bank, queries, HOLDOUT, chooses=name != TEST)
    for name, images in held.items():
        return Splits(pool, None, images.with_targets(None), name)
    order = np.random.default_rng(settings.split_seed).permutation(len(pool))
    sample = pool.subset(np.sort(order[:_UNLABELLED_QUERIES]))
    return Splits(pool, None, sample.with_targets(None), "train")


def _can_score(
    bank: ImageSet, queries: ImageSet, name: str, targets: str, notes: list[str]
) -> bool:
    if not has_targets(queries, name):
        notes.append(f"The {name} split has no {targets}, so it is not validated on.")
        return False
    if queries.labels is None or not queries.classes:
        return True
    asked, known = class_counts(queries) > 0, class_counts(bank) > 0
    if not (asked & known).any():
        notes.append(f"The {name} split shares no class with train, so it is not used.")
        return False
    if missing := [queries.classes[index] for index in np.flatnonzero(asked & ~known)]:
        notes.append(
            f"{len(missing)} class(es) of the {name} split have no training image and can only be "
            f"missed: {', '.join(missing[:8])}."
        )
    return True


def _hold_out(
    images: ImageSet, settings: DataSettings, notes: list[str]
) -> tuple[ImageSet, ImageSet]:
    """The kept and the held-out part."""
    held = holdout.held_out(images, settings)
    learned = len(images) - len(without(images, settings.seen.learned))
    if learned and settings.holdout and not held.any():
        raise _nothing_unseen(f"{learned:,} of the {len(images):,} labelled images")
    by_class = images.labels is not None and bool(images.classes)
    if held.any():
        ways = ["by class"] * by_class + ["in whole groups"] * (images.groups is not None)
        notes.append(
            f"Held out {int(held.sum()):,} of {len(images):,} labelled images for validation, "
            f"{' and '.join(ways) or 'at random'}, with seed {settings.split_seed}."
            + f" The weights were trained on {learned:,}, which are not scored."
            * bool(learned)
        )
    elif images.labels is not None:
        unit = "different images" if images.groups is None else "groups"
        why = f"No class has two {unit}" if settings.holdout else "data.holdout is 0"
        notes.append(f"{why}, so nothing is held out and the labels are not used.")
    bank, queries = (images.subset(np.flatnonzero(side)) for side in (~held, held))
    return without_held_out(bank, also=[queries], notes=notes), queries
