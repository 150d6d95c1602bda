"""Reading the text labels of a YOLO set."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from selfsup.console import progress
from selfsup.data.names import IMAGE_SUFFIXES, is_image_name
from selfsup.data.readers import files
from selfsup.data.readers.boxes.collected import outlined
from selfsup.data.readers.boxes.files import PREDICTIONS, Recognised, shown_size
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box, Boxes, LabelledImage, with_ids_from_names
from selfsup.errors import SelfsupError


def label_folder(folder: Path) -> Path:
    """`folder` with its last `images` turned into `labels`, if that exists."""
    for place in (folder, *folder.parents):
        if place.name.lower() == "images" and (labels := files.subfolder(place.parent, "labels")):
            return labels / folder.relative_to(place)
    return folder


@dataclass
class YoloSet:
    """`sources` are the folders or list files of images, by split. `names` are by class number."""

    root: Path
    sources: dict[str, list[Path]]
    texts: Texts
    names: dict[int, str] | None
    keypoints: bool = False
    pages: str | None = None
    notes: list[str] = field(default_factory=list)

    def recognised(self) -> Recognised:
        return Recognised("yolo", self.sources, self._read, self.notes)

    @cached_property
    def _splits(self) -> dict[str, dict[Path, Path | None]]:
        """For each split, the label file of each image, or None."""
        splits: dict[str, dict[Path, Path | None]] = {split: {} for split in self.sources}
        for split, sources in self.sources.items():
            for source in sources:
                for image, label in _label_files(self._images(source)).items():
                    if label or not _is_prediction(image, source):
                        splits[split][image] = label
        # A folder may hold the images of other splits too.
        taken = {"all": [image for split in splits if split != "all" for image in splits[split]]}
        if "val" in splits and any(map(Path.is_file, self.sources.get("test", ()))):
            taken["train"] = list(splits["test"])  # without val, test validates and is taken out
        for split in taken.keys() & splits.keys():
            for image in taken[split]:
                splits[split].pop(image, None)
        return splits

    def _images(self, source: Path) -> list[Path]:
        if source.is_dir():
            return files.files_in(source, *IMAGE_SUFFIXES, deep=True)
        if is_image_name(source.name):
            return [source]
        homes = [source.parent, self.root, self.root / "images"]
        lines = (line for _, line in self.texts.lines(source))
        return [files.locate(line, homes) or source.parent / line for line in lines]

    @cached_property
    def _classes(self) -> dict[int, str]:
        """Without names, the numbers that occur."""
        if self.names is not None:
            return self.names
        labels = (label for own in self._splits.values() for label in own.values() if label)
        kinds = {kind for label in labels for _, kind, _ in self._rows(label)}
        return {kind: str(kind) for kind in sorted(kinds)}

    def _rows(self, label: Path) -> list[tuple[int, int, list[float]]]:
        """(line number, class, coordinates) for each line."""
        rows = []
        for number, line in self.texts.lines(label):
            if not (words := line.split("#")[0].split()):
                continue
            try:
                # Decimal commas come from tools that follow the locale; values never reach 1,000.
                kind, *values = (float(word.rstrip(",").replace(",", ".")) for word in words)
            except ValueError:
                kind, values = -1.0, []
            if self.keypoints or len(values) == 5:  # a fifth value is a confidence
                values = values[:4]
            if len(values) < 4 or len(values) % 2 or not (kind.is_integer() and kind >= 0):
                raise SelfsupError(
                    f"{label}, line {number}: expected 'class x y width height' or a class and a "
                    f"polygon, but got '{line[:60]}'."
                )
            if not all(abs(value) <= 1.5 for value in values):
                raise SelfsupError(
                    f"{label}, line {number}: coordinates must lie between 0 and 1, but got "
                    f"'{line[:60]}'. Divide them by the image's width and height."
                )
            rows.append((number, int(kind), values))
        return rows

    def _read(self, split: str) -> Boxes:
        names, labelled = self._classes, self._splits[split]
        indices = {kind: index for index, kind in enumerate(names)}
        images = []
        for image, label in progress(labelled.items(), "reading annotations", len(labelled)):
            if not image.is_file():
                where = " or ".join(map(str, self.sources[split]))
                raise SelfsupError(f"{where} names {image}, which does not exist. Fix the line.")
            size, boxes = shown_size(str(image)), []
            for number, kind, values in self._rows(label) if label else []:
                if kind not in indices:
                    raise SelfsupError(
                        f"{label}, line {number}: class {kind} has no name; the set names "
                        f"{len(names)} classes, counted from 0. Name it or fix the line."
                    )
                boxes.append(_box(indices[kind], values, size))
            own = LabelledImage.of(str(image), image.stem, size, boxes)
            images.append(own if label else replace(own, has_file=False))
        notes = [] if self.names else ["The classes are numbers. Name them in a classes.txt."]
        if split == "train" and (left := self._unlisted()):
            notes.append(f"{left} labelled images are in no list file, and are not used.")
        spelled = list(names.values())
        return Boxes(
            with_ids_from_names(images),
            classes=tuple(n if spelled.count(n) == 1 else f"{n}#{k}" for k, n in names.items()),
            category_ids=tuple(names),
            format="yolo",
            pages=self.pages,
            notes=tuple(notes),
        )

    def _unlisted(self) -> int:
        """How many labelled images lie beside the training images, and are in no split."""
        homes = {image.parent for image in self._splits["train"]}
        beside = {image for home in homes for image in files.files_in(home, *IMAGE_SUFFIXES)}
        return sum(map(bool, _label_files(beside.difference(*self._splits.values())).values()))


def _label_files(images: Iterable[Path]) -> dict[Path, Path | None]:
    """The label file of each image: under `labels`, or else beside it."""
    found, labels_of = {}, cache(label_folder)
    for image in images:
        homes = labels_of(image.parent), image.parent
        places = (home / f"{image.stem}.{ending}" for ending in ("txt", "TXT") for home in homes)
        found[image] = next(filter(Path.is_file, places), None)
    return found


def _is_prediction(image: Path, source: Path) -> bool:
    """Whether `image` lies in the output of `selfsup predict`, in a folder inside `source`."""
    inside = (folder for folder in image.parents if source in folder.parents)
    return any((folder / PREDICTIONS).is_file() for folder in inside)


def _box(label: int, values: Sequence[float], size: tuple[int, int]) -> Box:
    width, height = max(size[0], 1), max(size[1], 1)
    if len(values) > 4:
        return outlined(label, [np.reshape(values, (-1, 2)) * (width, height)], size)
    x, y, w, h = values[0] * width, values[1] * height, values[2] * width, values[3] * height
    return Box(label, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
