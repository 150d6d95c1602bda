"""Joining what a set's folders say with what its tables say."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict

import numpy as np

from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset, class_counts, joined
from selfsup.data.images import Chain, ImageSet
from selfsup.data.readers.folders import NO_CLASSES


def _keys(images: ImageSet) -> list[str]:
    return [os.path.abspath(images.path(index)) for index in range(len(images))]


def _outside(images: ImageSet, taken: set[str]) -> ImageSet:
    return images.subset(np.flatnonzero([key not in taken for key in _keys(images)]))


def _names(images: ImageSet | None) -> set[str]:
    """The classes that occur."""
    if images is None:
        return set()
    return {images.classes[index] for index in np.flatnonzero(class_counts(images))}


def _remarks(layout: Dataset) -> Dataset:
    """What a layout has to say that still holds once tables give the labels."""
    notes = [note for note in layout.notes if NO_CLASSES not in note]
    return dataclasses.replace(layout, splits={}, notes=notes)


def labelled_by(folders: Dataset, tables: list[Dataset]) -> Dataset:
    """The tables' labels, in the folders' splits unless a table has its own."""
    said = _remarks(folders)
    if own := next((table for table in tables if table.splits.keys() & {*HELD_OUT}), None):
        return split_by(Dataset.of_parts("", folders.splits, [said]), [own])
    where = {key: name for name, images in folders.splits.items() for key in _keys(images)}
    pool = UNSPLIT if UNSPLIT in folders.splits else "train"
    splits: dict[str, ImageSet] = {}
    spare: list[ImageSet] = []
    taken: set[str] = set()
    for images in (images for table in tables for images in table.splits.values()):
        rows = defaultdict(list)
        for row, key in enumerate(keys := _keys(images)):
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
                rest if _names(rest) & _names(splits.get(pool, rest)) else rest.relabelled(None)
            )
        elif len(rest):
            spare += [] if name in HELD_OUT else [rest]
            fate = "left out" if name in HELD_OUT else "only pretrained on"
            said.notes.append(
                f"{len(rest):,} image(s) such as {rest.path(0)} are in no table, and are {fate}."
            )
    if spare:
        splits["unlabelled"] = joined(spare)
    kind = "images with a table" if pool == UNSPLIT else "split folders with tables"
    layout = Dataset.of_parts(kind, splits, [said, *tables])
    layout.partial = True
    return layout


def split_by(base: Dataset, lists: list[Dataset]) -> Dataset:
    """The lists' splits. One without labels of its own takes them from `base`."""
    parts: dict[str, list[ImageSet]] = defaultdict(list)
    for name, images in (item for layout in lists for item in layout.splits.items()):
        parts[name].append(images)
    splits = {name: own[0] if len(own) == 1 else joined(own) for name, own in parts.items()}
    said = _remarks(base)
    own_train = splits.get("train") or base.splits.get("train") or base.splits.get(UNSPLIT)
    if own_train is not None and own_train.labels is not None:
        for name in splits.keys() & {*HELD_OUT}:
            if _names(splits[name]) and not _names(splits[name]) & _names(own_train):
                said.notes.append(f"The {name} list shares no label with train, so has none.")
                splits[name] = splits[name].relabelled(None)
    if base.classes and ("train" not in splits or splits["train"].labels is None):
        _look_up_labels(splits, base, said.notes)
    missing = {"train" if name == UNSPLIT else name: part for name, part in base.splits.items()}
    held = {"val", "valid"} if splits.keys() & {"val", "valid"} else set()
    missing = {name: part for name, part in missing.items() if name not in {*splits, *held}}
    if missing or any("trainval" in path.replace("_", "") for own in lists for path in own.used):
        listed = {key for name in splits.keys() - {"train"} for key in _keys(splits[name])}
        if "train" in splits:
            splits["train"] = _outside(splits["train"], listed)
            listed.update(_keys(splits["train"]))
        for name, part in missing.items():
            is_foreign = name != "train" and not _names(part) & _names(splits.get("train", part))
            splits[name] = _outside(part.relabelled(None) if is_foreign else part, listed)
    if (left := sum(map(len, base.splits.values())) - sum(map(len, splits.values()))) > 0:
        said.notes.append(f"{left:,} image(s) are in no list, and are not used.")
    layout = Dataset.of_parts("list files", splits, [said, *lists])
    layout.partial = True
    return layout


def _look_up_labels(splits: dict[str, ImageSet], base: Dataset, notes: list[str]) -> None:
    parts = [part for part in base.splits.values() if part.labels is not None]
    known = parts[0]
    if len(parts) > 1:
        labels = np.concatenate([np.asarray(part.labels) for part in parts])
        known = Chain(parts).relabelled(labels, base.classes).grouped(joined(parts).groups)
    places = {key: row for row, key in enumerate(_keys(known))}
    for name, images in list(splits.items()):
        rows = np.array([places.get(key, -1) for key in _keys(images)])
        if images.labels is not None or name == "unlabelled" or rows.max() < 0:
            continue
        splits[name] = known.subset(rows[rows >= 0])
        if images.groups is not None:
            splits[name] = splits[name].grouped(images.groups[rows >= 0])
        if len(bare := images.subset(np.flatnonzero(rows < 0))):
            fate = "left out" if name in HELD_OUT else "only pretrained on"
            notes.append(
                f"{len(bare):,} image(s) such as {bare.path(0)} have no label, and are {fate}."
            )
            if name not in HELD_OUT:
                splits["unlabelled"] = joined([bare, *filter(None, [splits.get("unlabelled")])])
