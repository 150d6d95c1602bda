"""Reading the text labels of a YOLO set."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from selfsup.console import progress
from selfsup.data.names import IMAGE_SUFFIXES
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import PREDICTIONS, shown_size
from selfsup.data.readers.texts import Texts
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.boxes import (
    Box,
    Boxes,
    LabelledImage,
    class_name,
    with_ids_from_names,
)
from selfsup.errors import SelfsupError


@dataclass(frozen=True)
class Project:
    """`sources` are folders or list files of images, by split. `names` may be a file of them."""

    root: Path
    sources: dict[str, list[Path]]
    names: dict[int, str] | Path | None
    keypoints: bool = False
    notes: tuple[str, ...] = ()


def label_folder(folder: Path) -> Path:
    """`folder` with its last `images` turned into `labels`, if that exists."""
    for place in (folder, *folder.parents):
        if place.name.lower() == "images" and (labels := files.subfolder(place.parent, "labels")):
            return labels / folder.relative_to(place)
    return folder


def locate(line: str, listing: Path, root: Path) -> Path | None:
    homes = (listing.parent, root, root / "images")
    places = (home / tail for tail in files.tails(line) for home in homes)
    return next((Path(os.path.abspath(p)) for p in places if os.path.isfile(p)), None)


def _images(source: Path, root: Path, texts: Texts) -> list[Path]:
    if source.is_dir():
        return files.files_in(source, *IMAGE_SUFFIXES, deep=True)
    if source.name.lower().endswith(IMAGE_SUFFIXES):
        return [source]
    found = []
    for number, line in texts.lines(source):
        if (place := locate(line, source, root)) is None:
            raise SelfsupError(f"{source}, line {number}: no such image: {line}. Fix the line.")
        found.append(place)
    return found


def _label_files(project: Project, split: str, texts: Texts) -> dict[Path, Path | None]:
    folders: dict[Path, Path] = {}
    found = {}
    others = {s for name, its in project.sources.items() for s in its if split == "all" != name}
    if split == "train" and "val" in project.sources:  # else test validates, and is taken out
        for listing in filter(Path.is_file, project.sources.get("test", ())):
            with contextlib.suppress(SelfsupError):  # said when that split is read
                others.update(_images(listing, project.root, texts))
    for source in project.sources[split]:
        for image in _images(source, project.root, texts):
            if others and (image in others or (split == "all" and others & {*image.parents})):
                continue
            label = _label_of(image, folders)
            if label or not _is_drawn(image, source):
                found[image] = label
    return found


def _label_of(image: Path, folders: dict[Path, Path]) -> Path | None:
    """`folders` remembers the label folder of each image folder."""
    if image.parent not in folders:
        folders[image.parent] = label_folder(image.parent)
    homes = folders[image.parent], image.parent
    places = (home / f"{image.stem}.{ending}" for ending in ("txt", "TXT") for home in homes)
    return next((place for place in places if place.is_file()), None)


def _unlisted(project: Project, training: Collection[Path], texts: Texts) -> int:
    """How many labelled images lie beside those of a training list, and are in no split."""
    if all(source.is_dir() for source in project.sources["train"]):
        return 0
    homes = {image.parent for image in training}
    left = {i for home in homes for i in files.files_in(home, *IMAGE_SUFFIXES)} - {*training}
    for split in project.sources.keys() - {"train"} if left else ():
        with contextlib.suppress(SelfsupError):  # said when that split is read
            left -= _label_files(project, split, texts).keys()
    folders: dict[Path, Path] = {}
    return sum(_label_of(image, folders) is not None for image in left)


def _is_drawn(image: Path, source: Path) -> bool:
    """Whether `image` lies in the output of `selfsup predict`, in a folder inside `source`."""
    inside = (folder for folder in image.parents if source in folder.parents)
    return any((folder / PREDICTIONS).is_file() for folder in inside)


def _rows(label: Path, keypoints: bool, texts: Texts) -> list[tuple[int, int, list[float]]]:
    """(line number, class, coordinates) for each line."""
    rows = []
    for number, line in texts.lines(label):
        if not (words := line.split("#")[0].split()):
            continue
        try:
            # Decimal commas come from tools that follow the locale; values never reach 1,000.
            kind, *values = (float(word.rstrip(",").replace(",", ".")) for word in words)
        except ValueError:
            kind, values = -1.0, []
        if keypoints or len(values) == 5:  # a fifth value is a confidence
            values = values[:4]
        if len(values) < 4 or len(values) % 2 or not (kind.is_integer() and kind >= 0):
            raise SelfsupError(
                f"{label}, line {number}: expected 'class x y width height' or a class and a "
                f"polygon, but got '{line[:60]}'."
            )
        if not all(math.isfinite(value) and abs(value) <= 1.5 for value in values):
            raise SelfsupError(
                f"{label}, line {number}: coordinates must lie between 0 and 1, but got "
                f"'{line[:60]}'. Divide them by the image's width and height."
            )
        rows.append((number, int(kind), values))
    return rows


def _box(label: int, values: Sequence[float], size: tuple[int, int]) -> Box:
    width, height = max(size[0], 1), max(size[1], 1)
    if len(values) == 4:
        x, y, w, h = values[0] * width, values[1] * height, values[2] * width, values[3] * height
        return Box(label, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
    xs, ys = np.array(values[::2]) * width, np.array(values[1::2]) * height
    polygon = [np.stack([xs, ys], 1).ravel()]
    area = abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1)) / 2
    return Box(label, masks.bounds(polygon), area=float(area), mask=polygon)


def _names(project: Project, texts: Texts) -> dict[int, str]:
    if isinstance(project.names, Path):
        lines = texts.text(project.names).strip().splitlines()
        return dict(enumerate(filter(None, map(class_name, lines))))
    if project.names is not None:
        return project.names
    kinds = {
        kind
        for split in project.sources
        for label in filter(None, _label_files(project, split, texts).values())
        for _, kind, _ in _rows(label, project.keypoints, texts)
    }
    return {kind: str(kind) for kind in sorted(kinds)}


def read(project: Project, split: str, texts: Texts) -> Boxes:
    names = _names(project, texts)
    indices = {kind: index for index, kind in enumerate(names)}
    labelled = _label_files(project, split, texts)
    images = []
    for image, label in progress(labelled.items(), "reading annotations", len(labelled)):
        size, boxes = shown_size(str(image)), []
        for number, kind, values in _rows(label, project.keypoints, texts) if label else []:
            if kind not in indices:
                raise SelfsupError(
                    f"{label}, line {number}: class {kind} has no name; the set names "
                    f"{len(names)} classes, counted from 0. Add it to the names or fix the line."
                )
            boxes.append(_box(indices[kind], values, size))
        images.append(LabelledImage.of(str(image), image.stem, size, boxes))
    notes = []
    if bare := sum(label is None for label in labelled.values()):
        notes.append(f"{bare} images have no label file and count as having no objects.")
    if split == "train" and (left := _unlisted(project, labelled, texts)):
        notes.append(f"{left} labelled images are in no list file, and are not used.")
    spelled = list(names.values())
    return Boxes(
        with_ids_from_names(images),
        classes=tuple(n if spelled.count(n) == 1 else f"{n}#{k}" for k, n in names.items()),
        category_ids=tuple(names),
        format="yolo",
        notes=tuple(notes),
    )
