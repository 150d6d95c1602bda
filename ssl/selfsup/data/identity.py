"""Recognises images by their pixels, whatever their name, file format or container."""

from __future__ import annotations

import contextlib
import hashlib
import os
import weakref

import numpy as np

from selfsup.data.fingerprints import digest
from selfsup.data.images import ImageSet
from selfsup.data.parts import PartSet
from selfsup.data.pixels.decode import UnreadableImage, decode, read_file
from selfsup.data.pixels.levels import to_picture
from selfsup.data.pixels.picture import JPEG_START
from selfsup.data.pixels.raster import Bands
from selfsup.data.store.stored import remembered
from selfsup.data.threads import for_each_image, thread_count
from selfsup.errors import SelfsupError
from selfsup.storage.seen import KEY_BYTES, as_keys, contains

_BLANK = 1  # the bit of a key that marks an image of one colour
_FEW = 64  # so few images need neither threads nor an entry in the cache

_known: weakref.WeakKeyDictionary[ImageSet, np.ndarray] = weakref.WeakKeyDictionary()


def keys_of(*sets: ImageSet) -> np.ndarray:
    """The sorted keys of these images, of the scenes that they were cut from, and of groups."""
    parts = [image_keys(images) for images in sets]
    return as_keys(*parts, *(keys[keys >= 0] for each in sets for keys in _wider_keys(each)))


def among(images: ImageSet, keys: np.ndarray) -> np.ndarray:
    """Which of `images` have one of the sorted `keys`, or share a group with one that has."""
    if not len(keys):
        return np.zeros(len(images), bool)
    own = image_keys(images)
    found = contains(keys, own)
    if images.groups is not None and found.any():
        # A blank tile, or a title that many videos share, says nothing about the rest of a group.
        pairs = np.unique(np.stack([own[found], np.asarray(images.groups)[found]], 1), axis=0)
        _, first, groups = np.unique(pairs[:, 0], return_index=True, return_counts=True)
        telling = pairs[first[groups == 1]]
        found |= np.isin(images.groups, telling[~is_blank(telling[:, 0]), 1])
    for wider in _wider_keys(images):
        found |= contains(keys, wider)
    return found


def without(images: ImageSet, keys: np.ndarray) -> ImageSet:
    """The images that are not `among` the keys."""
    found = among(images, keys)
    return images.subset(np.flatnonzero(~found)) if found.any() else images


def image_keys(images: ImageSet) -> np.ndarray:
    """A key for each image, equal for equal pixels. Each is decoded once, and then cached."""
    keys = np.zeros(len(images), np.int64)
    for origin, places, indices in images.origins(np.arange(len(images))):
        if origin not in _known:
            stored = origin.stored_keys
            _known[origin] = np.full(len(origin), -1) if stored is None else stored
        known = _known[origin]
        if len(missing := as_keys(indices[known[indices] < 0])):
            known[missing] = _cached_keys(origin, missing)
        keys[places] = known[indices]
    return keys


def is_blank(keys: np.ndarray) -> np.ndarray:
    """Which keys are those of an image of one colour."""
    return keys & _BLANK > 0


def mixed(numbers: np.ndarray, seed: int) -> np.ndarray:
    """Keys in a random order that depends only on each number and the seed (SplitMix64)."""
    state = numbers.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(64 - 8 * KEY_BYTES)).astype(np.int64)


def _wider_keys(images: ImageSet) -> list[np.ndarray]:
    """For each image the key of its scene and that of its group's name, or -1 without one."""
    scenes = np.full(len(images), -1)
    for origin, places, indices in images.origins(np.arange(len(images))):
        if isinstance(origin, PartSet):
            files, has_scene = origin.scenes(indices)
            scenes[places[has_scene]] = image_keys(files)
    if images.groups is None:
        return [scenes]
    groups = np.asarray(images.groups)
    return [scenes, np.where(groups >= 0, mixed(groups, 0), -1)]


def _cached_keys(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    if len(indices) <= _FEW or (files := images.fingerprint(indices)) is None:
        return _read_keys(images, indices)
    entry = digest(["image keys 1", images.max_pixels, *files])
    return remembered(entry, lambda: {"keys": _read_keys(images, indices)})["keys"]


def _read_keys(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    def key(place: int) -> int:
        return _pixel_key(_values(images, int(indices[place])))

    if _is_augmented(images):
        whole = digest([len(images), np.asarray(images.labels).tobytes()])
        return np.array([_hashed(f"{whole}{images.path(i)}".encode()) for i in indices.tolist()])
    threads = 1
    with contextlib.suppress(SelfsupError):  # unreadable images are reported where they are used
        threads = thread_count(images.typical_side()) if len(indices) > _FEW else 1
    keys = np.zeros(len(indices), np.int64)
    for place, found in enumerate(for_each_image(key, len(keys), "Identifying images", threads)):
        if isinstance(found, UnreadableImage):
            found = _hashed(os.fsencode(os.path.realpath(images.path(int(indices[place])))))
        keys[place] = found
    return keys


def _values(images: ImageSet, index: int) -> Bands:
    """`images.bands`, except that a JPEG takes the faster decoder, which gives the same pixels."""
    name = images.path(index)
    if name.lower().endswith((".jpg", ".jpeg")) and (source := images.source(index)) is not None:
        data = source if isinstance(source, bytes) else read_file(source, images.max_pixels, name)
        if data.startswith(JPEG_START):
            return Bands(decode(data, None, images.max_pixels, name=name))
    return images.bands(index)


def _is_augmented(images: ImageSet) -> bool:
    """Whether a user's own source gives other pixels at each read. Its items go by number."""
    if images.fingerprint(np.arange(1)) is not None:
        return False
    with contextlib.suppress(UnreadableImage):
        for index in images.sample_indices(4):
            if len({_pixel_key(images.bands(index)) for _ in range(6)}) > 1:
                return True
    return False


def _pixel_key(bands: Bands) -> int:
    values = bands.values
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype("<f4"), copy=False)
    elif bands.alpha or values.shape[2] == 1:
        values = to_picture(bands)
    values = np.ascontiguousarray(values)
    first_row = values[0].tobytes()
    is_flat = first_row == values[0, 0].tobytes() * values.shape[1] and (values == values[0]).all()
    return _hashed(str(values.shape).encode(), values.data) | _BLANK * bool(is_flat)


def _hashed(*parts: bytes | memoryview) -> int:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:KEY_BYTES], "little") & ~_BLANK
