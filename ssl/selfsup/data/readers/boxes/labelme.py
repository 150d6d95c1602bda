"""LabelMe's JSON: one file for each image, beside it or in a folder of annotations."""

from __future__ import annotations

import base64
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from selfsup.console import progress
from selfsup.data.pixels.decode import read_bands
from selfsup.data.readers.boxes.collected import (
    RESERVED,
    Collected,
    ellipse,
    outlined,
    painted,
    written_by,
)
from selfsup.data.readers.boxes.files import Recognised, start_of
from selfsup.data.readers.boxes.sidecars import Part, find_splits
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box, class_name
from selfsup.errors import SelfsupError

_MARKER = re.compile(r'"imageData"\s*:|^(?=.*"shapes")(?=.*"(imagePath|points)")', re.S)
_AREAS = ("rectangle", "mask", "polygon", "circle", "rotation", "oriented_rectangle")
_STROKES = ("point", "line", "linestrip")
_STROKE_RADIUS = 5  # as in LabelMe's shape_to_mask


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
                    if content.get("imageData") and not image.is_file():
                        raise SelfsupError(
                            f"The image of {path} is only embedded in it, as `imageData`, which is "
                            f"not read. Put {image.name} beside it, or decode that base64 text "
                            "into such a file."
                        )
                    size = int(content.get("imageWidth") or 0), int(content.get("imageHeight") or 0)
                    _add_shapes(content["shapes"], found.picture(split, image, size), found)


def _add_shapes(shapes: list[dict[str, Any]], picture: Any, found: Collected) -> None:
    """All are drawn in their order. Polygons of one label and `group_id` are one object."""
    rings: dict[tuple[int, Any], list[np.ndarray]] = {}
    for place, shape in enumerate(shapes):
        kind = (shape.get("shape_type") or "polygon").strip().lower()
        if kind not in _AREAS:
            found.skipped[kind] += 1
            if kind not in _STROKES:
                continue
        if shape["label"] is None or not (name := class_name(str(shape["label"]))):
            raise ValueError("a shape has no label")
        picture.layers.append((name, box := _outline(shape, kind, picture.size)))
        if name in RESERVED or kind in _STROKES:
            continue
        if isinstance(box.mask, list):
            group = (place,) if shape.get("group_id") is None else shape["group_id"]
            rings.setdefault((found.label(name), group), []).extend(box.mask)
        else:
            picture.boxes.append(box._replace(label=found.label(name)))
    picture.boxes += [outlined(label, own, picture.size) for (label, _), own in rings.items()]


def _outline(shape: dict[str, Any], kind: str, size: tuple[int, int]) -> Box:
    points = np.array(shape["points"], np.float64).reshape(-1, 2)
    (x1, y1), (x2, y2) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    if kind == "mask" and shape.get("mask"):
        patch = read_bands(base64.b64decode(shape["mask"]), name="of a mask shape").values
        return painted(0, patch[..., 0] > 0, int(x1), int(y1), size)
    if kind in ("rectangle", "mask"):  # dragged from any corner
        return Box(0, (x1, y1, x2, y2), difficult=bool(shape.get("difficult")))
    if kind in _STROKES:
        return _stroke(points, size)
    if kind == "circle":
        points = ellipse(points[0], float(np.linalg.norm(points[1] - points[0])))
    return outlined(0, [points], size)


def _stroke(points: np.ndarray, size: tuple[int, int]) -> Box:
    """A line or a point, drawn on a canvas that is only as large as it needs."""
    reach = np.array([points.min(axis=0) - 10, points.max(axis=0) + 10])
    corner, end = reach.clip(0, size).astype(int)
    canvas, points = Image.new("1", (end - corner).tolist()), points - corner
    if len(points) == 1:
        bounds = np.r_[points[0] - _STROKE_RADIUS, points[0] + _STROKE_RADIUS]
        ImageDraw.Draw(canvas).ellipse(bounds.tolist(), 1)
    else:
        ImageDraw.Draw(canvas).line(points.ravel().tolist(), 1, 2 * _STROKE_RADIUS)
    return painted(0, np.asarray(canvas), int(corner[0]), int(corner[1]), size)
