"""Loads training images. An unreadable one is replaced, so that it does not end a long run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from selfsup.data.images import ImageSet, Indices
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.errors import SelfsupError

_MOST_TRIES = 200  # to find a readable replacement


def load_training_images(
    images: ImageSet, indices: Indices, min_side: int | None = None, stack: bool = True
) -> tuple[Sequence[np.ndarray] | np.ndarray, np.ndarray, list[tuple[str, str]]]:
    """The images, the indices that were really loaded, and (path, reason) for each one replaced.

    A replacement depends only on the index it replaces, so every worker and every resumed run
    picks the same one. With `stack`, images of one size that are in memory come as one array.
    """
    used = np.array(indices, dtype=np.int64)
    block = images.block(used) if stack else None
    if block is not None:
        return block, used, []
    loaded, skipped = [], []
    for place, index in enumerate(used.tolist()):
        try:
            pixels = images.load(index, min_side)
        except UnreadableImage as error:
            skipped.append((images.path(index), error.reason))
            used[place], pixels = _replacement(images, index, min_side, error)
        loaded.append(pixels)
    return loaded, used, skipped


def _replacement(
    images: ImageSet, index: int, min_side: int | None, failure: UnreadableImage
) -> tuple[int, np.ndarray]:
    count = min(_MOST_TRIES, len(images))
    for other in np.random.default_rng(index).choice(len(images), count, replace=False).tolist():
        try:
            return other, images.load(other, min_side)
        except UnreadableImage:
            continue
    raise SelfsupError(
        f"{failure} {count} images picked at random are unreadable too. "
        "Is the disk still mounted? `selfsup check` lists the unreadable files."
    )
