"""Seeded draws from annotated images: the hold-out, and the share of `label_fraction`."""

from __future__ import annotations

import numpy as np

from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.labels import present
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError


def held_out(images: ImageSet, settings: DataSettings) -> np.ndarray:
    """Which images are held out: about `data.holdout` of them, and always whole groups."""
    share, seed, count = settings.holdout, settings.split_seed, len(images)
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1:
        raise SelfsupError(f"data.holdout must be at least 0 and below 1, but is {share!r}.")
    if not share or not count:
        return np.zeros(count, bool)
    if images.labels is not None and images.classes:
        return draw(images.labels, images.groups, share, seed)
    if images.groups is not None or not isinstance(images.targets, Boxes | Masks):
        return draw(np.zeros(count, np.int64), images.groups, share, seed)
    order = np.random.default_rng(seed).permutation(count)
    filled = order[images.targets.has_objects()[order]]
    if len(filled) > 1:  # each side needs an image with an object
        order = np.r_[filled[0], order[~np.isin(order, filled[[0, -1]])], filled[-1]]
    return np.isin(np.arange(count), order[: min(max(round(share * count), 1), count - 1)])


def label_subset(images: ImageSet, settings: DataSettings) -> ImageSet:
    """`data.label_fraction` of the images. With one seed, smaller shares lie within larger ones."""
    share, seed, count = settings.label_fraction, settings.split_seed, len(images)
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
        raise SelfsupError(f"data.label_fraction must be above 0 and at most 1, but is {share!r}.")
    if share == 1:
        return images
    if images.labels is not None and images.classes:
        queues = _by_class(np.random.default_rng([seed, count]).permutation(count), images.labels)
    else:
        order = np.random.default_rng([seed, 1]).permutation(count)
        is_boxes = isinstance(images.targets, Boxes)
        queues = [_new_classes_first(order, images.boxes) if is_boxes else order]
    kept = [queue[: max(1, round(share * len(queue)))] for queue in queues]
    return images.subset(np.unique(np.concatenate(kept)))


def _by_class(order: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The images of each class, in `order`. One with several labels is in several of the lists."""
    rows, classes = present(labels.take(order, axis=0))
    by_class = order[rows[np.argsort(classes, kind="stable")]]
    without_class = np.delete(order, rows)
    return [*np.split(by_class, np.cumsum(np.bincount(classes))[:-1]), without_class]


def _new_classes_first(order: np.ndarray, boxes: Boxes) -> np.ndarray:
    """Move an image of each class to the front, so that a small share keeps the rare classes."""
    seen: set[int] = set()
    adds_nothing = []
    for image in (boxes.images[index] for index in order):
        labels = set(image.labels[image.counted].tolist())
        adds_nothing.append(labels <= seen)
        seen |= labels
    return order[np.argsort(adds_nothing, kind="stable")]


def _strata(labels: np.ndarray) -> np.ndarray:
    """A number for each image: its class or, with several, the rarest of them."""
    if labels.ndim == 1:
        return labels
    rows, classes = present(labels)
    ranks = np.argsort(np.argsort(np.bincount(classes, minlength=labels.shape[1]), kind="stable"))
    rarest = np.full(len(labels), len(ranks))
    np.minimum.at(rarest, rows, ranks[classes])
    return np.where(rarest < len(ranks), rarest + 1, 0)


def _rarest(strata: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The stratum of each group: among those of its images, the one in the fewest groups."""
    width = int(strata.max()) + 1
    unit, stratum = np.divmod(np.unique(units * width + strata), width)
    order = np.lexsort((np.bincount(stratum)[stratum], unit))
    return stratum[order][np.unique(unit, return_index=True)[1]]


def draw(labels: np.ndarray, groups: np.ndarray | None, share: float, seed: int) -> np.ndarray:
    """A stratified draw of about `share` of each class, in whole groups.

    A class that has two images, or two groups of its own, is on both sides.
    """
    strata = _strata(labels)
    units = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    own = strata if groups is None else _rarest(strata, units)
    order = np.random.default_rng(seed).permutation(len(own))
    order = order[np.argsort(own[order], kind="stable")]
    sizes, own = np.bincount(units)[order], own[order]
    totals = np.bincount(own, sizes)
    # A unit is a group, or an image. `before` counts the earlier images of its stratum.
    before = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[own]
    is_due = (before == 0) | (before + sizes / 2 <= np.rint(totals * share)[own])
    held = np.zeros(len(own), dtype=bool)
    held[order] = is_due & (before + sizes < totals[own])
    # A class whose groups all count as rarer classes may be wholly held out. Give one back.
    for stratum in np.setdiff1d(strata, strata[~held[units]]):
        held[units[np.argmax(strata == stratum)]] = False
    return held[units]
