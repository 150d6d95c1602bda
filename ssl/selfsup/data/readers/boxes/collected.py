"""Building a set from a format that names each object's class and has no list of them."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from selfsup.data.names import IMAGE_SUFFIXES, class_order
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import Recognised, shown_size
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.boxes import (
    Box,
    Boxes,
    LabelledImage,
    class_name,
    with_ids_from_names,
)


@dataclass
class _Picture:
    size: tuple[int, int]
    group: int | None
    boxes: list[Box] = field(default_factory=list)


class Collected(Mapping[str, Callable[[], Boxes]]):
    """A reader for each split. `collect` fills all of them in, when the first is asked for."""

    def __init__(self, format: str, collect: Callable[[Collected], None]) -> None:
        self.notes: list[str] = []
        self.skipped: Counter[str] = Counter()  # shapes that are no objects, by kind
        self._format, self._collect = format, collect
        self._labels: dict[str, int] = {}
        self._pictures: dict[str, dict[str, _Picture]] = {}

    def recognised(self) -> Recognised:
        return Recognised(self._format, self)

    def label(self, name: str) -> int:
        return self._labels.setdefault(class_name(name), len(self._labels))

    def picture(
        self, split: str | None, path: str, size: tuple[int, int], group: int | None = None
    ) -> _Picture:
        """The image, to add boxes to. Its size is read from the file if it is not given."""
        pictures, path = self._pictures.setdefault(split or "all", {}), os.path.abspath(path)
        if path not in pictures:
            pictures[path] = _Picture(size if min(size) > 0 else shown_size(path), group)
        return pictures[path]

    @functools.cached_property
    def _sets(self) -> dict[str, Boxes]:
        self._collect(self)
        if "all" in self._pictures and len(self._pictures) > 1:
            self.notes.append("Images whose annotations name no split are trained on.")
            self._pictures.setdefault("train", {}).update(self._pictures.pop("all"))
        self.notes += [f"{n:,} {kind} shape(s) are not used." for kind, n in self.skipped.items()]
        classes = class_order(self._labels)
        order = np.array([classes.index(name) for name in self._labels], np.int64)
        known = {path for pictures in self._pictures.values() for path in pictures}
        sets = {}
        for split, pictures in self._pictures.items():
            images = []
            for path, own in pictures.items():
                image = LabelledImage.of(path, Path(path).stem, own.size, own.boxes)
                images.append(replace(image, labels=order[image.labels], group=own.group))
            homes = sorted(set(map(os.path.dirname, pictures)))
            beside = (str(p) for home in homes for p in files.files_in(Path(home), *IMAGE_SUFFIXES))
            bare = tuple(path for path in beside if path not in known)
            note = [f"{len(bare):,} images have no annotation and are left out of detection."]
            sets[split] = Boxes(
                with_ids_from_names(images),
                classes,
                category_ids=tuple(range(1, len(classes) + 1)),
                format=self._format,
                notes=(*self.notes, *(note if bare else ())),
                unlabelled=bare,
            )
        return sets

    def __getitem__(self, split: str) -> Callable[[], Boxes]:
        found = self._sets[split]
        return lambda: found

    def __iter__(self) -> Iterator[str]:
        return iter(self._sets)

    def __len__(self) -> int:
        return len(self._sets)


def outlined(label: int, rings: list[np.ndarray], size: tuple[int, int]) -> Box:
    """An object from its polygons, each a row of x, y for each corner."""
    shape = masks.parse([ring.ravel().tolist() for ring in rings], size)
    if not isinstance(shape, list):
        raise ValueError("a polygon needs three points")
    parts = [ring.reshape(-1, 2).T for ring in shape]
    area = sum(abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1)) / 2 for xs, ys in parts)
    return Box(label, masks.bounds(shape), area=float(area), mask=shape)


def ellipse(centre: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    return centre + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def locate(written: str, homes: list[Path]) -> str:
    """An image that an annotation names, maybe by its path on another machine."""
    places = (home / tail for tail in files.tails(written) for home in homes)
    return str(next((p for p in places if os.path.isfile(p)), homes[0] / written))
