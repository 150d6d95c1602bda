"""A smooth score of few labels, for telling close models apart."""

from __future__ import annotations

import numpy as np
import torch

from selfsup.evaluation import arrays
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.checks import both_labels
from selfsup.evaluation.outcomes import Measured, Outcomes

# Each image is both a query and the others' answer. For a mean over pairs, that makes the
# variance up to four times that of independent queries.
_INFLATION = 4.0
_MOST = 2000  # images, whose pairs are held at once


class ClassRanking(Evaluator):
    """`ranking_mAP`: how early each labelled image finds the others of its class.

    Every rank counts, where kNN counts one vote, so it is far less noisy. The bank and the
    queries are pooled, and an image's own group is left out of its ranking.
    """

    def __call__(self, data: Features) -> dict[str, float]:
        labels = torch.cat(both_labels(self, data, multi_label=True))
        assert data.bank is not None
        if not arrays.all_finite(data.bank, data.queries):
            return arrays.nan_scores(["ranking_mAP"])
        chosen = np.sort(np.random.default_rng(0).permutation(len(labels))[:_MOST])
        groups, owners = None, torch.from_numpy(chosen)
        if data.bank_groups is not None and data.query_groups is not None:
            both = np.concatenate([data.bank_groups, data.query_groups])[chosen]
            groups = np.unique(both, return_inverse=True)[1]
            owners = torch.from_numpy(groups)
        points = arrays.unit_rows(torch.cat([data.bank.float(), data.queries])[chosen])
        labels, others = labels[chosen], owners[:, None] != owners
        present = (labels == 1).float()
        alike = labels[:, None] == labels if labels.ndim == 1 else present @ present.T > 0
        # Shuffled, or equal features would be ranked in the order of their classes.
        shuffled = torch.from_numpy(np.random.default_rng(1).permutation(len(points)))
        cosines = (points @ points[shuffled].T).masked_fill(~others[:, shuffled], -torch.inf)
        order = cosines.argsort(dim=1, descending=True, stable=True)
        hits = (alike & others)[:, shuffled].gather(1, order).double()
        precision = hits.cumsum(1) / torch.arange(1, len(hits) + 1)
        asked = hits.any(1).numpy()
        if not asked.any():
            return arrays.nan_scores(["ranking_mAP"])
        each = (100 * (precision * hits).sum(1) / hits.sum(1)).numpy()[asked]
        effects = (each - each.mean()) / max(1, len(each) - 1)
        own = None if groups is None else groups[asked]
        outcomes = Outcomes(float(each.mean()), effects, own, inflation=_INFLATION)
        return Measured({"ranking_mAP": outcomes})
