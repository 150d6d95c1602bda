"""LabelMe's JSON: one file for each image, beside it or in a folder of annotations."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import progress
from selfsup.data.readers.boxes.collected import Collected, ellipse, outlined, written_by
from selfsup.data.readers.boxes.files import Recognised, start_of
from selfsup.data.readers.boxes.sidecars import Part, find_splits
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box

_MARKER = re.compile(r'"imageData"\s*:|^(?=.*"shapes")(?=.*"(imagePath|points)")', re.S)


def find(path: Path, texts: Texts) -> Recognised | None:
    splits = find_splits(path, ".json", _MARKER)
    return Collected("labelme", partial(_collect, splits, texts)).recognised() if splits else None


def _collect(splits: dict[str, list[Part]], texts: Texts, found: Collected) -> None:
    for split, part in ((split, part) for split, parts in splits.items() for part in parts):
        paths = part.annotation_files(".json")
        for stem, path in progress(paths.items(), "reading annotations", len(paths)):
            if stem in part.pictures or _MARKER.search(start_of(path)):
                with written_by("LabelMe", path):
                    content = texts.json(path)
                    image = part.image(stem, content.get("imagePath") or f"{stem}.jpg")
                    size = int(content.get("imageWidth") or 0), int(content.get("imageHeight") or 0)
                    picture = found.picture(split, image, size)
                    picture.boxes += _objects(content["shapes"], picture.size, found)


def _objects(shapes: list[dict[str, Any]], size: tuple[int, int], found: Collected) -> list[Box]:
    """Polygons of one label and `group_id` are the parts of one object."""
    boxes: list[Box] = []
    rings: dict[tuple[int, Any], list[np.ndarray]] = {}
    for place, shape in enumerate(shapes):
        kind = (shape.get("shape_type") or "polygon").strip().lower()
        if kind not in ("rectangle", "mask", "polygon", "circle", "rotation", "oriented_rectangle"):
            found.skipped[kind] += 1
            continue
        if shape["label"] in (None, ""):
            raise ValueError("a shape has no label")
        label = found.label(str(shape["label"]))
        points = np.array(shape["points"], np.float64).reshape(-1, 2)
        if kind in ("rectangle", "mask"):  # dragged from any corner
            (x1, y1), (x2, y2) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
            boxes.append(Box(label, (x1, y1, x2, y2), difficult=bool(shape.get("difficult"))))
            continue
        if kind == "circle":
            points = ellipse(points[0], float(np.linalg.norm(points[1] - points[0])))
        group = shape.get("group_id")
        rings.setdefault((label, (place,) if group is None else group), []).append(points)
    return boxes + [outlined(label, own, size) for (label, _), own in rings.items()]
