"""Annotation files in COCO, VOC and YOLO format, laid out as CVAT and Label Studio import them."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image

from selfsup.data.writers.outlines import bridged

IMAGE_FOLDERS = {"coco": "images", "voc": "JPEGImages", "yolo": "images/train"}
_SUBSET = "default"  # CVAT's name for images that are in no split


class Shape(NamedTuple):
    """An object: its class index, its x1, y1, x2, y2, and any (N, 2) polygons."""

    label: int
    box: Sequence[float]
    rings: Sequence[np.ndarray] = ()


class Annotated(NamedTuple):
    """An image's file in the set, its size, and its objects."""

    file: Path
    width: int
    height: int
    shapes: Sequence[Shape]


def write_coco(
    out: Path, images: Iterable[Annotated], classes: Sequence[str], ids: Sequence[int]
) -> None:
    ids = [number + (min(ids) == 0) for number in ids]  # to CVAT, category 0 means no label
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (file, width, height, shapes) in enumerate(images, 1):
        entries.append({"id": number, "file_name": file.name, "width": width, "height": height})
        for label, (x1, y1, x2, y2), rings in shapes:
            bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            area = sum(map(_area, rings)) or round(bbox[2] * bbox[3], 2)
            own: dict[str, Any] = {"id": len(annotations) + 1, "image_id": number}
            own |= {"category_id": ids[label], "bbox": bbox, "area": area, "iscrowd": 0}
            own["segmentation"] = [ring.ravel().tolist() for ring in rings]  # CVAT needs the key
            annotations.append(own)
    categories = [{"id": number, "name": name} for number, name in zip(ids, classes)]
    content = {"info": {}, "categories": categories, "images": entries, "annotations": annotations}
    _write(out / "annotations" / f"instances_{_SUBSET}.json", [json.dumps(content)])


def write_yolo(out: Path, images: Iterable[Annotated], classes: Sequence[str]) -> None:
    for file, width, height, shapes in images:
        lines = []
        for label, (x1, y1, x2, y2), rings in shapes:
            points = np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
            shares = (functools.reduce(bridged, rings) if rings else points) / (width, height)
            lines.append(" ".join([str(label), *(f"{share:.6f}" for share in shares.ravel())]))
        _write(out / "labels" / "train" / f"{file.stem}.txt", lines)
    described = {"train": IMAGE_FOLDERS["yolo"], "names": dict(enumerate(classes))}
    _write(out / "data.yaml", yaml.safe_dump(described, allow_unicode=True).splitlines())


def write_voc(out: Path, images: Iterable[Annotated], classes: Sequence[str]) -> None:
    stems = []
    for file, width, height, shapes in images:
        size = {"width": width, "height": height, "depth": 3}
        root = _element("annotation", {"folder": file.parent.name, "filename": file.name})
        root.append(_element("size", size))
        for label, box, _ in shapes:
            corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), _whole_pixels(box)))
            root.append(_element("object", {"name": classes[label], "difficult": 0}))
            root[-1].append(_element("bndbox", corners))
        ElementTree.indent(root)
        _write(out / "Annotations" / f"{file.stem}.xml", [ElementTree.tostring(root, "unicode")])
        stems.append(file.stem)
    _write(out / "ImageSets" / "Main" / f"{_SUBSET}.txt", stems)
    _write(out / "labelmap.txt", (f"{name}:::" for name in classes))


def write_voc_masks(
    out: Path, masks: Iterable[tuple[Path, np.ndarray]], classes: Sequence[str], colours: np.ndarray
) -> None:
    """`masks` has each image's file and its class indices. CVAT calls this "Segmentation mask"."""
    (folder := out / "SegmentationClass").mkdir()
    stems = []
    for file, mask in masks:
        drawn = Image.fromarray(mask if mask.dtype == np.uint8 else colours[mask])
        if mask.dtype == np.uint8:
            drawn.putpalette(colours.tobytes())
        drawn.save(folder / f"{file.stem}.png")
        stems.append(file.stem)
    _write(out / "ImageSets" / "Segmentation" / f"{_SUBSET}.txt", stems)
    lines = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(classes, colours.tolist()))
    _write(out / "labelmap.txt", lines)


def _area(ring: np.ndarray) -> float:
    xs, ys = ring.T.astype(np.float64)
    return float(abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1)) / 2)


def _whole_pixels(box: Sequence[float]) -> tuple[int, ...]:
    """Many readers of VOC take only integers. A tiny box keeps an area."""
    x1, y1, x2, y2 = map(round, box)
    x2, y2 = max(x2, 1), max(y2, 1)
    return min(x1, x2 - 1), min(y1, y2 - 1), x2, y2


def _element(tag: str, children: dict[str, Any]) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


def _write(file: Path, lines: Iterable[str]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
