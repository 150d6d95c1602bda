"""What `selfsup check` says about a detection set."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfsup.data.detection.pixels import size_problem
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.readers.boxes.files import shown_size
from selfsup.errors import SelfsupError

if TYPE_CHECKING:
    from selfsup.data.settings import DataSettings


def describe(path: str | Path, settings: DataSettings | None = None) -> dict[str, Any]:
    """`format`, `classes`, counts for each of `splits`, and sentences in `problems` and `notes`.

    Problems stop training or change a score. Only image headers are read.
    """
    return describe_splits(DetectionSplits(path, settings))


def describe_splits(splits: DetectionSplits) -> dict[str, Any]:
    sets = {name: splits.read(name) for name in splits.layout.readers}
    counts: dict[str, dict[str, Any]] = {}
    problems: list[str] = []
    notes: list[str] = []
    for name, found in sets.items():
        counts[name] = {
            "images": len(found),
            "boxes": sum(len(image.boxes) for image in found.images),
            "images_without_boxes": sum(not len(image.boxes) for image in found.images),
            "crowd": sum(int(image.crowd.sum()) for image in found.images),
            "difficult": sum(int(image.difficult.sum()) for image in found.images),
            "degenerate": found.dropped,
            "masks": sum(mask is not None for image in found.images for mask in image.masks),
            "per_class": dict(zip(found.classes, found.class_counts().tolist())),
        }
        notes += found.notes
        try:
            found.require_boxes("learn from or to score")
        except SelfsupError as error:
            (notes if name == "test" else problems).append(str(error))
    for image in {i.path: i for found in sets.values() for i in found.images}.values():
        if not os.path.isfile(image.path):
            problems.append(f"{image.path} is annotated but missing.")
        elif problem := size_problem(image, shown_size(image.path)):
            problems.append(problem)
        if image.dropped:
            notes.append(f"{image.path}: {image.dropped} degenerate boxes are dropped.")
    for name in ("val", "test") if "train" in sets else ():
        if name not in sets:
            continue
        if shared := set(sets[name].paths) & set(sets["train"].paths):
            notes.append(
                f"{len(shared)} images are in both train and {name}, such as {min(shared)}."
            )
        trained = counts["train"]["per_class"]
        if new := [c for c, n in counts[name]["per_class"].items() if n and not trained.get(c)]:
            problems.append(
                f"These classes have boxes in {name} but not in train: {', '.join(new)}."
            )
    return {
        "format": splits.layout.format,
        "classes": list(dict.fromkeys(name for found in sets.values() for name in found.classes)),
        "splits": counts,
        "problems": problems,
        "notes": list(dict.fromkeys(notes)),
    }
