"""Labels spread over the neighbour graph of a pool's features.

Every image starts with a classifier's probabilities, and the real labels weigh more. So parts of
the graph without a label are reached too, and the sizes of the classes need not be known.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from selfsup.evaluation.approximate import ApproximateIndex
from selfsup.evaluation.neighbours import Neighbours, nearest
from selfsup.tasks.classification.cover import Reduction

_EXACT = 30_000  # rows up to which the search is exact
_SOURCE = 10  # a real label weighs as much as this many predictions
_STEPS = 15


def neighbours(features: Tensor, count: int) -> Neighbours:
    """Each row's nearest others, with the features centred and half whitened."""
    points = Reduction(features, 128, whiten=0.5)(features)
    search = nearest if len(points) <= _EXACT else ApproximateIndex(probes=8, refine=3).nearest
    cosines, rows = search(points, points, count + 1)
    # Drop each row from its own list. Among exact copies it may not be first, or be missing.
    others = (rows == torch.arange(len(rows))[:, None]).byte().argsort(dim=1, stable=True)[:, :-1]
    return Neighbours(cosines.gather(1, others), rows.gather(1, others))


def spread(graph: Neighbours, predicted: Tensor, labels: Tensor, reach: float) -> Tensor:
    """(N, classes) probabilities: Zhou et al.'s Z = reach S Z + (1 - reach) Y, by iteration.

    Args:
        labels: Those of the first rows, which keep them. A row with -1 counts as unlabelled.
    """
    count, width = graph.rows.shape
    strengths = graph.cosines.clamp_min(0).pow(3).flatten().numpy()
    starts = np.arange(count + 1) * width
    edges = sparse.csr_matrix((strengths, graph.rows.flatten().numpy(), starts), (count, count))
    edges = edges + edges.T
    scale = sparse.diags(1 / np.sqrt(np.asarray(edges.sum(1))[:, 0] + 1e-9))
    edges = scale @ edges @ scale
    rows = (labels >= 0).nonzero()[:, 0]
    known = F.one_hot(labels[rows], predicted.shape[1]).float()
    sources = values = predicted.index_copy(0, rows, _SOURCE * known).numpy()
    for _ in range(_STEPS):
        values = reach * (edges @ values) + (1 - reach) * sources
    return F.normalize(torch.from_numpy(values).float(), p=1).index_copy(0, rows, known)


def surest(probabilities: Tensor, share: float) -> Tensor:
    """Whether each row is among the most confident `share` of its predicted class."""
    best, classes = probabilities.max(1)
    order = best.argsort(descending=True, stable=True)
    order = order[classes[order].argsort(stable=True)]
    sizes = classes.bincount()
    return order.argsort() - (sizes.cumsum(0) - sizes)[classes] < share * sizes[classes]
