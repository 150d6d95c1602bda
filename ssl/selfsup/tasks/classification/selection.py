"""Which images of a pool to label next."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import logger, progress, warn_once
from selfsup.data.dataset import LABELS
from selfsup.data.identity import image_keys, keys_of
from selfsup.data.images import Chain, ImageSet
from selfsup.data.opening import open_dataset
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings, unopened
from selfsup.data.splits import held_out_parts
from selfsup.errors import SelfsupError
from selfsup.storage.seen import Seen, as_keys, contains
from selfsup.tasks.classification.cover import Reduction, closeness, cover, uncertainty
from selfsup.tasks.classification.pool_features import PoolFeatures

_IDENTICAL = 1 - 1e-5  # a cosine


def choose(
    source: PoolFeatures,
    count: int,
    labelled: Any,
    settings: DataSettings,
    weigh: Callable[[ImageSet], Tensor] | None = None,
) -> ImageSet:
    """Up to `count` images of the pool, best first, that add most to those of `labelled`.

    `weigh` says how unsure a model is of each image. Without it, a probe on the labels does.
    """
    done, held = _open_labelled(labelled, settings)
    pool, features = source.pool()
    keys = as_keys(keys_of(*held, *_held_out_of(source.images, settings)), source.seen.held)
    # Remove them first: a held-out image that is merely skipped would still cover others.
    if (is_held := source.held_out(pool, keys)).all():
        raise SelfsupError("No image is left to label: all are in a val or test split.")
    if is_held.any():
        logger.info(f"Leaving out {is_held.sum():,} images of a val or test split.")
        pool, features = pool.subset(np.flatnonzero(~is_held)), features[~is_held]
    if done is None and weigh is not None:
        done = _annotated_before(pool, source.seen)
    reduce = Reduction(features)
    points = reduce(features)
    known, weights, way = points[:0], None, "that are least like them"
    if weigh is not None:
        weights, way = weigh(pool), "that the model is unsure of"
    if done is not None:
        done, their_features = source.of(done)
        known = reduce(their_features)
        if weigh is None and done.labels is not None:
            weights = uncertainty(points, known, done.labels)
            way = way if weights is None else "that a probe is unsure of"
        logger.info(f"Going on from {len(done):,} images, to pick ones {way}.")
    taken = set(map(os.path.realpath, done.paths() if done else ()))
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
    layout = layout.original or layout
    held_parts = held_out_parts(layout)
    held = list(held_parts.values())
    parts = [layout.splits[name] for name in layout.splits if name not in held_parts]
    if layout.targets != LABELS:
        annotated = [images for part in parts if len(images := part.annotated())]
        return Chain(annotated) if annotated else None, held
    # Prefer the labelled part: the blank rows of a partly filled table can still be picked.
    return min(parts, key=lambda part: part.labels is None, default=None), held


def _held_out_of(source: Any, settings: DataSettings) -> list[ImageSet]:
    """The val and test splits of a set that has others too."""
    if isinstance(unopened(source), str):
        with contextlib.suppress(SelfsupError):  # a pool needs no layout that could be trained on
            dataset = open_dataset(source, settings, None)
            if len(held := held_out_parts(dataset)) < len(dataset.splits):
                return list(held.values())
    return []


def _annotated_before(pool: ImageSet, seen: Seen) -> ImageSet | None:
    """The images whose annotations a model has seen, unless that would leave none to pick."""
    keys = as_keys(seen.learned, seen.chose)
    rows = np.flatnonzero(contains(keys, image_keys(pool))) if len(keys) else ()
    return pool.subset(rows) if 0 < len(rows) < len(pool) else None


def _is_readable(pool: ImageSet, row: int) -> bool:
    """A file may have gone or changed since its features were stored."""
    try:
        pool.load(row, 32)
    except UnreadableImage as error:
        warn_once(f"Skipping unreadable image {error.path}: {error.reason}")
        return False
    return True
