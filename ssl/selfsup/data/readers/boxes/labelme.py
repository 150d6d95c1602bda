"""LabelMe's JSON: one file for each image, beside it or in a folder of annotations."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import progress
from selfsup.data.names import IMAGE_SUFFIXES
from selfsup.data.readers import files
from selfsup.data.readers.boxes.collected import Collected, ellipse, locate, outlined
from selfsup.data.readers.boxes.files import Recognised
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box
from selfsup.errors import SelfsupError

_TRIED = 5


def _is_labelme(path: Path) -> bool:
    sample = files.peek(path)
    return b'"shapes"' in sample and (b'"imagePath"' in sample or b'"imageData"' in sample)


def _part(folder: Path) -> tuple[Path, Path] | None:
    """The folder of JSON files, and that of the images."""
    images = files.subfolder(folder, "images") or folder
    for home in filter(None, (folder, images, files.subfolder(folder, "annotations", "labels"))):
        if any(map(_is_labelme, files.files_in(home, ".json")[:_TRIED])):
            return home, images
    return None


def find(path: Path, texts: Texts) -> Recognised | None:
    homes = {"all": [path]} if _part(path) else files.split_folders(path)
    parts = [
        (split, part) for split, own in homes.items() for part in filter(None, map(_part, own))
    ]
    return Collected("labelme", partial(_collect, parts, texts)).recognised() if parts else None


def _collect(parts: list[tuple[str, tuple[Path, Path]]], texts: Texts, found: Collected) -> None:
    for split, (home, images) in parts:
        pictures = {path.stem: str(path) for path in files.files_in(images, *IMAGE_SUFFIXES)}
        paths = files.files_in(home, ".json")
        for path in progress(paths, "reading annotations", len(paths)):
            if path.stem not in pictures and not _is_labelme(path):
                continue
            content = texts.json(path)
            try:
                # The image that shares the file's stem comes first: imagePath goes stale.
                image = pictures.get(path.stem) or locate(content["imagePath"], [home, images])
                size = int(content.get("imageWidth") or 0), int(content.get("imageHeight") or 0)
                picture = found.picture(split, image, size)
                picture.boxes += _objects(content["shapes"], picture.size, found)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                what = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise SelfsupError(f"{path} is not as LabelMe writes it: {what}.") from None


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
