"""What a detector found, and the COCO results file that stores it."""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from selfsup.console import logger, warn_once
from selfsup.data.geometry import to_xywh
from selfsup.data.readers.boxes import coco
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes
from selfsup.data.targets.boxes import Boxes
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one image, in its own pixels.

    Attributes:
        boxes: (K, 4) x1, y1, x2, y2.
        scores: (K,).
        labels: (K,) class indices, from 0.
        masks: One COCO run-length code for each box, or None from a detector without masks.
        areas: The areas for COCO's small, medium and large. None: those of the boxes.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: Sequence[shapes.Rle] | None = None
    areas: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, which: np.ndarray) -> Detections:
        """The detections at these indices, or where this boolean array is true."""
        rows = np.arange(len(self))[which]
        kept = None if self.masks is None else [self.masks[row] for row in rows]
        areas = None if self.areas is None else self.areas[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], kept, areas)


def match_classes(
    found: Sequence[Detections], classes: Sequence[str], truth: Boxes
) -> list[Detections]:
    """`found`, whose labels index `classes`, with those of `truth` instead, matched by name."""
    index = {name: position for position, name in enumerate(truth.classes)}
    table = np.array([index.get(name, -1) for name in classes], np.int64)
    if (table < 0).all():
        raise SelfsupError(
            f"The detector knows {', '.join(classes[:10])}, but {truth.name} has "
            f"{', '.join(truth.classes[:10])}. Classes are matched by name: rename them."
        )
    if new := [c for c, n in zip(truth.classes, truth.class_counts()) if n and c not in classes]:
        warn_once(
            f"The detector was not trained on these classes, which score 0: {', '.join(new)}."
        )
    relabelled = (replace(item, labels=table[item.labels]) for item in found)
    return [item.select(item.labels >= 0) for item in relabelled]


def category_ids_in(
    truth: Boxes, classes: Sequence[str], category_ids: Sequence[int]
) -> tuple[int, ...]:
    """The ids of a detector's classes in `truth`. One that it lacks gets an id it does not use."""
    known = dict(zip(truth.classes, truth.category_ids))
    if all(name == str(number) for name, number in known.items()) and not known.keys() & classes:
        return tuple(category_ids)  # the set names no classes, so there is nothing to match
    spare = itertools.count(max([*truth.category_ids, *category_ids], default=0) + 1)
    return tuple(
        known[name] if name in known else next(spare) if own in truth.category_ids else own
        for name, own in zip(classes, category_ids)
    )


def in_original_pixels(
    found: Mapping[str, np.ndarray], seen: tuple[int, int], size: tuple[int, int]
) -> dict[str, Any]:
    """The fields of `Detections` for a picture resized from `size` to `seen` (width, height)."""
    boxes = (found["boxes"] * np.tile(np.divide(size, seen), 2)).clip(0, size * 2)
    rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    result: dict[str, Any] = {"boxes": boxes[rows], "scores": found["scores"][rows]}
    result["labels"] = found["labels"][rows].astype(np.int64)
    if "masks" in found:
        grids = found["masks"]
        result["masks"] = [shapes.paste_probabilities(grids[i], boxes[i], size) for i in rows]
    return result


def records(
    found: Detections,
    image_id: int | str,
    file_name: str,
    classes: Sequence[str],
    category_ids: Sequence[int],
) -> Iterator[dict[str, Any]]:
    """COCO results, with the names of the file and the class beside their ids."""
    boxes, scores = to_xywh(found.boxes).tolist(), found.scores.tolist()
    for row, label in enumerate(found.labels.tolist()):
        yield {
            "image_id": image_id,
            "category_id": category_ids[label],
            "bbox": [round(value, 4) for value in boxes[row]],
            "score": round(scores[row], 8),
            "file_name": file_name,
            "category_name": classes[label],
            **({} if found.masks is None else {"segmentation": found.masks[row]}),
        }


def write_results(path: str | Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write records as they come, one a line, so that memory does not grow with their number."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write("[")
        for position, row in enumerate(rows):
            file.write(("," if position else "") + "\n" + json.dumps(row))
        file.write("\n]\n")


class _ImageIndex:
    """Finds the image of a record: by its `file_name` if it has one, else by id."""

    def __init__(self, truth: Boxes) -> None:
        self.truth = truth
        self.by_id = {name: index for index, name in enumerate(truth.image_ids)}
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(truth.paths):
            self.by_name[PurePosixPath(path).name].append(index)

    def __call__(self, record: dict[str, Any]) -> int | None:
        if not record.get("file_name"):
            image_id = coco.identifier(record["image_id"])
            if image_id not in self.by_id:
                raise ValueError(
                    f"image_id {image_id!r} is not in {self.truth.name}, whose ids look like "
                    f"{next(iter(self.by_id), None)!r}. Check the ground truth and --split"
                )
            return self.by_id[image_id]
        name = str(record["file_name"]).replace("\\", "/")
        same_name = self.by_name.get(name.rsplit("/", 1)[-1], [])
        exact = [i for i in same_name if f"/{self.truth.paths[i]}".endswith(f"/{name}")]
        if len(exact) == 1:
            return exact[0]
        own = self.by_id.get(coco.identifier(record.get("image_id", "")))
        if own in (exact or same_name):
            return own
        if len(exact) > 1:
            raise ValueError(f"several images are named {name}; give the right image_id")
        return None


def read_results(
    path: str | Path, truth: Boxes, settings: DataSettings | None = None
) -> list[Detections]:
    """A COCO results file as one `Detections` for each image of `truth`."""
    path = Path(path)
    content = Texts.of(settings or DataSettings()).json(path)
    if not isinstance(content, list):
        raise SelfsupError(
            f"{path} must hold a list of {{image_id, category_id, bbox, score}}. If that list is "
            "under a key such as 'annotations', save it on its own."
        )
    locate = _ImageIndex(truth)
    by_id: dict[int | str, int] = {n: index for index, n in enumerate(truth.category_ids)}
    by_name = {name: index for index, name in enumerate(truth.classes)}
    rows: list[list[tuple[Any, ...]]] = [[] for _ in truth.images]
    unknown: dict[str, list[Any]] = {"images": [], "categories": []}

    def parse(record: dict[str, Any]) -> None:
        index, category = locate(record), coco.identifier(record["category_id"])
        label = by_id.get(category)
        if "category_name" in record:
            label = by_name.get(category := str(record["category_name"]))
        if index is None or label is None:
            kind = "images" if index is None else "categories"
            unknown[kind].append(record["file_name"] if index is None else category)
            return
        size = truth.images[index].size
        mask = shapes.parse(record.get("segmentation"), size)
        box = (
            shapes.bounds(mask) if mask and not record.get("bbox") else coco.corners(record["bbox"])
        )
        score = float(record["score"])
        if not math.isfinite(sum(box) + score):
            raise ValueError("bbox and score must be finite numbers")
        rows[index].append((box, score, label, mask and shapes.to_rle(mask, np.array(box), size)))

    coco.each(path, "predictions", content, parse)
    for kind, names in unknown.items():
        text = f"{len(names)} predictions in {path} are for {kind} that {truth.name} does not have"
        if names and not any(rows):
            raise SelfsupError(f"{text}, such as {names[0]!r}. Check the ground truth and --split.")
        if names:
            warn_once(f"{text}, such as {names[0]!r}. They are left out.")
    with_masks = [mask is not None for found in rows for *_, mask in found]
    if any(with_masks) and not all(with_masks):
        warn_once(f"Only some predictions in {path} have a segmentation, so masks are not scored.")
    masked = bool(with_masks) and all(with_masks)
    # As in pycocotools, results that come without boxes are sized by their masks.
    boxless = masked and not content[0].get("bbox")
    if 0 < 2 * sum(map(bool, rows)) < len(rows):
        logger.info(f"Only {sum(map(bool, rows))} of the {len(rows)} images have predictions.")
    return [_stacked(found, masked, boxless) for found in rows]


def _stacked(rows: list[tuple[Any, ...]], masked: bool, boxless: bool) -> Detections:
    boxes, scores, labels, masks = ([row[column] for row in rows] for column in range(4))
    return Detections(
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array(scores, np.float64),
        np.array(labels, np.int64),
        masks if masked else None,
        np.array(list(map(shapes.area, masks)), np.float64) if boxless else None,
    )
