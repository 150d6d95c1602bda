"""Files that are several images: the frames of a stack, and the tiles of a scene."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib

import numpy as np

from selfsup.data.fingerprints import Fingerprint, digest
from selfsup.data.geometry import tile_span
from selfsup.data.images import ImageSet, unnamed
from selfsup.data.pixels.decode import UnreadableImage, opened, read_bands
from selfsup.data.pixels.levels import to_picture
from selfsup.data.pixels.raster import WHOLE, Bands, Box
from selfsup.data.threads import for_each_image
from selfsup.errors import SelfsupError

_SAMPLE = 256
_SMALLEST_TILE, _MOST_PARTS = 8, 100_000_000
_LARGEST_SCENE = 2**26  # pixels. A larger file is never decoded whole.
_ONE_IMAGE = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def in_parts(
    images: ImageSet, tile: int | None, notes: list[str], pages: str | None = None
) -> ImageSet:
    """Every frame of each file, cut into tiles if `tile` is given. `pages` is `data.pages`."""
    images = images.with_pages(pages)
    if tile is not None and (type(tile) is not int or tile < _SMALLEST_TILE):
        raise SelfsupError(f"data.tile must be {_SMALLEST_TILE} pixels or more, not {tile!r}.")
    if not len(images) or (tile is None and not find_stack(images, pages)):
        return images
    shapes = np.zeros((len(images), 5), np.int64)
    headers = for_each_image(lambda i: _shape(images, i, pages), len(images), "Reading headers", 1)
    for index, shape in enumerate(headers):
        shapes[index] = (1, 0, 0, 0, 0) if isinstance(shape, UnreadableImage) else shape
    if shapes[:, 4].any():
        notes.append(
            f"Some files, such as {images.path(int(shapes[:, 4].argmax()))}, hold several series "
            "or pages. Only the first is read."
        )
    parts = PartSet(images, shapes[:, :4], tile, pages)
    if len(parts) == len(images):
        return images
    what = "frames" if tile is None else f"tiles of up to {tile} px"
    notes.append(
        f"{len(images):,} files give {len(parts):,} {what}, which stay together in a split."
    )
    return parts


def find_stack(images: ImageSet, pages: str | None, others: bool = True) -> str | None:
    """A file of a sample that holds several frames, or any `others` that are not read."""
    for index in images.sample_indices(_SAMPLE):
        if not (path := images.path(index)).lower().endswith(_ONE_IMAGE):
            with contextlib.suppress(UnreadableImage):
                if (source := images.source(index)) is not None:
                    with opened(source, path) as raster:
                        if raster.count(pages) > 1 or (others and raster.others):
                            return path
    return None


def _shape(images: ImageSet, index: int, pages: str | None) -> tuple[int, int, int, int, int]:
    """Frames, height, width, whether a tile can be read alone, and the images left unread."""
    if (source := images.source(index)) is None:
        return 1, *images.size(index)[::-1], False, 0
    with opened(source, images.path(index)) as raster:
        alone = raster.in_parts and raster.orientation == 1
        return raster.count(pages), *raster.size[::-1], alone, raster.others


class PartSet(ImageSet):
    """Each part has its file's label and group. Tiles overlap just enough to cover the image."""

    def __init__(
        self, files: ImageSet, shapes: np.ndarray, tile: int | None, pages: str | None = None
    ) -> None:
        self._files, self._shapes, self._tile, self._pages = files, shapes, tile, pages
        self._grids = np.maximum(1, -(-shapes[:, 1:3] // (tile or 2**62)))
        counts = shapes[:, 0] * self._grids.prod(axis=1)
        if (total := counts.sum(dtype=float)) > _MOST_PARTS:
            raise SelfsupError(
                f"The files give {total:,.0f} frames or tiles, and the limit is {_MOST_PARTS:,}. "
                "Set a larger data.tile, or use fewer files."
            )
        self._starts = np.cumsum([0, *counts])
        owners = np.repeat(np.arange(len(files)), counts)
        self.targets, self.max_pixels = files.subset(owners).targets, files.max_pixels
        self.groups = unnamed(owners) if files.groups is None else np.asarray(files.groups)[owners]
        self._last: tuple[tuple[int, int], Bands] | None = None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _find(self, index: int) -> tuple[int, int, Box]:
        """The file, the frame and the box."""
        index = range(len(self))[index]
        file = int(self._starts.searchsorted(index, side="right")) - 1
        frames, *sides, _ = self._shapes[file].tolist()
        grid = self._grids[file].tolist()
        frame, *places = map(int, np.unravel_index(index - self._starts[file], (frames, *grid)))
        if self._tile is None or grid == [1, 1]:
            return file, frame, WHOLE
        rows, columns = (tile_span(side, self._tile, n) for side, n in zip(sides, places))
        return file, frame, (rows, columns)

    def frames(self) -> list[tuple[int, int]]:
        """Without tiles: each part's frame, and how many its file has."""
        return [(n, count) for count in self._shapes[:, 0].tolist() for n in range(count)]

    def path(self, index: int) -> str:
        file, frame, box = self._find(index)
        place = [f"frame={frame}"] if self._shapes[file, 0] > 1 else []
        place += [] if box == WHOLE else [f"x={box[1].start}", f"y={box[0].start}"]
        return self._files.path(file) + ("#" + "&".join(place) if place else "")

    def size(self, index: int) -> tuple[int, int]:
        file, _, box = self._find(index)
        height, width = self._shapes[file, 1:3].tolist()
        if not height:
            return self._files.size(file)  # raises the file's own error
        return len(range(width)[box[1]]), len(range(height)[box[0]])

    def is_plain(self, index: int) -> bool:
        return not self._pages and self._files.is_plain(self._find(index)[0])

    def bands(self, index: int) -> Bands:
        file, frame, box = self._find(index)
        if box == WHOLE or self._shapes[file, 3]:
            return dataclasses.replace(self._read(file, frame, box), may_be_blank=True)
        last = self._last  # caches and packs read tiles in order, so each file is decoded once
        if last is None or last[0] != (file, frame):
            last = self._last = (file, frame), self._read(file, frame, WHOLE)
        return dataclasses.replace(last[1], values=last[1].values[box].copy(), may_be_blank=True)

    def _read(self, file: int, frame: int, box: Box) -> Bands:
        if (source := self._files.source(file)) is None:
            return self._files.bands(file)
        # A file that is decoded whole is not kept open: it would hold on to its pixels.
        chosen = frame if self._shapes[file, 0] > 1 or self._shapes[file, 3] else None
        name = self._files.path(file)
        return read_bands(
            source, self.max_pixels, name=name, frame=chosen, box=box, pages=self._pages
        )

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        return to_picture(self.bands(index))

    def scenes(self, indices: np.ndarray) -> tuple[ImageSet, np.ndarray]:
        """The whole images that these parts were cut from, and which parts have one."""
        files = self._starts.searchsorted(indices, side="right") - 1
        frames, heights, widths, _ = self._shapes[files].T
        has_scene = (frames == 1) & (heights * widths <= _LARGEST_SCENE)
        return self._files.subset(files[has_scene]), has_scene

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        files = np.unique(self._starts.searchsorted(indices, side="right") - 1)
        found = self._files.fingerprint(files)
        order = hashlib.sha256(indices.tobytes() + self._shapes.tobytes()).hexdigest()
        return found and Fingerprint(digest([found.which, self._tile, order]), found.state)
