"""Labels that are probably wrong: a probe that never saw them and their neighbours both say so."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.data.images import Chain, ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.linear import LinearProbe
from selfsup.tasks.classification.heads import fit_head
from selfsup.tasks.classification.spreading import neighbours
from selfsup.tasks.features.embedding import finite, forward_all

_UNLIKELY = 0.1  # a label is suspect below this share of the likeliest one's probability
_NEIGHBOURS = 10
_FEWEST = 5  # images of a class. With fewer, a right label looks as strange as a wrong one


def suspect_labels(
    encoder: Any, splits: Mapping[str, ImageSet], settings: DataSettings
) -> list[dict[str, Any]]:
    """`path`, `split`, `label`, the `likely` label and its `score` for each, the surest first.

    With several labels an image, one that should go has no `likely`, and a missing one no `label`.
    """
    parts = {name: part for name, part in splits.items() if part.labels is not None}
    if not parts:
        raise SelfsupError("--weights looks for wrong class labels, and this set has none.")
    images, names = Chain(list(parts.values())), next(iter(parts.values())).classes
    owners = np.repeat(list(parts), [len(part) for part in parts.values()])
    labels = torch.cat([torch.tensor(part.labels) for part in parts.values()])
    features, kept = forward_all(encoder, images, settings)
    return [
        {
            "path": images.path(int(kept[row])),
            "split": str(owners[int(kept[row])]),
            "label": "" if given is None else names[given],
            "likely": "" if likely is None else names[likely],
            "score": round(score, 4),
        }
        for row, given, likely, score in suspects(finite(features), labels[kept], len(names))
    ]


def suspects(
    features: Tensor, labels: Tensor, classes: int
) -> list[tuple[int, int | None, int | None, float]]:
    """(row, given class, likely class, that one's probability), the surest first."""
    if len(labels) < 2 * _FEWEST:
        return []
    probe = LinearProbe(balanced=False)  # a common label is more often the right one
    logits = fit_head(features, labels, classes, probe=probe, every_row=True).unseen.logits
    around = labels[neighbours(features, _NEIGHBOURS).rows]
    found: list[tuple[int, int | None, int | None, float]] = []
    if labels.ndim == 1:
        probabilities = logits.softmax(1)
        best, likely = probabilities.max(1)
        doubted = probabilities.gather(1, labels[:, None])[:, 0] < _UNLIKELY * best
        doubted &= (around == likely[:, None]).sum(1) > 2 * (around == labels[:, None]).sum(1)
        doubted &= labels.bincount()[labels] >= _FEWEST
        for row in doubted.nonzero()[:, 0].tolist():
            found.append((row, int(labels[row]), int(likely[row]), float(best[row])))
    else:
        against = torch.where(labels == 1, -logits, logits).sigmoid()
        doubted = (against > 1 - _UNLIKELY) & (labels >= 0)
        doubted &= (around == 1 - labels[:, None]).sum(1) > 2 * (around == labels[:, None]).sum(1)
        doubted &= torch.minimum((labels == 1).sum(0), (labels == 0).sum(0)) >= _FEWEST
        for row, tag in doubted.nonzero().tolist():
            given, wanted = (tag, None) if labels[row, tag] else (None, tag)
            found.append((row, given, wanted, float(against[row, tag])))
    return sorted(found, key=lambda suspect: -suspect[3])
