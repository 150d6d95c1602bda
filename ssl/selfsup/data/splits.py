"""Which images train, which label the kNN bank, and which are held out."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfsup.console import warn_once
from selfsup.data import holdout, segmentation
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.images import Chain, FileSet, ImageSet
from selfsup.data.layout import HELD_OUT, UNSPLIT, Layout, class_counts
from selfsup.data.names import is_image_name
from selfsup.data.parts import in_parts
from selfsup.data.settings import DataSettings
from selfsup.data.sources.folders import all_images
from selfsup.data.sources.recognise import DETECTION, annotated_with, detection_images, read_source
from selfsup.data.sources.tables import UnclearTable
from selfsup.errors import SelfsupError

_UNLABELLED_QUERIES = 10_000
_LARGEST_DEFAULT_SIZE = 224
_SMALL_IMAGE = 64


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


def open_splits(settings: DataSettings) -> Splits:
    layout = read_source(settings.source, settings)
    if settings.val_source is None:
        return split_layout(layout, settings)
    scored = split_layout(read_source(settings.val_source, settings), settings)
    notes = [*layout.notes, *scored.notes]
    pool = _pool(layout)
    if scored.query_split == "train":
        notes.append("--val-data has no labels, so only label-free scores are computed.")
        return Splits(_without(pool, scored.queries, notes), None, scored.queries, "val", notes)
    return dataclasses.replace(scored, train=_without(pool, scored.queries, notes), notes=notes)


def supervised_splits(settings: DataSettings) -> Splits:
    """The parts for a model that learns from labels, which it finds in `bank`.

    Where the first source has most classes of the second, it is trained on and the second only
    scored.
    """
    if settings.val_source is None or settings.val_source == settings.source:
        return open_splits(dataclasses.replace(settings, val_source=None))
    layout, other = (read_source(s, settings) for s in (settings.source, settings.val_source))
    own = layout.splits.get("train") or layout.splits.get(UNSPLIT)
    labelled = {name: part for name, part in other.splits.items() if part.labels is not None}
    name = next((name for name in (*HELD_OUT, "train", UNSPLIT) if name in labelled), "")
    classes = set(labelled[name].classes if name else ())
    if own is None or 2 * len(classes & set(own.classes)) <= len(classes):
        splits = open_splits(settings)
        note = "--data lacks the classes of --val-data, so only --val-data is trained on."
        return dataclasses.replace(splits, notes=[*splits.notes, note])
    queries = labelled[name]
    notes = [*layout.notes, *other.notes, "--data is trained on, and --val-data is only scored."]
    parts = {"train": _without(own, queries, notes), name if name in HELD_OUT else "val": queries}
    return split_layout(Layout(layout.kind, parts, notes), settings)


def split_layout(layout: Layout, settings: DataSettings) -> Splits:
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


def _pool(layout: Layout) -> ImageSet:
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


def open_images(source: Any, settings: DataSettings | None = None) -> ImageSet:
    """Every image of a source, whatever its splits. The labels are kept if all have them."""
    settings = settings or DataSettings()
    if isinstance(source, list | tuple) and all(isinstance(s, str | os.PathLike) for s in source):
        if not source:
            raise SelfsupError("The list of images is empty.")
        if all(is_image_name(os.fspath(path)) for path in source):
            return in_parts(FileSet(source, max_pixels=settings.max_pixels), settings.tile, [])
        return Chain([open_images(path, settings) for path in source])
    parts, kind = None, annotated_with(source, settings)
    if kind == DETECTION:
        parts = detection_images(DetectionSplits(source, settings))
    elif kind and (masked := segmentation.mask_set_images(source, settings, hold_out=False)):
        parts = masked[0]
    if parts is not None:
        paths = dict.fromkeys(part.path(i) for part in parts.values() for i in range(len(part)))
        return in_parts(FileSet(paths, max_pixels=settings.max_pixels), settings.tile, [])
    try:
        layout = read_source(source, settings)
    except UnclearTable as error:
        if settings.columns:
            raise
        warn_once(f"The images are read without labels. {error}")
        return in_parts(all_images(os.path.expanduser(source), settings), settings.tile, [])
    if layout.partial:
        everything = in_parts(all_images(os.path.expanduser(source), settings), settings.tile, [])
        if len(everything) > sum(map(len, layout.splits.values())):
            return everything
    sets = list(layout.splits.values())
    images = sets[0] if len(sets) == 1 else Chain(sets)
    labels = [part.labels for part in sets if part.labels is not None]
    if len(labels) == len(sets) > 1:
        return images.relabelled(np.concatenate(labels), sets[0].classes)
    return images


def resolve_settings(settings: DataSettings) -> DataSettings:
    """`settings` with `image_size` and `crop_ratio` filled in from the images."""
    size, ratio = settings.image_size, settings.crop_ratio
    if size is None:
        layout = read_source(settings.source, settings)
        size = min(next(iter(layout.splits.values())).typical_side(), _LARGEST_DEFAULT_SIZE)
        if size > _SMALL_IMAGE:
            size -= size % 16  # whole patches for a ViT
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise SelfsupError(f"The image size must be a positive whole number, but is {size!r}.")
    if ratio is None:
        ratio = 1.0 if size <= _SMALL_IMAGE else 0.875
    if not isinstance(ratio, int | float) or not 0 < ratio <= 1:
        raise SelfsupError(f"data.crop_ratio must be above 0 and at most 1, but is {ratio!r}.")
    return dataclasses.replace(settings, image_size=size, crop_ratio=ratio)
