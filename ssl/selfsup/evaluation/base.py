"""The base class of evaluators, and the features that they are given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Teacher(NamedTuple):
    weights: str
    image_size: int | None = None


@dataclass(frozen=True)
class Features:
    """Pooled, unnormalised features from one forward pass, as CPU tensors in data set order.

    Attributes:
        queries: (Q, D) float32, of the held-out images.
        query_labels: (Q,) class indices, or (Q, C) for multi-label sets. None without labels.
        bank: (B, D), of the labelled training images; float16 when large. None unless needed.
        bank_labels: Labels of the whole bank, like `query_labels`.
        classes: Class names by index.
        views: Features of two augmented views of the queries. None unless needed.
        device: Where heavy arithmetic should run.
        query_groups, bank_groups: Numbers shared by images of one patient, site or video.
        many_views: (views, N, D), of a sample of the queries. None unless needed.
        teachers: The queries' features under the `teacher` of each evaluator that has one.
        bank_learned: (B,) flags of the rows whose labels the weights learned. Never score those.
    """

    queries: Tensor
    query_labels: Tensor | None = None
    bank: Tensor | None = None
    bank_labels: Tensor | None = None
    classes: Sequence[str] = ()
    views: tuple[Tensor, Tensor] | None = None
    device: str = "cpu"
    query_groups: np.ndarray | None = None
    bank_groups: np.ndarray | None = None
    many_views: Tensor | None = None
    teachers: Mapping[Teacher, Tensor] = field(default_factory=dict)
    bank_learned: np.ndarray | None = None


class Evaluator:
    """Turns the results of a forward pass into named scores.

    Attributes:
        task: Which pass feeds it: `features`, `detections` or `boxes`.
        needs: What it wants besides the queries: any of `labels`, `bank`, `views`, `many_views`.
    """

    task = "features"
    needs: frozenset[str] = frozenset({"labels", "bank"})

    def __call__(self, data: Any) -> dict[str, float]:
        raise NotImplementedError
