"""Drawing a seeded hold-out that has every class and parts no group."""

from __future__ import annotations

import numpy as np

from selfsup.data.targets.labels import present
from selfsup.errors import SelfsupError


def checked_share(share: float) -> float:
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1:
        raise SelfsupError(f"data.holdout must be at least 0 and below 1, but is {share!r}.")
    return share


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
    """For each unit, that of its images' strata which the fewest units have."""
    width = int(strata.max()) + 1
    unit, stratum = np.divmod(np.unique(units * width + strata), width)
    order = np.lexsort((np.bincount(stratum)[stratum], unit))
    return stratum[order][np.unique(unit, return_index=True)[1]]


def draw(labels: np.ndarray, groups: np.ndarray | None, share: float, seed: int) -> np.ndarray:
    """Which images are held out: about `share` of each class, in whole groups.

    A class that has two images, or two groups of its own, is on both sides.
    """
    if not checked_share(share):
        return np.zeros(len(labels), dtype=bool)
    strata = _strata(labels)
    units = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    own = strata if groups is None else _rarest(strata, units)
    order = np.random.default_rng(seed).permutation(len(own))
    order = order[np.argsort(own[order], kind="stable")]
    sizes, own = np.bincount(units)[order], own[order]
    totals = np.bincount(own, sizes)
    before = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[own]
    is_due = (before == 0) | (before + sizes / 2 <= np.rint(totals * share)[own])
    held = np.zeros(len(own), dtype=bool)
    held[order] = is_due & (before + sizes < totals[own])
    # A class may occur only in groups that count under rarer ones. The bank must keep it.
    for stratum in np.setdiff1d(strata, strata[~held[units]]):
        held[units[np.argmax(strata == stratum)]] = False
    return held[units]
