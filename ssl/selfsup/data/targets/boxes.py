"""The objects in each image, the same whichever format they came from."""

from __future__ import annotations

import hashlib
import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from selfsup.console import warn_once
from selfsup.errors import NoTargets, SelfsupError

BACKGROUND, VOID = -1, -2  # labels of shapes that are drawn in a mask, and are no objects


class Box(NamedTuple):
    """One object as a reader found it. `mask` is COCO polygons or a COCO run-length code."""

    label: int
    corners: tuple[float, float, float, float]
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    mask: Any = None


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """An image and its objects.

    Attributes:
        size: (width, height) that the coordinates refer to; (0, 0) when it cannot be known.
        boxes: (K, 4) x1, y1, x2, y2 in pixels, as the file has them: they may overhang the image.
        labels: (K,) indices into the set's classes.
        layers: The shapes of its mask from the bottom up, if the format gives them an order.
        has_file: False for an image of a split that has no annotation file.
        dropped: How many degenerate boxes were left out.
        group: Equal for images that stay on one side of a hold-out.
    """

    path: str
    image_id: int | str
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    areas: np.ndarray
    masks: tuple[Any, ...]
    dropped: int = 0
    group: int | None = None
    has_file: bool = True
    layers: tuple[Box, ...] = ()

    @classmethod
    def of(
        cls, path: str, image_id: int | str, size: tuple[int, int], found: Sequence[Box]
    ) -> LabelledImage:
        width, height = size if min(size) > 0 else (math.inf, math.inf)
        kept, areas = [], []
        for box in found:
            x1, y1, x2, y2 = box.corners
            visible = min(x2, width) > max(x1, 0) and min(y2, height) > max(y1, 0)
            if visible and math.isfinite(x1 + y1 + x2 + y2):
                kept.append(box)
                areas.append((x2 - x1) * (y2 - y1) if box.area is None else box.area)
        return cls(
            path,
            image_id,
            size,
            boxes=np.array([box.corners for box in kept], np.float64).reshape(-1, 4),
            labels=np.array([box.label for box in kept], np.int64),
            crowd=np.array([box.crowd for box in kept], bool),
            difficult=np.array([box.difficult for box in kept], bool),
            areas=np.array(areas, np.float64),
            masks=tuple(box.mask for box in kept),
            dropped=len(found) - len(kept),
        )

    @property
    def counted(self) -> np.ndarray:
        """Which boxes a detector has to find."""
        return ~(self.crowd | self.difficult)

    def drawing(self) -> Sequence[Box]:
        """Its `layers`, or else its objects with the small ones on top. A crowd is one of them."""
        rows = np.argsort(-self.areas, kind="stable").tolist()
        return self.layers or [Box(self.labels[r], self.boxes[r], mask=self.masks[r]) for r in rows]

    def size_problem(self, shown: tuple[int, int]) -> str | None:
        """A message if the annotated size is not the `shown` one, which would misplace boxes."""
        if shown == self.size or min(*shown, *self.size) == 0:
            return None
        remedy = "Correct the annotation, or restore the image that was labelled."
        if shown == self.size[::-1]:
            remedy = (
                "Boxes must refer to the picture with its EXIF rotation applied: label it that "
                "way, or remove the orientation tag."
            )
        return (
            f"{self.path} is annotated as {self.size[0]}x{self.size[1]} but shows as "
            f"{shown[0]}x{shown[1]}. {remedy}"
        )


@dataclass(frozen=True, eq=False)
class Boxes:
    """The objects of some images.

    Attributes:
        category_ids: The file's own ids of `classes`.
        name: The set and its split, for messages.
        unlabelled: The paths of images that lie among these but have no annotation yet.
        drawn_classes: Classes that only `layers` have. Their labels follow those of `classes`.
        pages: What the pages of its files are, as in `data.pages`.
        missing_share: The share of the split's own images that have no annotation file.
    """

    images: Sequence[LabelledImage]
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    format: str = "coco"
    name: str = ""
    notes: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()
    missing_share: float = 0.0
    drawn_classes: tuple[str, ...] = ()
    pages: str | None = None

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def paths(self) -> list[str]:
        return [image.path for image in self.images]

    @cached_property
    def image_ids(self) -> list[int | str]:
        return [image.image_id for image in self.images]

    @property
    def dropped(self) -> int:
        return sum(image.dropped for image in self.images)

    @property
    def has_masks(self) -> bool:
        return any(shape.mask is not None for image in self.images for shape in image.drawing())

    def subset(self, indices: Iterable[int]) -> Boxes:
        return replace(self, images=[self.images[i] for i in indices])

    def has_objects(self) -> np.ndarray:
        """Which images have a box that a detector has to find."""
        return np.array([image.counted.any() for image in self.images], bool)

    def class_counts(self) -> np.ndarray:
        """Boxes of each class that a detector has to find."""
        labels = [np.zeros(0, np.int64)] + [image.labels[image.counted] for image in self.images]
        return np.bincount(np.concatenate(labels), minlength=len(self.classes))

    def digest(self) -> str:
        """Changes with the images' names and their annotations."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for image in self.images:
            digest.update(os.fsencode(os.path.basename(image.path)))
            for values in (image.boxes, image.labels, image.crowd, image.difficult, image.areas):
                digest.update(values.tobytes())
        return digest.hexdigest()[:16]

    def require_boxes(self, purpose: str) -> None:
        if not self.class_counts().any():
            crowd = sum(int(image.crowd.sum()) for image in self.images)
            difficult = sum(int(image.difficult.sum()) for image in self.images)
            raise SelfsupError(
                f"{self.name} has no box to {purpose}: {len(self)} images, 0 ordinary boxes, "
                f"{crowd} crowd, {difficult} difficult and {self.dropped} degenerate. "
                "Label some objects, or check the iscrowd and difficult flags."
            )


def require_polygons(images: Sequence[LabelledImage], name: str) -> None:
    """Refuse a set in which no object has a polygon, and warn if only some have none."""
    bare = [shape.mask is None for image in images for shape in image.drawing()]
    if bare and all(bare):
        raise NoTargets(
            f"{name} has boxes but no polygons. Label polygons, or train a detector such as fcos."
        )
    if any(bare):
        warn_once(f"{sum(bare):,} objects have no polygon, so their whole box is taken as one.")


def class_name(written: str) -> str:
    """Normalise whitespace, control characters and accents, since classes are matched by name."""
    visible = (" " if unicodedata.category(c) == "Cc" else c for c in written)
    return unicodedata.normalize("NFC", " ".join("".join(visible).split()))


def with_ids_from_names(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Turn the stems in `image_id` into ids: numbers where they are, and paths if they clash."""
    stems = [os.path.basename(str(image.image_id)) for image in images]
    ids: list[int | str] = [int(stem) if stem.isdecimal() else stem for stem in stems]
    if len(set(ids)) < len(ids):
        root = os.path.commonpath([os.path.dirname(image.path) for image in images])
        ids = [os.path.relpath(image.path, root) for image in images]
    return [replace(image, image_id=name) for image, name in zip(images, ids)]
