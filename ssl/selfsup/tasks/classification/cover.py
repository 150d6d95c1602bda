"""The order in which to label images, from their features.

Each pick most lowers the summed distance of all images to their nearest pick (greedy k-medoids),
so any prefix is a good choice. Images can be weighted by a probe's uncertainty about them.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from selfsup.evaluation.arrays import ROWS, dot_products, sample_rows, unit_rows

# The cosine of near-duplicates. Plain images of two classes, such as sea and forest, reach 0.98.
COPY = 0.997
_DIMENSIONS = 64
_SAMPLE = 12_000  # images that the first picks are to cover
_FIRST_PICKS = 1_000  # later picks only cover their own k-means cell
_CELL = 2_000  # images in a cell, on average
_BLOCK = 32  # gains that are computed together
_LABELS_A_CLASS = 4  # with fewer, weighting by a probe's uncertainty gives worse picks


class Reduction:
    """Centres features, keeps their leading principal components and gives them length 1.

    Args:
        whiten: 0 leaves the components' variances as they are, and 1 makes them equal.
    """

    def __init__(self, features: Tensor, dimensions: int = _DIMENSIONS, whiten: float = 0) -> None:
        sample = features[sample_rows(len(features), 4 * ROWS)].double()
        self._mean = sample.mean(0)
        sample -= self._mean
        variances, axes = torch.linalg.eigh(sample.T @ sample)
        variances = (variances + 0.05 * variances.mean()).clamp_min(1e-300)
        self._axes = (axes * (variances / variances[-1]) ** (-whiten / 2))[:, -dimensions:]

    def __call__(self, features: Tensor) -> Tensor:
        blocks = features.split(ROWS)
        return torch.cat([unit_rows((block - self._mean) @ self._axes) for block in blocks])


def uncertainty(
    points: Tensor, known: Tensor, labels: np.ndarray, labels_a_class: int = _LABELS_A_CLASS
) -> Tensor | None:
    """How unsure a probe on `known` is of each point, 0 to 1. None with too few labels for it."""
    from sklearn.linear_model import LogisticRegression

    if labels.ndim == 1:
        columns, classes = [labels], len(np.unique(labels))
    else:
        columns, classes = list(np.transpose(labels)), int((labels == 1).any(0).sum())
    columns = [column for column in columns if len(np.unique(column[column >= 0])) > 1]
    if not columns or len(labels) < labels_a_class * classes:
        return None
    found = torch.zeros(len(points))
    for column in columns:
        probe = LogisticRegression(C=30, max_iter=300)
        probe.fit(known.numpy()[column >= 0], column[column >= 0])
        for block, own in zip(points.split(ROWS), found.split(ROWS)):
            top = torch.from_numpy(probe.predict_proba(block.numpy())).topk(2).values
            own.clamp_(min=(1 - top[:, 0] + top[:, 1]).float())
    return found


def cover(points: Tensor, known: Tensor, weights: Tensor | None = None) -> Iterator[int]:
    """Rows of the unit vectors `points`, best first, until only near-duplicates are left.

    Args:
        known: Points that are labelled already.
        weights: How much covering each point counts.
    """
    weights = torch.ones(len(points)) if weights is None else weights
    picked: list[int] = []
    sample = sample_rows(len(points), _SAMPLE)
    for _, row in _greedy(points, sample, known, weights):
        yield row
        picked.append(row)
        if len(picked) == _FIRST_PICKS and len(sample) < len(points):
            break
    if len(sample) == len(points):
        return
    known = torch.cat([known, points[picked]])
    cells = [_greedy(points, rows, known, weights) for rows in _cells(points)]
    later, count = torch.empty_like(points), 0
    for _, row in heapq.merge(*cells, reverse=True):
        if not count or (later[:count] @ points[row]).max() < COPY:  # a copy from another cell
            later[count], count = points[row], count + 1
            yield row


def closeness(points: Tensor, others: Tensor) -> Tensor:
    """Each point's largest cosine with any of `others`; -1 if there are none."""
    found = torch.full((len(points),), -1.0)
    for block, own in zip(points.split(ROWS), found.split(ROWS)):
        for part in others.split(ROWS) if len(others) else ():
            own.clamp_(min=dot_products(block, part).amax(1))
    return found


def _greedy(
    points: Tensor, rows: Tensor, known: Tensor, weights: Tensor
) -> Iterator[tuple[float, int]]:
    """Yield (gain, row), best first. Gains only fall, so an earlier gain is an upper bound."""
    points, weights = points[rows], weights[rows]
    nearest = closeness(points, known)
    bounds = torch.where(nearest < COPY, torch.inf, -torch.inf)
    fresh = torch.zeros(len(rows), dtype=torch.bool)
    covered = _kernel(nearest.clone())
    while bounds[best := int(bounds.argmax())] > -torch.inf:
        if fresh[best]:
            yield float(bounds[best]), int(rows[best])
            nearest = torch.maximum(nearest, points @ points[best])
            covered = _kernel(nearest.clone())
            bounds[nearest >= COPY] = bounds[best] = -torch.inf
            fresh.zero_()
            continue
        stale, places = bounds.masked_fill(fresh, -torch.inf).topk(min(_BLOCK, len(rows)))
        places = places[stale > -torch.inf]
        bounds[places] = _kernel(points[places] @ points.T).sub_(covered).clamp_min_(0) @ weights
        fresh[places] = True


def _kernel(cosines: Tensor) -> Tensor:
    """Minus the distance, in place. A near-duplicate covers as well as the image itself.

    A smooth kernel gives a large, tight class so few picks that a probe then overlooks it.
    """
    return cosines.clamp_max_(COPY).neg_().add_(1).sqrt_().neg_()


def _cells(points: Tensor) -> list[Tensor]:
    """The rows of each k-means cell, in parts of a bounded size."""
    import faiss

    count = len(points) // _CELL + 1
    means = faiss.Kmeans(points.shape[1], count, niter=10, seed=0, min_points_per_centroid=1)
    means.train(points.numpy())
    homes = torch.from_numpy(means.assign(points.numpy())[1])
    cells = homes.argsort(stable=True).split(homes.bincount().tolist())
    return [part for cell in cells if len(cell) for part in cell.split(_SAMPLE)]
