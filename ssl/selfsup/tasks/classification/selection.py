"""Which images of a pool to label next."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import logger, progress, warn_once
from selfsup.data.dataset import HELD_OUT
from selfsup.data.images import Chain, ImageSet
from selfsup.data.opening import open_dataset
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings, unopened
from selfsup.errors import SelfsupError
from selfsup.tasks.classification.cover import Reduction, closeness, cover, uncertainty
from selfsup.tasks.classification.pool_features import PoolFeatures, places_in

_IDENTICAL = 1 - 1e-5  # a cosine


def choose(source: PoolFeatures, count: int, labelled: Any, settings: DataSettings) -> ImageSet:
    """Up to `count` images of the pool, best first, that add most to those of `labelled`."""
    done, held = _open_labelled(labelled, settings)
    pool, features = source.pool()
    if held := held + _held_out_of(source.images, settings):
        # Remove them first: a held-out image that is merely skipped would still cover others.
        paths = list(map(pool.path, range(len(pool))))
        rows = np.setdiff1d(np.arange(len(pool)), places_in(Chain(held), paths))
        if not len(rows):
            raise SelfsupError("No image is left to label: all are in a val or test split.")
        if len(rows) < len(pool):
            logger.info(f"Leaving out {len(pool) - len(rows):,} images of a val or test split.")
            pool, features = pool.subset(rows), features[rows]
    reduce = Reduction(features)
    points = reduce(features)
    known, weights = points[:0], None
    if done is not None:
        done, their_features = source.of(done)
        known = reduce(their_features)
        weights = None if done.labels is None else uncertainty(points, known, done.labels)
        way = "that are least like them" if weights is None else "that a probe is unsure of"
        logger.info(f"Going on from {len(done):,} images, to pick ones {way}.")
    taken = {
        os.path.realpath(part.path(i)) for part in (done, *held) if part for i in range(len(part))
    }
    free = (
        row
        for row in _order(points, known, weights)
        if os.path.realpath(pool.path(row)) not in taken and _is_readable(pool, row)
    )
    picks = list(progress(itertools.islice(free, count), "selecting", count))
    if not picks:
        raise SelfsupError("No image is left to label: all are labelled, copies or unreadable.")
    if len(picks) < count:
        warn_once(f"Only {len(picks):,} distinct images are left to label, not {count:,}.")
    return pool.subset(picks)


def _order(points: Tensor, known: Tensor, weights: Tensor | None) -> Iterator[int]:
    """The rows of `cover`, and then the near-duplicates that it skipped, but no exact copies."""
    picked = []
    for row in cover(points, known, weights):
        picked.append(row)
        yield row
    nearest = closeness(points, torch.cat([known, points[picked]]))
    nearest[picked] = 1
    while nearest[row := int(nearest.argmin())] < _IDENTICAL:
        warn_once("From here on the picks are near-duplicates of earlier ones, for these weights.")
        yield row
        nearest = torch.maximum(nearest, points @ points[row])
        nearest[row] = 1


def _open_labelled(source: Any, settings: DataSettings) -> tuple[ImageSet | None, list[ImageSet]]:
    """The images that are labelled already, and the held-out ones, which are never picked."""
    if source is None:
        return None, []
    layout = open_dataset(source, settings)
    held = [part for name, part in layout.splits.items() if name in HELD_OUT]
    parts = [part for name, part in layout.splits.items() if name not in HELD_OUT]
    # Prefer the labelled part: the blank rows of a partly filled table can still be picked.
    return min(parts, key=lambda part: part.labels is None, default=None), held


def _held_out_of(source: Any, settings: DataSettings) -> list[ImageSet]:
    """The val and test splits of a set that has others too."""
    splits: Mapping[str, ImageSet] = {}
    is_path = isinstance(unopened(source), str)
    with contextlib.suppress(SelfsupError):  # a pool needs no layout that could be trained on
        splits = open_dataset(source, settings).splits if is_path else {}
    held = [part for name, part in splits.items() if name in HELD_OUT]
    return held if len(held) < len(splits) else []


def _is_readable(pool: ImageSet, row: int) -> bool:
    """A file may have gone or changed since its features were stored."""
    try:
        pool.load(row, 32)
    except UnreadableImage as error:
        warn_once(f"Skipping unreadable image {error.path}: {error.reason}")
        return False
    return True
