"""Opens what `--data` names, once for a command, in the form that a task needs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from selfsup.console import logger, warn_once
from selfsup.data.dataset import BOXES, HELD_OUT, LABELS, MASKS, Dataset
from selfsup.data.doubts import find_doubts, refuse_doubts
from selfsup.data.groups import with_path_groups
from selfsup.data.holdout import is_earlier_source, label_subset
from selfsup.data.images import Chain, FileSet, ImageSet
from selfsup.data.names import EXTENSIONS, is_image_name
from selfsup.data.parts import in_parts
from selfsup.data.readers.boxes.read import read_boxes
from selfsup.data.readers.folders import all_images
from selfsup.data.readers.levels import with_class_folders, with_stated_levels
from selfsup.data.readers.lists.stated import checked, folder_level
from selfsup.data.readers.masks.read import drawn_masks, masks_beside, read_masks
from selfsup.data.readers.recognise import read_source
from selfsup.data.readers.tables import UnclearTable
from selfsup.data.settings import DataSettings, unopened
from selfsup.data.splits import HOLDOUT, Splits, choose_splits, held_out_parts
from selfsup.data.store.video import as_frames
from selfsup.errors import NoTargets, SelfsupError
from selfsup.storage.seen import Seen

LARGEST_DEFAULT_SIZE = 224
_SMALL_IMAGE = 64
_EXPECTED = {
    BOXES: "is not a detection set. Expected COCO, VOC, YOLO, LabelMe or CVAT files, or a CSV of "
    "boxes, in one of the layouts in docs/detection.md.",
    MASKS: "is not a segmentation set. Expected images/ beside masks/, a.jpg beside a_mask.png, or "
    "COCO or YOLO polygons: see docs/segmentation.md. For any other layout, give a table with the "
    "columns `path` and `mask`, or data.source=dict(type='MaskFolders', images=..., masks=...).",
}


def open_dataset(source: Any, settings: DataSettings, targets: str | None = LABELS) -> Dataset:
    """The set at `source`. It is not read again if it is open, or is open in `settings.source`.

    Args:
        targets: BOXES or MASKS, which the set must have. LABELS gives the images of any set, with
            class labels if it has some. None gives the set as it is.
    """
    if source is None or (isinstance(source, str) and not source.strip()):
        raise SelfsupError("No data was given. Name a folder, list file or known set with --data.")
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(source)
    dataset = _already_open(source, settings)
    if targets in (BOXES, MASKS):
        return _with_targets(unopened(source), dataset, settings, targets)
    if dataset is None:
        dataset = read_source(source, settings)
        dataset = replace(dataset, opened_from=source, opened_with=settings.reading)
        finish = _in_parts if dataset.targets == LABELS else _with_groups
        dataset = finish(dataset, settings)
    if targets is None:
        return dataset.original or dataset
    return dataset if dataset.targets == LABELS else _only_images(dataset, settings)


def _already_open(source: Any, settings: DataSettings) -> Dataset | None:
    if source is not unopened(source):
        return source
    if isinstance(own := settings.source, Dataset) and own.is_from(source):
        own = own.original or own
        return own if own.opened_with == settings.reading else None
    return None


def _with_targets(source: Any, known: Dataset | None, settings: DataSettings, kind: str) -> Dataset:
    """A folder may hold both boxes and mask files. Without mask files, polygons are drawn."""
    known = known and (known.original or known)
    if kind == MASKS and not known and checked(settings.columns).get("mask") is not None:
        known = _without_labels(source, settings)
    known_boxes = known if known and known.targets == BOXES else None
    if known and known.targets == kind:
        found = known
    elif kind == MASKS and (masks := read_masks(source, settings)):
        found = _with_groups(masks, settings)
    elif boxes := known_boxes or read_boxes(source, settings):
        found = _with_groups(drawn_masks(boxes, settings) if kind == MASKS else boxes, settings)
    elif isinstance(source, str) and not os.path.exists(source):
        raise NoTargets(f"No such file or folder: {source}")
    else:
        try:
            found = _without_labels(source, settings)
            causes = [] if found.targets == kind else find_doubts(found, settings) or found.notes
        except SelfsupError as error:
            found, causes = Dataset("", {}), [str(error)]
        if found.targets != kind:
            raise NoTargets("\n".join([f"{source} {_EXPECTED[kind]}", *causes[:3]]))
    found = found.complete(found, settings) if found.complete else found
    return replace(found, opened_from=source, opened_with=found.opened_with or settings.reading)


def _without_labels(source: Any, settings: DataSettings) -> Dataset:
    """A table that has both labels and masks is a set of masks once its labels are left out."""
    columns = {**checked(settings.columns), "label": None}
    return open_dataset(source, replace(settings, source=None, columns=columns), None)


def _with_groups(dataset: Dataset, settings: DataSettings) -> Dataset:
    """A set of boxes or masks, in the groups that its paths show."""
    level = folder_level(checked(settings.columns).get("group"))
    if is_earlier_source(settings):  # its run drew a hold-out without them
        return dataset
    return dataset.map(lambda images: with_path_groups(images, level, by_subject=True))


def _only_images(dataset: Dataset, settings: DataSettings) -> Dataset:
    """A set of boxes or masks for pretraining, with the hold-out of a detector or segmenter."""
    notes, splits = dataset.notes, {}
    if name := dataset.training_split:
        splits["train"] = dataset.splits[name]
        scored_here = settings.val_source is None or dataset.is_from(settings.val_source)
        if dataset.targets == BOXES or scored_here:
            chosen = choose_splits(dataset, None, settings)
            splits["train"], notes = chosen.train, chosen.notes
            if chosen.query_split == HOLDOUT:
                splits["val"] = chosen.queries
        if dataset.targets == BOXES:
            splits["unlabelled"] = dataset.splits[name].unannotated()
    splits = {
        name: part for name, part in held_out_parts(dataset).items() if name in HELD_OUT
    } | splits
    bare = {name: images.with_targets(None) for name, images in splits.items()}
    notes = [f"This is a {dataset.kind}: its {dataset.targets} are not used here.", *notes]
    images = Dataset(dataset.kind, bare, notes, original=dataset, opened_from=dataset.opened_from)
    if dataset.targets == MASKS and isinstance(dataset.opened_from, str):
        images = with_class_folders(images, dataset.opened_from)
    return _in_parts(images, settings)


def _in_parts(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Apply the folder levels of `data.columns`, and cut videos, stacks and scenes into images."""
    if not dataset.splits:
        raise SelfsupError(
            f"{dataset} has no images. These types are read: {', '.join(EXTENSIONS)}."
        )
    dataset = with_stated_levels(dataset, checked(settings.columns))
    notes, faults, splits = list(dataset.notes), list(dataset.faults), {}
    for number, (split, images) in enumerate(dataset.splits.items(), 1):
        frames = as_frames(with_path_groups(images), settings.frame_interval, faults, notes)
        splits[split] = parts = in_parts(frames, settings.tile, notes, settings.pages)
        if images.groups is None and parts.groups is not None:  # each split counts its files from 0
            parts.groups = parts.groups - (number << 32)
    if not any(map(len, splits.values())):
        raise SelfsupError(f"{dataset} has no images. {faults[-1]}")
    return replace(dataset, splits=splits, notes=notes, faults=faults)


def with_open_source(settings: DataSettings) -> DataSettings:
    """`settings` with its source open, for a command that takes any images.

    A list of paths, or a source that cannot be opened, is left for `open_images`.
    """
    if not _is_path_list(settings.source):
        with contextlib.suppress(SelfsupError):
            return replace(settings, source=open_dataset(settings.source, settings, None))
    return settings


def _is_path_list(source: Any) -> bool:
    is_list = isinstance(source, list | tuple)
    return is_list and all(isinstance(each, str | os.PathLike) for each in source)


def open_splits(settings: DataSettings, targets: str = LABELS, supervised: bool = False) -> Splits:
    """`choose_splits` for the sources of `settings`."""
    dataset, other = open_dataset(settings.source, settings, targets), settings.val_source
    other = None if other is None else open_dataset(other, settings, targets)
    for each in filter(None, (dataset, other)):
        refuse_doubts(each, settings)
    return choose_splits(dataset, other, settings, supervised)


def supervised_splits(settings: DataSettings, targets: str = LABELS) -> Splits:
    """The parts for a model that learns from targets, which it finds in `bank`."""
    return open_splits(settings, targets, supervised=True)


def images_to_learn(settings: DataSettings, targets: str) -> tuple[ImageSet, Seen]:
    """The images whose targets a model learns, and the record of that."""
    splits = supervised_splits(settings, targets)
    if not splits.bank:
        source = settings.val_source or settings.source
        remedy = " Give --data class folders, or a list file with `path label` lines."
        raise NoTargets(
            f"This recipe trains on {targets}, but {source} has none to train on."
            + (remedy if targets == LABELS else "")
        )
    if len(images := label_subset(splits.bank, settings)) < len(splits.bank):
        logger.info(f"Training on the {targets} of {len(images):,} of {len(splits.bank):,} images.")
    return images, splits.record(images)


def has_masks(settings: DataSettings) -> bool:
    """Whether the set that is validated on has masks or polygons, to learn from and to score."""
    dataset = open_dataset(settings.val_source or settings.source, settings, None)
    if dataset.targets == BOXES:
        dataset = masks_beside(dataset, settings) or dataset
    if dataset.targets == LABELS or dataset.training_split is None:
        return False
    splits = choose_splits(dataset, None, settings)
    has_shapes = dataset.targets == MASKS or splits.queries.boxes.has_masks
    return has_shapes and bool(splits.bank) and bool(splits.queries)


def all_files(dataset: Dataset, more: Sequence[str] = ()) -> ImageSet:
    """The images of a set of boxes, each once, whether annotated or not. And any `more`."""
    parts = list(dataset.splits.values())
    bare = sorted(path for part in parts for path in part.boxes.unlabelled)
    paths = dict.fromkeys([*(path for part in parts for path in part.paths()), *bare, *more])
    return FileSet(paths, max_pixels=parts[0].max_pixels).with_pages(parts[0].boxes.pages)


def open_images(source: Any, settings: DataSettings | None = None) -> ImageSet:
    """Every image of a source, whatever its splits. The labels are kept if all have them."""
    settings = settings or DataSettings()

    def tiled(images: ImageSet) -> ImageSet:
        return in_parts(images, settings.tile, [], settings.pages)

    if _is_path_list(source):
        if not source:
            raise SelfsupError("The list of images is empty.")
        if all(is_image_name(os.fspath(path)) for path in source):
            return tiled(FileSet(source, max_pixels=settings.max_pixels))
        return Chain([open_images(path, settings) for path in source])
    try:
        dataset = open_dataset(source, settings, None)
    except UnclearTable as error:
        if settings.columns:
            raise
        warn_once(f"The images are read without labels. {error}")
        return tiled(all_images(os.path.expanduser(source), settings))
    if dataset.targets == BOXES:
        return tiled(all_files(dataset))
    if dataset.targets == MASKS:
        return tiled(Chain(list(dataset.splits.values())))
    sets = list(dataset.splits.values())
    if dataset.partial:
        everything = tiled(all_images(dataset.opened_from, settings))
        if len(everything) > sum(map(len, sets)):
            return everything
    images = sets[0] if len(sets) == 1 else Chain(sets)
    labels = [part.labels for part in sets if part.labels is not None]
    if len(labels) == len(sets) > 1:
        return images.relabelled(np.concatenate(labels), sets[0].classes)
    return images


def resolve_settings(settings: DataSettings, largest: int = LARGEST_DEFAULT_SIZE) -> DataSettings:
    """`settings` with `image_size` filled in from the images, up to `largest`."""
    size, ratio = settings.image_size, settings.crop_ratio
    if size is None:
        size = min(_some_images(settings).typical_side(), largest)
        if _SMALL_IMAGE < size < largest:
            size -= size % 16  # whole patches for a ViT
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise SelfsupError(f"The image size must be a positive whole number, but is {size!r}.")
    if ratio is not None and not (isinstance(ratio, int | float) and 0 < ratio <= 1):
        raise SelfsupError(f"data.crop_ratio must be above 0 and at most 1, but is {ratio!r}.")
    return replace(settings, image_size=size)


def _some_images(settings: DataSettings) -> ImageSet:
    """The first split of the source. A command that takes any images may have no set."""
    if isinstance(settings.source, Dataset):
        return next(iter(open_dataset(settings.source, settings).splits.values()))
    return open_images(settings.source, settings)
