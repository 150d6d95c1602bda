"""Seeded draws from annotated images: the hold-out, and the share of `label_fraction`."""

from __future__ import annotations

import numpy as np

from selfsup.data.fingerprints import recognise
from selfsup.data.identity import among, image_keys, is_blank, mixed
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings, is_same_path, unopened
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.labels import present
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError


def held_out(images: ImageSet, settings: DataSettings) -> np.ndarray:
    """Which images are held out: about `data.holdout` of them, in whole groups, with their copies.

    The draw follows the pixels, so names, order and containers do not change it. It begins with
    the hold-out of the models at hand, and takes no group that they have learned from.
    """
    share, seed, seen = settings.holdout, settings.split_seed, settings.seen
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1:
        raise SelfsupError(f"data.holdout must be at least 0 and below 1, but is {share!r}.")
    if not share or not len(images):
        return np.zeros(len(images), bool)
    if (stored := of_earlier_run(images, settings)) is not None:
        return stored
    keys = image_keys(images)
    if images.groups is not None:  # a group goes by its lowest key, as does a copy of the group
        groups = np.unique(images.groups, return_inverse=True)[1]
        lowest = np.full(groups.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(lowest, groups, keys + 2**62 * is_blank(keys))
        keys = lowest[groups]
    lots, units = np.unique(keys, return_inverse=True)
    was_held, learned = (
        np.bincount(units, ~among(images, known)) == 0 for known in (seen.held, seen.learned)
    )
    if seen.resumed and was_held.any():
        return was_held[units]
    order = np.lexsort((mixed(lots, seed), ~(was_held & (seen.seed == seed)), learned))
    return _first_in(order, images, units, share) & ~learned[units]


def is_earlier_source(settings: DataSettings) -> bool:
    """Whether a checkpoint of format 1 was trained on these sets. It keeps its own splits."""
    if (run := settings.seen.earlier) is None:
        return False
    ours = [unopened(each) for each in (settings.source, settings.val_source) if each is not None]
    theirs = (run.data.get("source"), run.data.get("val_source"))
    same = (one == other or is_same_path(one, other) for one in ours for other in theirs)
    return settings.seen.resumed or any(same)


def of_earlier_run(images: ImageSet, settings: DataSettings) -> np.ndarray | None:
    """The hold-out of a checkpoint of format 1: the files that it stored, or its draw by place."""
    if (run := settings.seen.earlier) is None:
        return None
    is_own, places = is_earlier_source(settings), np.arange(len(images))
    found = recognise(images.paths(), run.files, edited=is_own) if run.files else []
    if found and (is_own or 2 * len(found) >= len(run.files or ())):
        return np.isin(places, found)
    if not is_own:
        return None
    units = places if images.groups is None else np.unique(images.groups, return_inverse=True)[1]
    order = np.random.default_rng(run.data.get("split_seed", 0)).permutation(units.max() + 1)
    return _first_in(order, images, units, run.data.get("holdout", settings.holdout))


def _first_in(order: np.ndarray, images: ImageSet, units: np.ndarray, share: float) -> np.ndarray:
    """The images of the first `units` in `order`, which make up about `share` of them."""
    count = len(images)
    if images.labels is not None and images.classes:
        return _draw(_strata(images.labels), units, order, share)
    are_single = images.groups is None and len(order) == count
    if not are_single or not isinstance(images.targets, Boxes | Masks):
        return _draw(np.zeros(count, np.int64), units, order, share)
    filled = order[np.isin(order, units[images.targets.has_objects()])]
    if len(filled) > 1:  # each side needs an image with an object
        order = np.r_[filled[0], order[~np.isin(order, filled[[0, -1]])], filled[-1]]
    return np.isin(units, order[: min(max(round(share * count), 1), count - 1)])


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


def _draw(strata: np.ndarray, units: np.ndarray, order: np.ndarray, share: float) -> np.ndarray:
    """The first units of each stratum. One that has two units of its own is on both sides."""
    own = _rarest(strata, units)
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
