"""ImageSet: pictures by index, wherever they are kept."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence

import numpy as np

from selfsup.data.fingerprints import Fingerprint, digest, file_state
from selfsup.data.names import NameTable
from selfsup.data.pixels.decode import (
    MAX_PIXELS,
    Source,
    UnreadableImage,
    blamed_on,
    decode,
    image_size,
    is_plain,
    read_bands,
    read_file,
)
from selfsup.data.pixels.levels import to_levels, to_picture
from selfsup.data.pixels.raster import BANDS, Bands
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.labels import Labels
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, WINDOW, PixelFormat

Indices = Sequence[int] | np.ndarray
Targets = Labels | Boxes | Masks
Origin = tuple["ImageSet", np.ndarray, np.ndarray]


class ImageSet:
    """Images with labels, boxes, masks or nothing.

    A subclass gives `__len__`, and `load` or `encoded`.

    Attributes:
        targets: What is known about each image.
        groups: (N,) integers, equal for images that belong together (one patient, site or
            video) and so stay on one side of a hold-out; or None. Those of 0 or more
            name the same group in every set.
        pixels: The format of what `load` gives.
        stored_keys: For a pack, the `identity.image_keys` of the images that it was made from.
    """

    targets: Targets | None = None
    groups: np.ndarray | None = None
    max_pixels: int = MAX_PIXELS
    pixels: PixelFormat = RGB
    stored_keys: np.ndarray | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def classes(self) -> tuple[str, ...]:
        return () if self.targets is None else self.targets.classes

    @property
    def labels(self) -> np.ndarray | None:
        """The values of `Labels`, or None for other targets."""
        return self.targets.values if isinstance(self.targets, Labels) else None

    @property
    def boxes(self) -> Boxes:
        assert isinstance(self.targets, Boxes)
        return self.targets

    @property
    def masks(self) -> Masks:
        assert isinstance(self.targets, Masks)
        return self.targets

    def paths(self) -> list[str]:
        return list(map(self.path, range(len(self))))

    def path(self, index: int) -> str:
        """The name of this image in messages and outputs."""
        return f"{type(self).__name__}[{index}]"

    def encoded(self, index: int) -> bytes | None:
        """The image file's bytes, or None when the pixels are already decoded."""
        return None

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        """(H, W, channels) levels. It may be shrunk, down to a shorter side of `min_side`."""
        data = self.encoded(index)
        if data is None:
            raise SelfsupError(f"{type(self).__name__} must define `load` or `encoded`.")
        return decode(data, min_side, self.max_pixels, name=self.path(index))

    def source(self, index: int) -> Source | None:
        """The image's file or its bytes. None if a subclass overrides `load` to decode it."""
        return self.encoded(index) if type(self).load is ImageSet.load else None

    def bands(self, index: int) -> Bands:
        """The image's values as they are stored, with all their bands."""
        source = self.source(index)
        if source is None:
            return Bands(np.atleast_3d(self.load(index)))
        return read_bands(source, self.max_pixels, name=self.path(index))

    def is_plain(self, index: int) -> bool:
        """Whether the image is known to be an 8-bit picture, without decoding it."""
        source = self.source(index)
        return self._first_is_plain if source is None else is_plain(source, self.path(index))

    @functools.cached_property
    def _first_is_plain(self) -> bool:
        first = self.bands(0).values
        return first.dtype == np.uint8 and first.shape[2] in (1, 3)

    def in_format(self, pixels: PixelFormat | None) -> ImageSet:
        """The same images, which `load` converts to the levels of this format."""
        return self if pixels in (None, self.pixels) else _Formatted(self, pixels or RGB)

    def with_pages(self, pages: str | None) -> ImageSet:
        """The same images, with all pages of a file as its bands if `pages` says so."""
        return _Stacked(self) if pages == BANDS else self

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        """These images as one (N, H, W, channels) array, if one copy from memory gives that."""
        return None

    def size(self, index: int) -> tuple[int, int]:
        """(width, height), without decoding where possible."""
        data = self.encoded(index)
        if data is not None:
            return image_size(data, name=self.path(index))
        height, width = self.load(index).shape[:2]
        return width, height

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        """The cache's key for these images. None keeps them out of the cache."""
        return None

    def origins(self, indices: np.ndarray) -> list[Origin]:
        """Each set that reads some of these images, their places in `indices`, and its indices."""
        return [(self, np.arange(len(indices)), indices)]

    def subset(self, indices: Indices) -> ImageSet:
        return Subset(self, np.asarray(indices, dtype=np.int64))

    def annotated(self) -> ImageSet:
        """The images that have a target."""
        if isinstance(self.targets, Masks):
            return self.subset(np.flatnonzero([own is not None for own in self.targets.sources]))
        return self if self.targets is not None else self.subset([])

    def unannotated(self) -> ImageSet:
        """The images that have no target yet. One that is annotated as empty is not among them."""
        if isinstance(self.targets, Boxes):
            files = FileSet(self.targets.unlabelled, max_pixels=self.max_pixels)
            return files.with_pages(self.targets.pages).in_format(self.pixels)
        if isinstance(self.targets, Masks):
            bare = np.flatnonzero([own is None for own in self.targets.sources])
            return self.subset(bare).with_targets(None)
        return self if self.targets is None else self.subset([]).with_targets(None)

    def digest(self) -> str:
        """Changes with the images' names and their targets."""
        if isinstance(self.targets, Boxes | Masks):
            return self.targets.digest()
        names = map(os.path.basename, self.paths())
        return digest([self.classes, np.asarray(self.labels).tobytes(), *names])

    def with_targets(self, targets: Targets | None) -> ImageSet:
        view = Subset(self, np.arange(len(self)))
        view.targets = targets
        return view

    def relabelled(self, labels: np.ndarray | None, classes: Sequence[str] = ()) -> ImageSet:
        """The same images under other labels, or none."""
        return self.with_targets(Labels.of(labels, classes))

    def grouped(self, groups: np.ndarray | None) -> ImageSet:
        """The same images in these groups."""
        view = Subset(self, np.arange(len(self)))
        view.groups = groups
        return view

    def sample_indices(self, count: int) -> list[int]:
        """The indices of up to `count` random images, which are the same at every call."""
        return np.random.default_rng(0).choice(len(self), min(count, len(self)), False).tolist()

    def sample_sizes(self, count: int = 64) -> np.ndarray:
        """(width, height) rows for the readable images of a fixed sample."""
        chosen = self.sample_indices(count)
        sizes, failure = [], None
        for index in chosen:
            try:
                sizes.append(self.size(index))
            except UnreadableImage as error:
                failure = failure or error
        if failure and not sizes:
            raise SelfsupError(f"None of {len(chosen)} sampled images is readable. {failure}")
        return np.array(sizes, dtype=np.int64).reshape(-1, 2)

    def typical_side(self) -> int:
        """The median shorter side of a sample."""
        return int(np.median(self.sample_sizes().min(axis=1)))


class _Delegating(ImageSet):
    """Images that are read by other sets. A subclass says by which in `_find`."""

    def _find(self, index: int) -> tuple[ImageSet, int]:
        """The set that holds this image, and its index there."""
        raise NotImplementedError

    def path(self, index: int) -> str:
        images, own = self._find(index)
        return images.path(own)

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        images, own = self._find(index)
        return images.load(own, min_side)

    def source(self, index: int) -> Source | None:
        images, own = self._find(index)
        return images.source(own)

    def bands(self, index: int) -> Bands:
        images, own = self._find(index)
        return images.bands(own)

    def is_plain(self, index: int) -> bool:
        images, own = self._find(index)
        return images.is_plain(own)

    def size(self, index: int) -> tuple[int, int]:
        images, own = self._find(index)
        return images.size(own)


class Wrapper(_Delegating):
    """The same images, with the same targets. A subclass loads them in another way."""

    def __init__(self, images: ImageSet) -> None:
        self._images, self.pixels = images, images.pixels
        self.targets = images.targets
        self.groups, self.max_pixels = images.groups, images.max_pixels

    def __len__(self) -> int:
        return len(self._images)

    def _find(self, index: int) -> tuple[ImageSet, int]:
        return self._images, index

    def origins(self, indices: np.ndarray) -> list[Origin]:
        return self._images.origins(indices)


class _Formatted(Wrapper):
    def __init__(self, images: ImageSet, pixels: PixelFormat) -> None:
        super().__init__(images)
        self.pixels = pixels

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        bands = self.bands(index)
        with blamed_on(self.path(index)):
            return to_levels(bands, self.pixels)

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        found, pixels = self._images.fingerprint(indices), self.pixels
        scale = pixels.top, pixels.bands, pixels.limits.tolist(), pixels.value_range == WINDOW
        return found and Fingerprint(digest([found.which, *scale]), found.state)


class _Stacked(Wrapper):
    def source(self, index: int) -> None:
        return None

    def is_plain(self, index: int) -> bool:
        return False

    def bands(self, index: int) -> Bands:
        if (source := self._images.source(index)) is None:
            return self._images.bands(index)
        return read_bands(source, self.max_pixels, name=self.path(index), pages=BANDS)

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        return to_picture(self.bands(index))

    def origins(self, indices: np.ndarray) -> list[Origin]:
        return ImageSet.origins(self, indices)

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        found = self._images.fingerprint(indices)
        return found and Fingerprint(digest([found.which, BANDS]), found.state)


class Subset(_Delegating):
    """Some images of another set."""

    _whole: ImageSet
    _indices: np.ndarray

    def __init__(self, whole: ImageSet, indices: np.ndarray) -> None:
        self.max_pixels, self.pixels = whole.max_pixels, whole.pixels
        self.targets = None if whole.targets is None else whole.targets.subset(indices)
        self.groups = None if whole.groups is None else np.asarray(whole.groups)[indices]
        self._whole = whole._whole if isinstance(whole, Subset) else whole
        self._indices = whole._indices[indices] if isinstance(whole, Subset) else indices

    def __len__(self) -> int:
        return len(self._indices)

    def _find(self, index: int) -> tuple[ImageSet, int]:
        return self._whole, int(self._indices[index])

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        return self._whole.block(self._indices[indices])

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        return self._whole.fingerprint(self._indices[indices])

    def origins(self, indices: np.ndarray) -> list[Origin]:
        return self._whole.origins(self._indices[indices])


class Chain(_Delegating):
    """Several sets, one after the other, without labels. Only a named group spans two of them."""

    def __init__(self, parts: Sequence[ImageSet]) -> None:
        self._parts = list(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        self.max_pixels, self.pixels = parts[0].max_pixels, parts[0].pixels
        if any(part.groups is not None for part in parts):
            self.groups = np.concatenate(
                [_group_numbers(part, start) for start, part in zip(self._starts, parts)]
            )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _find(self, index: int) -> tuple[ImageSet, int]:
        index = range(len(self))[index]
        part = int(self._starts.searchsorted(index, side="right")) - 1
        return self._parts[part], index - int(self._starts[part])

    def _by_part(self, indices: np.ndarray) -> list[Origin]:
        """For each part in `indices`: the part, its places in `indices`, and its own indices."""
        owners = self._starts.searchsorted(indices, side="right") - 1
        runs = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
        parts = zip(self._parts, self._starts, runs)
        return [(part, run, indices[run] - start) for part, start, run in parts if len(run)]

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        whole = None
        for part, places, own in self._by_part(indices):
            block = part.block(own)
            if block is None or (whole is not None and block.shape[1:] != whole.shape[1:]):
                return None
            if len(block) == len(indices):
                return block
            if whole is None:
                whole = np.empty((len(indices), *block.shape[1:]), block.dtype)
            whole[places] = block
        return whole

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        prints = [part.fingerprint(own) for part, _, own in self._by_part(indices)]
        known = [found for found in prints if found is not None]
        if len(known) < len(prints):
            return None
        order = hashlib.sha256(indices.tobytes()).hexdigest()
        return Fingerprint(
            digest([order, *(found.which for found in known)]),
            digest(found.state for found in known),
        )

    def origins(self, indices: np.ndarray) -> list[Origin]:
        return [
            (origin, run[places], own)
            for part, run, inner in self._by_part(indices)
            for origin, places, own in part.origins(inner)
        ]


def unnamed(groups: np.ndarray) -> np.ndarray:
    """Groups that are only numbered by their place. Being negative, they match no other set's."""
    return groups - 2**31


def _group_numbers(images: ImageSet, first: int) -> np.ndarray:
    """The groups, those without a name numbered from `first`. Without any, each image is one."""
    if images.groups is None:
        return unnamed(first + np.arange(len(images)))
    groups = np.asarray(images.groups)
    return np.where(groups < 0, unnamed(first + np.unique(groups, return_inverse=True)[1]), groups)


class FileSet(ImageSet):
    """Image files, named relative to `root` or absolutely."""

    def __init__(
        self,
        names: Iterable[str | os.PathLike[str]] | NameTable,
        root: str | os.PathLike[str] = "",
        labels: np.ndarray | None = None,
        classes: Sequence[str] = (),
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self._names = names if isinstance(names, NameTable) else NameTable(map(os.fsdecode, names))
        self._shown = os.path.join(root, "") if os.fspath(root) not in ("", ".") else ""
        # Absolute, so that reading still works after the working directory changes.
        self._root = os.path.join(os.path.realpath(root), "")
        self.targets, self.max_pixels = Labels.of(labels, classes), max_pixels

    def __len__(self) -> int:
        return len(self._names)

    def _file(self, index: int) -> str:
        name = self._names[index]
        return name if name.startswith("/") else self._root + name

    def path(self, index: int) -> str:
        name = self._names[index]
        return name if name.startswith("/") else self._shown + name

    def source(self, index: int) -> Source | None:
        as_files = (type(self).load, type(self).encoded) == (FileSet.load, FileSet.encoded)
        return self._file(index) if as_files else super().source(index)

    def encoded(self, index: int) -> bytes:
        return read_file(self._file(index), self.max_pixels, self.path(index))

    def size(self, index: int) -> tuple[int, int]:
        return image_size(self._file(index), name=self.path(index))

    def fingerprint(self, indices: np.ndarray) -> Fingerprint:
        files = list(map(self._file, indices.tolist()))
        return Fingerprint(digest(files), digest(map(file_state, files)))


class ArraySet(ImageSet):
    """Images of one size in an array: (N, H, W) or (N, H, W, bands)."""

    def __init__(
        self,
        pixels: np.ndarray,
        labels: np.ndarray | None = None,
        classes: Sequence[str] = (),
        name: str = "array",
    ) -> None:
        if pixels.dtype.kind not in "uif" or pixels.ndim not in (3, 4):
            raise SelfsupError(
                f"Images must be numbers of shape (N, H, W) or (N, H, W, bands), but {name} is "
                f"{pixels.dtype} of shape {pixels.shape}."
            )
        self._pixels, self._name = pixels, name
        self.targets = Labels.of(labels, classes)

    def __len__(self) -> int:
        return len(self._pixels)

    def path(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        with blamed_on(self.path(index)):
            return to_picture(self.bands(index))

    def bands(self, index: int) -> Bands:
        return Bands(np.atleast_3d(self._pixels[index]).copy())

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        if self._pixels.dtype != np.uint8 or self._pixels.shape[3:] not in ((), (3,)):
            return None
        chosen = self._pixels[indices]
        return np.stack([chosen] * 3, axis=3) if chosen.ndim == 3 else np.ascontiguousarray(chosen)
