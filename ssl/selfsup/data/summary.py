"""What `selfsup check` says about a set of any kind."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from selfsup.data import audit, segmentation
from selfsup.data.dataset import HELD_OUT, UNSPLIT, class_counts
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.detection.summary import describe_splits
from selfsup.data.formats import find_format
from selfsup.data.images import ImageSet
from selfsup.data.inventory import STRAY_TABLE, UNNAMED, Inventory
from selfsup.data.opening import (
    DETECTION,
    SEGMENTATION,
    annotated_with,
    detection_images,
    open_dataset,
)
from selfsup.data.readers.files import listing_once
from selfsup.data.readers.masks.pairing import find_pairs
from selfsup.data.settings import DataSettings
from selfsup.data.splits import split_layout
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import PixelFormat

Described = tuple[dict[str, ImageSet], dict[str, Any]]


def summarise(source: Any, settings: DataSettings) -> dict[str, Any]:
    inventory = Inventory()
    with listing_once():
        kind = annotated_with(source, settings)
        describe = {DETECTION: _of_boxes, SEGMENTATION: _of_masks}.get(kind or "", _of_labels)
        splits, report = describe(source, settings, inventory)
    pixels = _pixel_format(splits, settings, report)
    found = audit.survey({name: images.in_format(pixels) for name, images in splits.items()})
    starts = np.cumsum([0, *map(len, splits.values())])
    rows = {name: np.arange(start, end) for name, start, end in zip(splits, starts, starts[1:])}
    report = {
        "path": str(source),
        "images": len(found.images),
        **report,
        "files": inventory.report(),
        "sizes": _sizes(found.sizes[found.readable]),
        "unreadable": [
            {"path": found.images.path(row), "split": _split_of(row, rows), "reason": reason}
            for row, reason in found.unreadable.items()
        ],
        **_repeats(found, splits, rows),
        "leaks": _leaks(found, rows),
    }
    if kind and (left := report["files"]["unused"].get(UNNAMED)):
        report["notes"].append(f"{len(left):,} image(s) are not used, such as {left[0]}.")
    if kind and (left := report["files"]["unused"].get(STRAY_TABLE)):
        report["notes"].append(f"{len(left):,} table(s) are not used: {', '.join(left[:6])}.")
    report["problems"] = [*_problems(report), *report["problems"]]
    return report


def _pixel_format(
    splits: dict[str, ImageSet], settings: DataSettings, report: dict[str, Any]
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


def _account(
    source: Any, splits: dict[str, ImageSet], reasons: dict[str, str], inventory: Inventory
) -> None:
    for images in splits.values():
        inventory.use(map(images.path, range(len(images))), "images")
    if isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source)):
        inventory.cover(os.path.expanduser(source), reasons)


def _of_boxes(source: Any, settings: DataSettings, inventory: Inventory) -> Described:
    sets = DetectionSplits(source, settings)
    report, splits = describe_splits(sets), detection_images(sets)
    if "train" in splits:
        splits.pop("trainval", None)  # the same files again
    inventory.use(sets.texts.opened, "annotations")
    if pairs := find_pairs(source, settings):
        inventory.use(pairs.masks, "masks")
        report["notes"].append(f"{len(pairs.masks):,} images also have masks, for a segmenter.")
    _account(source, splits, {}, inventory)
    return splits, {**report, "layout": f"{report['format']} detection set"}


def _of_masks(source: Any, settings: DataSettings, inventory: Inventory) -> Described:
    pairs, found = (
        find_pairs(source, settings),
        segmentation.mask_set_images(source, settings, False),
    )
    assert pairs is not None and found is not None
    report = segmentation.describe(source, settings)
    inventory.use(pairs.masks, "masks")
    inventory.use(report.pop("read", ()), "lists")
    _account(source, found[0], dict.fromkeys(pairs.orphans, "a mask of no image"), inventory)
    return found[0], report


def _of_labels(source: Any, settings: DataSettings, inventory: Inventory) -> Described:
    layout = open_dataset(source, settings)
    problems, notes = list(layout.faults), layout.notes
    try:
        notes = split_layout(layout, settings).notes
    except SelfsupError as error:
        problems.append(str(error))
    parts = layout.splits
    for path, role in layout.used.items():
        inventory.use([path], role)
    if layout.account is not None:
        layout.account(inventory)
    _account(source, parts, layout.unused, inventory)
    labels = [images.labels for images in parts.values() if images.labels is not None]
    return parts, {
        "layout": layout.kind,
        "classes": list(layout.classes),
        "multi_label": any(own.ndim == 2 for own in labels),
        "splits": {name: _counts(images) for name, images in parts.items()},
        "problems": [*problems, *_shared_groups(parts)],
        "notes": [note for note in notes if note not in problems],
    }


def _counts(images: ImageSet) -> dict[str, Any]:
    groups = {} if images.groups is None else {"groups": len(np.unique(images.groups))}
    per_class = dict(zip(images.classes, class_counts(images).tolist()))
    return {"images": len(images), **groups, "per_class": per_class}


def _shared_groups(splits: dict[str, ImageSet]) -> list[str]:
    train, problems = splits.get("train"), []
    for name, held in splits.items():
        if train is None or train.groups is None or held.groups is None or name not in HELD_OUT:
            continue
        if len(shared := np.flatnonzero(np.isin(held.groups, train.groups))):
            problems.append(
                f"{len(shared):,} image(s) of {name} are in a group that train has too, which "
                f"raises the scores, such as {held.path(int(shared[0]))}."
            )
    return problems


def _split_of(row: int, rows: dict[str, np.ndarray]) -> str:
    return next(name for name, own in rows.items() if len(own) and row <= own[-1])


def _sizes(sizes: np.ndarray) -> dict[str, list[int]]:
    if not len(sizes):
        return {}
    by_area = sizes[np.argsort(sizes.prod(axis=1), kind="stable")].tolist()
    return {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}


def _repeats(
    found: audit.Survey, splits: dict[str, ImageSet], rows: dict[str, np.ndarray]
) -> dict[str, list[list[str]]]:
    def label(row: int) -> bytes | None:
        name = _split_of(row, rows)
        labels = splits[name].labels
        return None if labels is None else labels[row - rows[name][0]].tobytes()

    groups = [group.tolist() for group in audit.duplicates(found)]
    conflicts = [group for group in groups if len(set(map(label, group)) - {None}) > 1]
    return {
        key: [list(map(found.images.path, group)) for group in chosen]
        for key, chosen in (("duplicates", groups), ("label_conflicts", conflicts))
    }


def _leaks(found: audit.Survey, rows: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    trained = [own for name, own in rows.items() if name not in HELD_OUT]
    held = [own for name, own in rows.items() if name in HELD_OUT]
    if not trained or not held:
        return []
    return [
        {
            "path": found.images.path(row),
            "split": _split_of(row, rows),
            "train": found.images.path(twin),
            "identical": identical,
        }
        for row, twin, identical in audit.leaks(
            found, np.concatenate(trained), np.concatenate(held)
        )
    ]


def _problems(report: dict[str, Any]) -> list[str]:
    problems = []
    if count := len(report["unreadable"]):
        problems.append(
            f"{count:,} unreadable image(s). Pretraining skips them; validation stops at them."
        )
    copies = sum(leak["identical"] for leak in report["leaks"])
    if copies:
        problems.append(
            f"{copies:,} held-out image(s) leak: training sees them too, which raises the scores."
        )
    if count := len(report["leaks"]) - copies:
        problems.append(f"{count:,} held-out image(s) look like copies of training images.")
    if count := len(report["label_conflicts"]):
        problems.append(f"{count:,} picture(s) appear more than once, with different labels.")
    if report["duplicates"] and report["classes"] and UNSPLIT in report["splits"]:
        problems.append(
            f"{len(report['duplicates']):,} picture(s) appear more than once, and copies can land "
            "on both sides of the hold-out."
        )
    return problems
