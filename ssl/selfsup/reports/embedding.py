"""From a sample's features to its neighbours and its map."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Tensor

from selfsup.evaluation.arrays import unit_rows
from selfsup.reports.content import Embedding

_SHOWN = 6
_NEIGHBOURS = 5
_MAPPED = 400
_FEWEST_FOR_TSNE = 50


def neighbour_rows(features: Tensor) -> np.ndarray:
    """For each of the first few images, the others that are nearest by cosine."""
    points = unit_rows(features)
    cosines = points[:_SHOWN] @ points.T
    cosines.diagonal().fill_(-torch.inf)
    order = cosines.sort(descending=True, stable=True).indices
    return order[:, : min(_NEIGHBOURS, len(points) - 1)].numpy()


def map_positions(features: Tensor) -> np.ndarray:
    """(N, 2): t-SNE, or the first two principal components of few or identical features."""
    points = unit_rows(features).double()
    points -= points.mean(0)
    variances, axes = torch.linalg.eigh(points @ points.T)
    components = (axes * variances.clamp_min(0).sqrt()).flip(1)[:, :50].numpy()
    size = components[:, 0].std()
    if size < 1e-6:
        return np.zeros((len(points), 2))
    if len(points) < _FEWEST_FOR_TSNE:
        return components[:, :2]

    from sklearn.manifold import TSNE

    components = components / size
    start = (1e-4 * components[:, :2]).astype(np.float32)
    tsne = TSNE(
        perplexity=min(20, len(points) / 5), init=start, max_iter=400, angle=0.8, random_state=0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tsne.fit_transform(components)


def describe(title: str, features: Tensor) -> Embedding:
    """`features` are finite, and of two images or more."""
    return Embedding(title, neighbour_rows(features), map_positions(features[:_MAPPED]))
