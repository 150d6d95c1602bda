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
from selfsup.data.targets.boxes import Box, Boxes, LabelledImage, class_name, with_ids_from_names
from selfsup.errors import SelfsupError


@dataclass
class _Picture:
    size: tuple[int, int]
    group: int | None
    boxes: list[Box] = field(default_factory=list)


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
        self.notes += [f"{n:,} {kind} shape(s) are not used." for kind, n in self.skipped.items()]
        classes = tuple(self.sort(self._labels))
        order = np.array([classes.index(name) for name in self._labels], np.int64)
        known = {path for pictures in self._pictures.values() for path, _ in pictures}
        sets = {}
        for split, pictures in self._pictures.items():
            images = []
            for (path, name), own in pictures.items():
                image = LabelledImage.of(path, name, own.size, own.boxes)
                images.append(replace(image, labels=order[image.labels], group=own.group))
            homes = sorted({os.path.dirname(path) for path, _ in pictures})
            beside = (str(p) for home in homes for p in files.files_in(Path(home), *IMAGE_SUFFIXES))
            bare = tuple(path for path in self.candidates.get(split, beside) if path not in known)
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
