"""Decodes every image of a set, to find unreadable files, duplicates and leaks."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from selfsup.data.images import Chain, ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.threads import for_each_image, thread_count
from selfsup.errors import SelfsupError

_THUMB = 8
_DETAIL = 32
_DECODE_SIDE = 128
# Copies that were resized or saved again differ by less than this share of their contrast.
_LIKENESS = 0.15
_LEAST_CONTRAST = 8
_MOST_CANDIDATES = 64
# A copy's worst pixel is off by at most this many times its typical one, within these bounds.
_SPREAD = 10
_LOCAL_ERROR = (20, 64)


@dataclass
class Survey:
    """One row for each image of all the splits in turn.

    Attributes:
        splits: The name of each image's split.
        sizes: (N, 2) width and height; zeros when unreadable.
        digests: Equal for equal pictures.
        thumbs: (N, 64) grey thumbnails.
    """

    images: ImageSet
    splits: list[str]
    sizes: np.ndarray
    digests: np.ndarray
    thumbs: np.ndarray
    unreadable: dict[int, str]

    @property
    def readable(self) -> np.ndarray:
        return self.sizes[:, 0] > 0


def _shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """One row for each pixel."""
    small = Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(small, np.float32).reshape(side * side, -1)


def _inspect(images: ImageSet, index: int) -> tuple[tuple[int, int], int, bytes]:
    """The size, digest and thumbnail of an image."""
    pixels = images.load(index)
    hasher = hashlib.sha256(repr(pixels.shape).encode())
    hasher.update(np.ascontiguousarray(pixels).data)
    digest = int.from_bytes(hasher.digest()[:8], "little", signed=True)
    shown = Image.fromarray(images.pixels.picture(pixels))
    grey = shown.convert("L").resize((_THUMB, _THUMB), Image.Resampling.BOX)
    return (pixels.shape[1], pixels.shape[0]), digest, grey.tobytes()


def survey(splits: Mapping[str, ImageSet]) -> Survey:
    images = Chain(list(splits.values()))
    count = len(images)
    found = Survey(
        images,
        [name for name, part in splits.items() for _ in range(len(part))],
        np.zeros((count, 2), np.int64),
        np.zeros(count, np.int64),
        np.zeros((count, _THUMB**2), np.uint8),
        {},
    )
    try:
        threads = thread_count(images.typical_side())
    except SelfsupError:
        threads = 1
    results = for_each_image(lambda i: _inspect(images, i), count, "Checking images", threads)
    for index, result in enumerate(results):
        if isinstance(result, UnreadableImage):
            found.unreadable[index] = result.reason
        else:
            found.sizes[index], found.digests[index] = result[:2]
            found.thumbs[index] = np.frombuffer(result[2], np.uint8)
    return found


def duplicates(found: Survey) -> list[np.ndarray]:
    """Groups of images with the same pixels, whatever their names, formats and metadata."""
    rows = np.flatnonzero(found.readable)
    rows = rows[np.argsort(found.digests[rows], kind="stable")]
    _, starts, counts = np.unique(found.digests[rows], return_index=True, return_counts=True)
    groups = [rows[s : s + n] for s, n in zip(starts[counts > 1], counts[counts > 1])]
    return sorted(groups, key=lambda group: group[0])


def _keys(thumbs: np.ndarray) -> np.ndarray:
    """Several short hashes of each thumbnail. A copy almost surely keeps one of them.

    Each bit says which of two cells is brighter. The bits grow with the set, so that unrelated
    images rarely share a hash.
    """
    rng, bits = np.random.default_rng(0), min(32, 10 + len(thumbs).bit_length())
    keys = np.zeros((8, len(thumbs)), np.int64)
    for key in keys:
        for a, b in rng.permutation(_THUMB**2).reshape(-1, 2)[:bits]:
            key[:] = 2 * key + (thumbs[:, a] > thumbs[:, b])
    return keys


def _alike(image: np.ndarray, others: np.ndarray) -> np.ndarray:
    image = image.astype(np.float32)
    contrast = image.std(axis=0).mean()
    error = np.sqrt(((others - image) ** 2).reshape(len(others), -1).mean(axis=1))
    return (error < _LIKENESS * contrast) & (contrast > _LEAST_CONTRAST)


def _same_picture(images: ImageSet, a: int, b: int) -> bool:
    first, second = (images.pixels.picture(images.load(index, _DECODE_SIDE)) for index in (a, b))
    least = min(*first.shape[:2], *second.shape[:2])
    ours, theirs = (_shrunk(x, min(_DETAIL, least)) for x in (first, second))
    if not _alike(ours, theirs[None])[0]:
        return False
    # Compression errors spread over the picture. A new object in a fixed scene is in one spot.
    ours, theirs = (_shrunk(x, max(min(2 * _DETAIL, least // 2), 1)) for x in (first, second))
    errors = np.abs(ours - theirs).mean(axis=1)
    return bool(errors.max() <= np.clip(_SPREAD * np.sqrt((errors**2).mean()), *_LOCAL_ERROR))


def leaks(found: Survey, is_held: np.ndarray) -> list[tuple[int, int, bool]]:
    """(held-out row, training row, whether identical) for each held-out image seen in training."""
    trained, held = (np.flatnonzero(side & found.readable) for side in (~is_held, is_held))
    shared = trained[np.isin(found.digests[trained], found.digests[held])][::-1]
    twins = dict(zip(found.digests[shared].tolist(), shared.tolist()))
    tables = []
    for key in _keys(found.thumbs):
        rows = trained[np.argsort(key[trained], kind="stable")]
        first, last = (key[rows].searchsorted(key[held], side) for side in ("left", "right"))
        tables.append((rows, first, np.minimum(last, first + _MOST_CANDIDATES)))
    pairs = []
    for place, row in enumerate(held.tolist()):
        twin = twins.get(int(found.digests[row]))
        if twin is not None:
            pairs.append((row, twin, True))
            continue
        near = np.concatenate([rows[first[place] : last[place]] for rows, first, last in tables])
        if len(near):
            near = np.unique(near[_alike(found.thumbs[row], found.thumbs[near])])
            gaps = np.abs(found.thumbs[near].astype(np.int16) - found.thumbs[row]).max(axis=1)
            near = near[np.argsort(gaps, kind="stable")]
        twin = next((o for o in near[:8].tolist() if _same_picture(found.images, row, o)), None)
        if twin is not None:
            pairs.append((row, twin, False))
    return pairs
