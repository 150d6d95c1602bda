"""Building a set from a format that names each object's class and has no list of them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from selfsup.data.names import IMAGE_SUFFIXES, class_order
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import Recognised, shown_size
from selfsup.data.targets import shapes
from selfsup.data.targets.boxes import (
    BACKGROUND,
    VOID,
    Box,
    Boxes,
    LabelledImage,
    class_name,
    with_ids_from_names,
)
from selfsup.errors import SelfsupError

RESERVED = {"_background_": BACKGROUND, "__ignore__": VOID}  # LabelMe's


@dataclass
class _Picture:
    size: tuple[int, int]
    group: int | None
    has_file: bool = True
    boxes: list[Box] = field(default_factory=list)
    layers: list[tuple[str, Box]] = field(default_factory=list)  # each with its class


class Collected:
    """The images of all splits. `collect` adds them, when the first split is asked for.

    Attributes:
        skipped: How many shapes of each kind are no objects.
        candidates: The images that could have had an annotation, by split. Without an entry,
            they are those in the folders of the annotated ones.
        sort: Puts the class names in order.
    """

    def __init__(self, format: str, collect: Callable[[Collected], None]) -> None:
        self.notes: list[str] = []
        self.skipped: Counter[str] = Counter()
        self.candidates: dict[str, list[str]] = {}
        self.sort: Callable[[Iterable[str]], Sequence[str]] = class_order
        self._format, self._collect = format, collect
        self._labels: dict[str, int] = {}
        self._pictures: dict[str, dict[tuple[str, str], _Picture]] = {}

    def recognised(self) -> Recognised:
        return Recognised(self._format, self, lambda split: self._sets[split])

    def label(self, name: str) -> int:
        return self._labels.setdefault(class_name(name), len(self._labels))

    def picture(
        self,
        split: str | None,
        path: str | Path,
        size: tuple[int, int],
        group: int | None = None,
        name: str = "",
    ) -> _Picture:
        """The image, to add boxes to. Its size and its id come from the file unless given."""
        pictures, path = self._pictures.setdefault(split or "all", {}), os.path.abspath(path)
        if (key := (path, name or Path(path).stem)) not in pictures:
            pictures[key] = _Picture(size if min(size) > 0 else shown_size(path), group)
        return pictures[key]

    @functools.cached_property
    def _sets(self) -> dict[str, Boxes]:
        self._collect(self)
        if "all" in self._pictures and len(self._pictures) > 1:
            self.notes.append("Images whose annotations name no split are trained on.")
            self._pictures.setdefault("train", {}).update(self._pictures.pop("all"))
        self.notes += [f"{n:,} {kind} shape(s) are no boxes." for kind, n in self.skipped.items()]
        classes = tuple(self.sort(self._labels))
        order = np.array([classes.index(name) for name in self._labels], np.int64)
        everything = [own for pictures in self._pictures.values() for own in pictures.values()]
        drawn = {name for own in everything for name, _ in own.layers} - {*classes, *RESERVED}
        numbers = {name: n for n, name in enumerate([*classes, *self.sort(drawn)])} | RESERVED
        known = {path for pictures in self._pictures.values() for path, _ in pictures}
        sets = {}
        for split, pictures in self._pictures.items():
            images = []
            for (path, name), own in pictures.items():
                image = LabelledImage.of(path, name, own.size, own.boxes)
                layers = tuple(box._replace(label=numbers[name]) for name, box in own.layers)
                image = replace(image, labels=order[image.labels], layers=layers)
                images.append(replace(image, group=own.group, has_file=own.has_file))
            homes = sorted({os.path.dirname(path) for path, _ in pictures})
            beside = (str(p) for home in homes for p in files.files_in(Path(home), *IMAGE_SUFFIXES))
            bare = tuple(path for path in self.candidates.get(split, beside) if path not in known)
            sets[split] = Boxes(
                with_ids_from_names(images),
                classes,
                category_ids=tuple(range(1, len(classes) + 1)),
                format=self._format,
                notes=tuple(self.notes),
                unlabelled=bare,
                drawn_classes=tuple(self.sort(drawn)),
            )
        return sets

    def __iter__(self) -> Iterator[str]:
        return iter(self._sets)


@contextlib.contextmanager
def written_by(tool: str, path: Path) -> Iterator[None]:
    """Turn the errors of reading a malformed file into one that names it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SelfsupError(f"{path} is not as {tool} writes it: {what}.") from None


def outlined(label: int, rings: list[np.ndarray], size: tuple[int, int]) -> Box:
    """An object from its polygons, each a row of x, y for each corner."""
    shape = shapes.parse([ring.ravel().tolist() for ring in rings], size)
    if not isinstance(shape, list):
        raise ValueError("a polygon needs three points")
    parts = [ring.reshape(-1, 2).T for ring in shape]
    area = sum(abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1)) / 2 for xs, ys in parts)
    return Box(label, shapes.bounds(shape), area=float(area), mask=shape)


def ellipse(centre: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    return centre + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def painted(label: int, patch: np.ndarray, left: int, top: int, size: tuple[int, int]) -> Box:
    """An object from a bitmap with its corner at (left, top), which may overhang the image."""
    patch = patch[max(-top, 0) : max(size[1] - top, 0), max(-left, 0) : max(size[0] - left, 0)]
    code = shapes.paste(patch, max(left, 0), max(top, 0), size)
    return Box(label, shapes.bounds(code), area=float(patch.sum()), mask=code)
