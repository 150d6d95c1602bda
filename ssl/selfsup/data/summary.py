"""What `selfsup check` says about a set of any kind."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from selfsup.console import progress
from selfsup.data import audit
from selfsup.data.dataset import BOXES, HELD_OUT, LABELS, Dataset, class_counts
from selfsup.data.doubts import find_doubts
from selfsup.data.formats import find_format
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.inventory import STRAY_TABLE, UNNAMED, Inventory
from selfsup.data.opening import open_dataset
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.readers.boxes.files import shown_size
from selfsup.data.readers.masks.read import masks_beside
from selfsup.data.settings import DataSettings
from selfsup.data.splits import choose_splits
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import PixelFormat

Report = dict[str, Any]


def summarise(dataset: Dataset, settings: DataSettings) -> Report:
    """The report whose keys docs/data.md lists."""
    report = _describe(dataset, settings)
    splits = dict(dataset.splits)
    if dataset.targets == BOXES:
        bare = sorted({path for part in splits.values() for path in part.boxes.unlabelled})
        pages = next((part.boxes.pages for part in splits.values()), None)
        splits["unlabelled"] = FileSet(bare, max_pixels=settings.max_pixels).with_pages(pages)
    report["files"] = _files(dataset, splits, settings, report)
    if "train" in splits:
        splits.pop("trainval", None)  # the same files again
    splits = {name: images for name, images in splits.items() if len(images)}
    if not splits:
        raise SelfsupError(f"{dataset} has no images.")
    pixels = _pixel_format(splits, settings, report)
    found = audit.survey({name: images.in_format(pixels) for name, images in splits.items()})
    report = {
        "path": str(dataset),
        "images": len(found.images),
        **report,
        "sizes": _sizes(found.sizes[found.readable]),
        "unreadable": [
            {"path": found.images.path(row), "split": found.splits[row], "reason": reason}
            for row, reason in found.unreadable.items()
        ],
        **_duplicates(found, splits),
        "leaks": _leaks(found),
    }
    problems = report["problems"] = list(dict.fromkeys([*_problems(report), *report["problems"]]))
    report["notes"] = [note for note in dict.fromkeys(report["notes"]) if note not in problems]
    return report


def _describe(dataset: Dataset, settings: DataSettings) -> Report:
    """The classes, the counts of each split, and what is wrong with the targets and the splits."""
    problems, notes = list(dataset.faults), []
    try:
        dataset = open_dataset(dataset, settings, dataset.targets)
        problems += find_doubts(dataset, settings)
        if dataset.targets == LABELS or dataset.training_split:
            notes = choose_splits(dataset, None, settings).notes
    except SelfsupError as error:
        problems.append(str(error))
    counts: dict[str, Report] = {}
    for name, images in dataset.splits.items():
        own = counts[name] = {"images": len(images), "per_class": {}}
        if images.groups is not None:
            own["groups"] = len(np.unique(images.groups))
        if isinstance(images.targets, Boxes):
            own |= _count_boxes(images.targets, name, problems, notes)
        elif isinstance(images.targets, Masks) and images.classes:
            own |= _count_pixels(images.targets, problems)
        else:
            own["per_class"] = dict(zip(images.classes, class_counts(images).tolist()))
    if dataset.targets != LABELS and "train" in counts:
        problems += _unlearned_classes({name: own["per_class"] for name, own in counts.items()})
    details: Report = {}
    if dataset.targets == BOXES:
        details["format"] = dataset.kind.split()[0]
    elif dataset.targets == LABELS:
        labels = (images.labels for images in dataset.splits.values())
        details["multi_label"] = any(own is not None and own.ndim == 2 for own in labels)
    return {
        "layout": dataset.kind,
        "classes": list(dataset.classes),
        **details,
        "splits": counts,
        "problems": [*problems, *_shared_groups(dataset.splits)],
        "notes": [*dataset.notes, *notes],
        "files": dataset.used,
    }


def _count_boxes(boxes: Boxes, split: str, problems: list[str], notes: list[str]) -> Report:
    """Only the images' headers are read."""
    try:
        boxes.require_boxes("learn from or to score")
    except SelfsupError as error:  # a test split often comes without them
        (notes if split == "test" else problems).append(str(error))
    for image in boxes.images:
        if not os.path.isfile(image.path):
            problems.append(f"{image.path} is annotated but missing.")
        elif problem := image.size_problem(shown_size(image.path)):
            problems.append(problem)
        if image.dropped:
            notes.append(f"{image.path}: {image.dropped} degenerate boxes are dropped.")
    return {
        "boxes": sum(len(image.boxes) for image in boxes.images),
        "images_without_boxes": sum(not len(image.boxes) for image in boxes.images),
        "crowd": sum(int(image.crowd.sum()) for image in boxes.images),
        "difficult": sum(int(image.difficult.sum()) for image in boxes.images),
        "degenerate": boxes.dropped,
        "masks": sum(mask is not None for image in boxes.images for mask in image.masks),
        "per_class": dict(zip(boxes.classes, boxes.class_counts().tolist())),
    }


def _count_pixels(masks: Masks, problems: list[str]) -> Report:
    """Every mask is read."""
    rows = np.flatnonzero(masks.has_objects()).tolist()
    counts = np.zeros(len(masks.classes) + 1, np.int64)
    for row in progress(rows, "reading masks", len(rows)):
        try:
            counts += np.bincount(masks.mask(row).ravel() + 1, minlength=len(counts))
        except SelfsupError as error:
            if not isinstance(error, UnreadableImage) or error.path != masks.images[row].path:
                problems.append(str(error))  # unreadable images have their own key
    ignored, *pixels = counts.tolist()
    return {
        "masks": len(rows),
        "images_without_masks": sum(source is None for source in masks.sources),
        "ignored_pixels": ignored,
        "labelled_pixels": sum(pixels),
        "per_class": dict(zip(masks.classes, pixels)),
    }


def _unlearned_classes(counts: dict[str, dict[str, int]]) -> list[str]:
    return [
        f"These classes are in {name} but not in train: {', '.join(new)}."
        for name in HELD_OUT
        if (new := [c for c, n in counts.get(name, {}).items() if n and not counts["train"].get(c)])
    ]


def _files(
    dataset: Dataset, splits: dict[str, ImageSet], settings: DataSettings, report: Report
) -> Report:
    """What each file is used as, or why it is not. `report` has the roles that the reader gave."""
    inventory, source, roles = Inventory(), dataset.opened_from, report["files"]
    if dataset.targets == BOXES and (masks := masks_beside(dataset, settings)):
        roles = masks.used | roles
        report["notes"].append(f"{len(masks.used):,} images also have masks, for a segmenter.")
    for path, role in roles.items():
        inventory.use([path], role)
    if dataset.account is not None:
        dataset.account(inventory)
    for images in splits.values():
        inventory.use(images.paths(), "images")
    if isinstance(source, str) and os.path.isdir(source):
        inventory.cover(source, dataset.unused)
    files = inventory.report()
    if dataset.targets != LABELS and (left := files["unused"].get(UNNAMED)):
        report["notes"].append(f"{len(left):,} image(s) are not used, such as {left[0]}.")
    if dataset.targets != LABELS and (left := files["unused"].get(STRAY_TABLE)):
        report["notes"].append(f"{len(left):,} table(s) are not used: {', '.join(left[:6])}.")
    return files


def _pixel_format(
    splits: dict[str, ImageSet], settings: DataSettings, report: Report
) -> PixelFormat | None:
    """The format that training would find, which is added to the report."""
    try:
        pixels, notes = find_format(splits.get("train") or next(iter(splits.values())), settings)
    except SelfsupError as error:
        report["problems"].append(str(error))
        return None
    report["notes"] += notes
    report["pixels"] = str(pixels)
    report["channels"], report["dtype"] = pixels.channels, pixels.dtype
    report["value_range"] = np.asarray(pixels.value_range).tolist()
    report["mean"], report["std"] = list(pixels.mean), list(pixels.std)
    return pixels


def _shared_groups(splits: Mapping[str, ImageSet]) -> list[str]:
    train, problems = splits.get("train"), []
    for name, held in splits.items():
        if train is None or train.groups is None or held.groups is None or name not in HELD_OUT:
            continue
        if len(shared := np.flatnonzero(np.isin(held.groups, train.groups))):
            problems.append(
                f"{len(shared):,} image(s) of {name} are in a group that train has too, such as "
                f"{held.path(int(shared[0]))}. Training leaves that group out."
            )
    return problems


def _sizes(sizes: np.ndarray) -> dict[str, list[int]]:
    if not len(sizes):
        return {}
    by_area = sizes[np.argsort(sizes.prod(axis=1), kind="stable")].tolist()
    return {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}


def _duplicates(found: audit.Survey, splits: dict[str, ImageSet]) -> Report:
    starts = {name: found.splits.index(name) for name in splits}

    def label(row: int) -> bytes | None:
        name = found.splits[row]
        labels = splits[name].labels
        return None if labels is None else labels[row - starts[name]].tobytes()

    groups = [group.tolist() for group in audit.duplicates(found)]
    conflicts = [group for group in groups if len(set(map(label, group)) - {None}) > 1]
    return {
        key: [list(map(found.images.path, group)) for group in chosen]
        for key, chosen in (("duplicates", groups), ("label_conflicts", conflicts))
    }


def _leaks(found: audit.Survey) -> list[Report]:
    is_held = np.array([name in HELD_OUT for name in found.splits])
    path = found.images.path
    return [
        {"path": path(row), "split": found.splits[row], "train": path(twin), "identical": identical}
        for row, twin, identical in audit.leaks(found, is_held)
    ]


def _problems(report: Report) -> list[str]:
    problems = []
    if count := len(report["unreadable"]):
        problems.append(
            f"{count:,} unreadable image(s). Pretraining skips them; validation stops at them."
        )
    copies = sum(leak["identical"] for leak in report["leaks"])
    if copies:
        problems.append(
            f"{copies:,} held-out image(s) leak: train has copies, which training leaves out."
        )
    if count := len(report["leaks"]) - copies:
        problems.append(f"{count:,} held-out image(s) look like copies of training images.")
    if count := len(report["label_conflicts"]):
        problems.append(f"{count:,} picture(s) appear more than once, with different labels.")
    return problems
