"""Approximate cosine search: a faiss index proposes neighbours, and exact cosines rank them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from selfsup.evaluation.arrays import ROWS, all_finite, sample_rows, unit_rows
from selfsup.evaluation.checks import whole
from selfsup.evaluation.neighbours import Neighbours, nearest

_RANKED_VALUES = 1 << 21


class ApproximateIndex:
    """An inverted file of 8-bit codes over the features' leading principal components.

    Args:
        lists: Cells that the bank is divided into. None: the square root of its size.
        probes: Cells that a query visits.
        dimensions: Principal components kept, which is also the bytes a bank row takes.
        refine: Candidates ranked exactly, as a multiple of k.
        recall_queries: Queries that are also searched exactly, to measure the recall.
    """

    def __init__(
        self,
        lists: int | None = None,
        probes: int = 32,
        dimensions: int = 256,
        refine: int = 8,
        recall_queries: int = 256,
    ) -> None:
        self.lists = None if lists is None else whole(self, "lists", lists)
        self.probes = whole(self, "probes", probes)
        self.dimensions = whole(self, "dimensions", dimensions)
        self.refine = whole(self, "refine", refine)
        self.recall_queries = whole(self, "recall_queries", recall_queries)

    def nearest(
        self, queries: Tensor, bank: Tensor, k: int, offset: int = 0, device: str = "cpu"
    ) -> Neighbours:
        """Like the exact `nearest`."""
        if len(bank) <= k * self.refine or not all_finite(queries, bank):
            return nearest(queries, bank, k, offset, device)
        proposed = self._propose(queries, bank, k * self.refine)
        found = Neighbours.filled(len(queries), k, -math.inf)
        step = max(1, _RANKED_VALUES // (proposed.shape[1] * bank.shape[1]))
        for start in range(0, len(queries), step):
            span = slice(start, start + step)
            rows = proposed[span].sort().values
            vectors = unit_rows(bank[rows.flatten()]).view(*rows.shape, -1)
            cosines = (vectors @ unit_rows(queries[span])[:, :, None])[:, :, 0]
            cosines, order = cosines.masked_fill(rows < 0, -math.inf).sort(
                descending=True, stable=True
            )
            found.cosines[span] = cosines[:, :k]
            found.rows[span] = rows.gather(1, order[:, :k]) + offset
        short = found.cosines[:, -1].isinf()  # their cells held fewer than k rows
        if short.any():
            found.cosines[short], found.rows[short] = nearest(
                queries[short], bank, k, offset, device
            )
        return found

    def _propose(self, queries: Tensor, bank: Tensor, count: int) -> Tensor:
        """(Q, count) bank rows, padded with -1."""
        import faiss

        lists = min(self.lists or round(math.sqrt(len(bank))), len(bank))
        sample = unit_rows(bank[sample_rows(len(bank), max(32 * lists, ROWS))])
        dimensions = min(self.dimensions, *sample.shape)
        index = faiss.index_factory(bank.shape[1], f"PCA{dimensions},IVF{lists},SQ8")
        cells = faiss.extract_index_ivf(index)
        cells.nprobe = min(self.probes, lists)
        cells.cp.min_points_per_centroid = 1  # or faiss prints a warning for small banks
        index.train(sample.numpy())
        for block in bank.split(ROWS):
            index.add(unit_rows(block).numpy())
        return torch.from_numpy(index.search(unit_rows(queries).numpy(), count)[1])


def recall(found: Tensor, exact: Tensor) -> float:
    """The percentage of the rows in `exact` that the same query has in `found`."""
    hits = sum(int(torch.isin(theirs, ours).sum()) for ours, theirs in zip(found, exact))
    return 100 * hits / exact.numel()
