"""What `selfsup check` says about a set with mask files."""

from __future__ import annotations

from typing import Any

import numpy as np

from selfsup.console import progress
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.segmentation.splits import SegmentationSplits
from selfsup.data.settings import DataSettings
from selfsup.data.targets.masks import SegmentationSet
from selfsup.errors import SelfsupError


def describe(source: Any, settings: DataSettings) -> dict[str, Any]:
    """`layout`, `classes`, counts for each of `splits`, and sentences in `problems` and `notes`.

    `per_class` counts pixels. Every mask is read.
    """
    splits = SegmentationSplits(source, settings)
    assert splits.pairs is not None
    report: dict[str, Any] = {"layout": "segmentation set", "classes": [], "splits": {}}
    problems: list[str] = []
    try:
        sets = {name: splits.read(name) for name in splits.names}
    except SelfsupError as error:
        for name, pairs in splits.pairs.splits.items():
            report["splits"][name] = {"images": len(pairs), "per_class": {}}
        return {**report, "problems": [str(error)], "notes": []}
    for name, found in sets.items():
        ignored, *pixels = _pixels(found, problems).tolist()
        report["splits"][name] = {
            "images": len(found) + len(found.unlabelled),
            "masks": len(found),
            "images_without_masks": len(found.unlabelled),
            "ignored_pixels": ignored,
            "labelled_pixels": sum(pixels),
            "per_class": dict(zip(found.classes, pixels)),
        }
        if len(found) or name != "test":  # a test split often comes without masks
            problems += [f"{path} has no mask." for path in found.unlabelled]
    problems += [f"{path} is a mask of no image." for path in splits.pairs.orphans]
    if "train" in sets:
        trained = report["splits"]["train"]["per_class"]
        for name, counts in report["splits"].items():
            if new := [c for c, n in counts["per_class"].items() if n and not trained[c]]:
                problems.append(f"These classes are in {name} but not in train: {', '.join(new)}.")
    notes = list(dict.fromkeys(note for found in sets.values() for note in found.notes))
    report |= {"classes": list(splits.legend.classes), "read": list(splits.pairs.texts.opened)}
    return {**report, "problems": problems, "notes": notes}


def _pixels(found: SegmentationSet, problems: list[str]) -> np.ndarray:
    """How many pixels are ignored, then how many each class has."""
    counts = np.zeros(len(found.classes) + 1, np.int64)
    for row in progress(range(len(found)), "reading masks", len(found)):
        try:
            counts += np.bincount(found.mask(row).ravel() + 1, minlength=len(counts))
        except SelfsupError as error:
            if not isinstance(error, UnreadableImage) or error.path != found.paths[row]:
                problems.append(str(error))  # `check` lists unreadable images by itself
    return counts
