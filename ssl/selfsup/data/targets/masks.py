"""A class for each pixel of each image, from mask files or from polygons."""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from selfsup.data.fingerprints import digest
from selfsup.data.geometry import Size
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes
from selfsup.data.targets.boxes import Boxes, LabelledImage, require_polygons
from selfsup.data.targets.legend import IGNORED, Legend
from selfsup.data.targets.mask_files import Files, Stored, read_runs
from selfsup.errors import SelfsupError

_VERIFIED = 100


@dataclass(frozen=True, eq=False)
class Masks:
    """The masks of some `images`.

    Attributes:
        sources: For each image its mask file, the objects that are drawn as its mask, or None.
        name: The set and its split, for messages.
    """

    images: Sequence[Stored]
    sources: Sequence[Stored | LabelledImage | None]
    name: str = ""
    legend: Legend = field(default_factory=Legend)
    settings: DataSettings = field(default_factory=DataSettings)

    @classmethod
    def of_files(cls, images: Files, masks: Files, given: Iterable[Any]) -> Masks:
        """Each of `images` has the mask in the same row of `masks`, if that row is `given`."""
        rows = list(itertools.zip_longest(range(len(images)), given))
        sources = [Stored(masks, row) if is_given else None for row, is_given in rows]
        return cls([Stored(images, row) for row, _ in rows], sources)

    @classmethod
    def of_objects(cls, images: Files, boxes: Boxes, settings: DataSettings) -> Masks:
        """Polygons, or boxes where there are none, on a background that is class 0."""
        names = ("background", *boxes.classes, *boxes.drawn_classes)
        legend = Legend.of({**dict(enumerate(names)), IGNORED: None}, origin=boxes.name)
        stored = [Stored(images, row) for row in range(len(images))]
        return cls(stored, boxes.images, boxes.name, legend, settings)

    @property
    def paths(self) -> list[str]:
        return [image.path for image in self.images]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.legend.classes

    def subset(self, indices: np.ndarray) -> Masks:
        images, sources = ([own[row] for row in indices] for own in (self.images, self.sources))
        return replace(self, images=images, sources=sources)  # type: ignore[arg-type]

    def has_objects(self) -> np.ndarray:
        """Which images have something to find. Every mask file counts, unread."""
        drawn = (
            own.layers or own.counted.any() if isinstance(own, LabelledImage) else own
            for own in self.sources
        )
        return np.array(list(map(bool, drawn)), bool)

    def mask(self, index: int) -> np.ndarray:
        """(H, W) int16 class indices at the image's size, IGNORED where a pixel does not count."""
        source, size = self.sources[index], self.images[index].size
        assert source is not None
        if isinstance(source, LabelledImage):
            mask = self._drawn(source, source.size if min(source.size) > 0 else size)
        else:
            mask = self.legend.read(read_runs(source))
        self._compare_sizes(index, size, mask.shape[::-1])
        return mask

    def sizes(self) -> list[Size]:
        """Each image's size from its header, or (1, 1) if that cannot be read.

        A mask of another size is refused now, and not in the middle of a run.
        """
        sizes = [(1, 1)] * len(self.images)
        for index, source in enumerate(self.sources):
            with contextlib.suppress(UnreadableImage):  # reported where it is used
                width, height = size = self.images[index].size
                if isinstance(source, Stored) and not source.page:
                    self._compare_sizes(index, size, source.size)
                sizes[index] = height, width
        return sizes

    def sample(self, most: int) -> Iterator[np.ndarray]:
        """The readable ones of `most` evenly spaced masks."""
        for index in range(0, len(self.images), max(1, -(-len(self.images) // most))):
            with contextlib.suppress(UnreadableImage):
                yield self.mask(index)

    def verify(self) -> None:
        """Refuse masks of another size, and unknown values in a sample, before any long work."""
        self.sizes()
        for _ in self.sample(_VERIFIED):
            pass

    def require_polygons(self) -> None:
        """Refuse masks that would be drawn from boxes alone."""
        require_polygons([s for s in self.sources if isinstance(s, LabelledImage)], self.name)

    def _compare_sizes(self, index: int, image: Sequence[int], mask: Sequence[int]) -> None:
        if tuple(image) != tuple(mask):
            source = self.sources[index]
            what = source.path if isinstance(source, Stored) else "its annotation"
            raise SelfsupError(
                f"{self.images[index].path} is {image[0]}x{image[1]}, but {what} is "
                f"{mask[0]}x{mask[1]}. Masks are never stretched: save it at its image's size."
            )

    def _drawn(self, image: LabelledImage, size: tuple[int, int]) -> np.ndarray:
        layers = image.drawing()
        background, *classes = self.legend.look_up(np.array([0, *(x.label + 1 for x in layers)]))
        mask = np.full(size[::-1], max(background, IGNORED), np.int16)
        for layer, own in zip(layers, classes):
            mask[shapes.decode(shapes.to_rle(layer.mask, np.array(layer.corners), size)) > 0] = own
        return mask

    def in_classes(self, classes: Sequence[str]) -> Masks:
        """The same masks as indices into a model's `classes`, matched by name or else by number."""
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
                f"model has {', '.join(classes[:30])}. Use the same names in classes.txt."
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
