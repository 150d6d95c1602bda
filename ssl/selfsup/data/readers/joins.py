"""Joining what a set's folders say with what its tables say."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict

import numpy as np

from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset, class_counts, joined
from selfsup.data.images import Chain, ImageSet


def _paths(images: ImageSet) -> list[str]:
    return list(map(os.path.abspath, images.paths()))


def _outside(images: ImageSet, taken: set[str]) -> ImageSet:
    return images.subset(np.flatnonzero([key not in taken for key in _paths(images)]))


def _classes(images: ImageSet | None) -> set[str]:
    """The classes that occur."""
    if images is None:
        return set()
    return {images.classes[index] for index in np.flatnonzero(class_counts(images))}


def _unlabelled_note(images: ImageSet, split: str) -> str:
    fate = "left out" if split in HELD_OUT else "only pretrained on"
    return f"{len(images):,} image(s) such as {images.path(0)} have no label, and are {fate}."


def _joined_set(kind: str, splits: dict[str, ImageSet], parts: list[Dataset]) -> Dataset:
    return dataclasses.replace(Dataset.of_parts(kind, splits, parts), partial=True)


def labelled_by(folders: Dataset, tables: list[Dataset]) -> Dataset:
    """The tables' labels, in the folders' splits unless a table has its own."""
    if own := next((table for table in tables if table.splits.keys() & {*HELD_OUT}), None):
        return split_by(folders, [own])
    where = {key: name for name, images in folders.splits.items() for key in _paths(images)}
    pool = UNSPLIT if UNSPLIT in folders.splits else "train"
    splits: dict[str, ImageSet] = {}
    spare: list[ImageSet] = []
    taken: set[str] = set()
    for images in (images for table in tables for images in table.splits.values()):
        rows = defaultdict(list)
        for row, key in enumerate(keys := _paths(images)):
            rows[where.get(key, pool)].append(row)
        for name, chosen in rows.items():
            if images.labels is not None and name not in splits:
                splits[name] = images.subset(chosen)
            elif images.labels is None and name not in HELD_OUT:
                spare.append(images.subset(chosen))
            else:
                continue
            taken.update(keys[row] for row in chosen)
    for name, images in folders.splits.items():
        rest = _outside(images, taken)
        if name not in splits and name != "unlabelled":
            splits[name] = (
                rest if _classes(rest) & _classes(splits.get(pool, rest)) else rest.relabelled(None)
            )
        elif len(rest):
            spare += [] if name in HELD_OUT else [rest]
            folders.notes.append(_unlabelled_note(rest, name))
    if spare:
        splits["unlabelled"] = joined(spare)
    kind = "images with a table" if pool == UNSPLIT else "split folders with tables"
    return _joined_set(kind, splits, [folders, *tables])


def split_by(base: Dataset, lists: list[Dataset]) -> Dataset:
    """The lists' splits. One without labels of its own takes them from `base`."""
    parts: dict[str, list[ImageSet]] = defaultdict(list)
    for name, images in (item for own in lists for item in own.splits.items()):
        parts[name].append(images)
    splits = {name: own[0] if len(own) == 1 else joined(own) for name, own in parts.items()}
    own_train = splits.get("train") or base.splits.get("train") or base.splits.get(UNSPLIT)
    if own_train is not None and own_train.labels is not None:
        for name in splits.keys() & {*HELD_OUT}:
            if _classes(splits[name]) and not _classes(splits[name]) & _classes(own_train):
                base.notes.append(f"The {name} list shares no label with train, so has none.")
                splits[name] = splits[name].relabelled(None)
    if base.classes and ("train" not in splits or splits["train"].labels is None):
        _look_up_labels(splits, base)
    # A split that no list gives comes from the folders. A trainval list loses its val images.
    missing = {"train" if name == UNSPLIT else name: part for name, part in base.splits.items()}
    held = {"val", "valid"} if splits.keys() & {"val", "valid"} else set()
    missing = {name: part for name, part in missing.items() if name not in {*splits, *held}}
    if missing or any("trainval" in path.replace("_", "") for own in lists for path in own.used):
        listed = {key for name in splits.keys() - {"train"} for key in _paths(splits[name])}
        if "train" in splits:
            splits["train"] = _outside(splits["train"], listed)
            listed.update(_paths(splits["train"]))
        for name, part in missing.items():
            is_foreign = name != "train" and not _classes(part) & _classes(
                splits.get("train", part)
            )
            splits[name] = _outside(part.relabelled(None) if is_foreign else part, listed)
    if (left := sum(map(len, base.splits.values())) - sum(map(len, splits.values()))) > 0:
        base.notes.append(f"{left:,} image(s) are in no list, and are not used.")
    return _joined_set("list files", splits, [base, *lists])


def _look_up_labels(splits: dict[str, ImageSet], base: Dataset) -> None:
    """Give the splits that have no labels those of the same files in `base`."""
    parts = [part for part in base.splits.values() if part.labels is not None]
    known = parts[0]
    if len(parts) > 1:
        labels = np.concatenate([np.asarray(part.labels) for part in parts])
        known = Chain(parts).relabelled(labels, base.classes).grouped(joined(parts).groups)
    places = {key: row for row, key in enumerate(_paths(known))}
    for name, images in list(splits.items()):
        rows = np.array([places.get(key, -1) for key in _paths(images)])
        if images.labels is not None or name == "unlabelled" or rows.max() < 0:
            continue
        splits[name] = known.subset(rows[rows >= 0])
        if images.groups is not None:
            splits[name] = splits[name].grouped(images.groups[rows >= 0])
        if len(bare := images.subset(np.flatnonzero(rows < 0))):
            base.notes.append(_unlabelled_note(bare, name))
            if name not in HELD_OUT:
                splits["unlabelled"] = joined([bare, *filter(None, [splits.get("unlabelled")])])
