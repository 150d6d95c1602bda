"""Images with a class for each pixel, the same whether files or polygons gave them."""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from selfsup.data.fingerprints import digest
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.pixels.decode import UnreadableImage, image_size
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes
from selfsup.data.targets.boxes import Boxes, LabelledImage
from selfsup.data.targets.legend import IGNORED, Legend
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import PixelFormat

_BATCH_PIXELS = 2**24
_VERIFIED = 100


@dataclass(frozen=True, eq=False)
class SegmentationSet:
    """One split of a segmentation set.

    Attributes:
        targets: For each image its mask file, or the objects that are drawn as its mask.
        unlabelled: The images that lie among these and have no mask.
    """

    paths: Sequence[str]
    targets: Sequence[str | LabelledImage]
    legend: Legend
    settings: DataSettings
    source: str = ""
    split: str = "all"
    notes: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()

    @classmethod
    def of_objects(cls, found: Boxes, settings: DataSettings) -> SegmentationSet:
        """Polygons, or boxes where there are none, on a background that is class 0."""
        classes = tuple(dict.fromkeys(("background", *found.classes)))
        codes = {0: 0} | {n + 1: classes.index(name) for n, name in enumerate(found.classes)}
        legend = Legend(classes, codes, origin=found.source)
        rest = found.source, found.split, found.notes, found.unlabelled
        return cls(found.paths, found.images, legend, settings, *rest)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.legend.classes

    @property
    def name(self) -> str:
        return self.source if self.split == "all" else f"{self.source} ({self.split})"

    @cached_property
    def images(self) -> ImageSet:
        return FileSet(self.paths, max_pixels=self.settings.max_pixels).in_format(
            self.settings.pixels
        )

    def subset(self, indices: Iterable[int], **changes: Any) -> SegmentationSet:
        rows = list(indices)
        paths, targets = [self.paths[row] for row in rows], [self.targets[row] for row in rows]
        return replace(self, paths=paths, targets=targets, **changes)

    def mask(self, index: int) -> np.ndarray:
        """(H, W) int16 class indices at the image's size, IGNORED where a pixel does not count."""
        target, size = self.targets[index], self.images.size(index)
        if isinstance(target, str):
            mask = self.legend.read(target, self.settings.max_pixels)
        else:
            mask = self._drawn(target, target.size if min(target.size) > 0 else size)
        self._compare_sizes(index, size, mask.shape[::-1])
        return mask

    def sizes(self) -> list[tuple[int, int]]:
        """Each image's (height, width) from its header, or (1, 1) if that cannot be read.

        A mask of another size is refused now, and not in the middle of a run.
        """
        sizes = [(1, 1)] * len(self)
        for index, target in enumerate(self.targets):
            with contextlib.suppress(UnreadableImage):  # reported where it is used
                width, height = size = self.images.size(index)
                if isinstance(target, str):
                    self._compare_sizes(index, size, image_size(target))
                sizes[index] = height, width
        return sizes

    def sample_masks(self, most: int) -> Iterator[np.ndarray]:
        """The readable ones of `most` evenly spaced masks."""
        for index in range(0, len(self), max(1, -(-len(self) // most))):
            with contextlib.suppress(UnreadableImage):
                yield self.mask(index)

    def verify(self) -> None:
        """Refuse masks of another size, and unknown values in a sample, before any long work."""
        self.sizes()
        for _ in self.sample_masks(_VERIFIED):
            pass

    def fitting_batch(self, most: int) -> int:
        """How many whole images to hold at once: up to `most`, and large ones singly."""
        return max(1, min(most, _BATCH_PIXELS // int(self.images.sample_sizes(16).prod(1).max())))

    def _compare_sizes(self, index: int, image: Sequence[int], mask: Sequence[int]) -> None:
        if tuple(image) != tuple(mask):
            target = self.targets[index]
            what = target if isinstance(target, str) else "its annotation"
            raise SelfsupError(
                f"{self.paths[index]} is {image[0]}x{image[1]}, but {what} is {mask[0]}x{mask[1]}. "
                "Masks are never stretched: save it at its image's size."
            )

    def _drawn(self, image: LabelledImage, size: tuple[int, int]) -> np.ndarray:
        """Small objects lie over large ones. A crowd has its class, as any other pixels do."""
        mask = np.zeros(size[::-1], np.int16)
        for row in np.argsort(-image.areas, kind="stable").tolist():
            inside = shapes.decode(shapes.to_rle(image.masks[row], image.boxes[row], size))
            mask[inside > 0] = self.legend.codes[int(image.labels[row]) + 1]
        return mask

    def for_model(self, classes: Sequence[str], pixels: PixelFormat) -> SegmentationSet:
        """With images in a model's format, and masks that index its classes."""
        return replace(self.in_classes(classes), settings=replace(self.settings, pixels=pixels))

    def in_classes(self, classes: Sequence[str]) -> SegmentationSet:
        """With masks that index a model's `classes`, matched by name or else by number."""
        places = {name: place for place, name in enumerate(classes)}
        if not set(self.classes) <= set(places):
            numbers = (str(n) for n in itertools.count() if n != self.settings.ignore_index)
            if not self.legend.named:
                places = dict(zip(numbers, range(len(classes))))
            elif all(map(str.isdecimal, classes)):
                places = {name: places.get(n, IGNORED) for name, n in zip(self.classes, numbers)}
        if unknown := [name for name in self.classes if places.get(name, IGNORED) == IGNORED]:
            raise SelfsupError(
                f"{self.name} has classes that the model lacks: {', '.join(unknown[:8])}. The "
                f"model has {', '.join(classes[:30])}. Name them alike in classes.txt."
            )
        moved = [*(places[name] for name in self.classes), IGNORED]
        codes = {value: moved[place] for value, place in self.legend.codes.items()}
        return replace(self, legend=replace(self.legend, classes=tuple(classes), codes=codes))

    def digest(self) -> str:
        """Changes with the images' names and their masks."""
        parts = (
            digest([os.path.basename(path), zlib.crc32(self.mask(row).tobytes())])
            for row, path in enumerate(self.paths)
        )
        return digest([self.classes, *parts])[:16]
