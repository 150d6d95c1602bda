"""Scores that need no labels."""

from __future__ import annotations

import math
import os
from dataclasses import replace

import torch

from selfsup.console import warn_once
from selfsup.evaluation.arrays import ROWS, all_finite, nan_scores, sample_rows, unit_rows
from selfsup.evaluation.base import Evaluator, Features, Teacher
from selfsup.evaluation.checks import positive, whole
from selfsup.evaluation.neighbours import nearest
from selfsup.registry import EVALUATORS

_FEWEST = 5  # images. Fewer can lie close together, or far apart, by chance.


def _effective_rank(values: torch.Tensor) -> float:
    if not values.any():
        return 0.0
    shares = values / values.sum() + 1e-7
    return math.exp(-(shares * shares.log()).sum())


class _LabelFree(Evaluator):
    """One number, `key`, of the held-out features, or of the views that it `needs`."""

    needs: frozenset[str] = frozenset()
    key: str

    def measure(self, data: Features) -> float:
        raise NotImplementedError

    def __call__(self, data: Features) -> dict[str, float]:
        if not self.needs and len(data.queries) < 2:
            warn_once("Label-free scores need at least 2 validation images, so they are NaN.")
            return {self.key: math.nan}
        views = [view for need in self.needs for view in getattr(data, need)]
        if not all_finite(*views or [data.queries]):
            return nan_scores([self.key])
        return {self.key: self.measure(data)}


class _OfCollapse(_LabelFree):
    """A score that a verdict of collapse follows. The bank makes up for too few queries."""

    def __call__(self, data: Features) -> dict[str, float]:
        if len(data.queries) < _FEWEST and data.bank is not None:
            data = replace(data, queries=torch.cat([data.queries, data.bank.float()]))
        if len(data.queries) < _FEWEST:
            warn_once(f"{len(data.queries)} images are too few to measure {self.key}.")
            return {}
        return super().__call__(data)


@EVALUATORS.register_module()
class RankMe(_OfCollapse):
    """Effective rank (Garrido et al., 2023): exp of the entropy of the singular values' shares."""

    key = "rankme"

    def measure(self, data: Features) -> float:
        tall = data.queries if len(data.queries) >= data.queries.shape[1] else data.queries.T
        # The small Gram matrix has the squared singular values, at a fraction of an SVD's cost.
        gram = torch.zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
        for block in tall.split(ROWS):
            block = block.double()
            gram.addmm_(block.T, block)
        return _effective_rank(torch.linalg.eigvalsh(gram).clamp_min(0).sqrt())


@EVALUATORS.register_module()
class Spread(_OfCollapse):
    """Mean standard deviation of the L2-normalised features times sqrt(D) (Chen and He, 2021).

    0 when every image has the same feature; about 1 when they cover the sphere evenly.
    """

    key = "spread"

    def measure(self, data: Features) -> float:
        std = unit_rows(data.queries).std(0, correction=0)
        return float(std.mean()) * math.sqrt(len(std))


@EVALUATORS.register_module()
class Uniformity(_LabelFree):
    """log mean exp(-t |x - y|²) over pairs of normalised features (Wang and Isola, 2020).

    Lower is more even, and 0 is collapse. Larger sets are sampled down to `max_images`.
    """

    key = "uniformity"

    def __init__(self, t: float = 2.0, max_images: int = 10_000) -> None:
        self.t = positive(self, "t", t)
        self.max_images = whole(self, "max_images", max_images, least=2)

    def measure(self, data: Features) -> float:
        chosen = sample_rows(len(data.queries), self.max_images)
        points = unit_rows(data.queries[chosen].to(data.device))
        squares = points.square().sum(1)
        sums = []
        for start in range(0, len(points), 512):
            span = slice(start, start + 512)
            distances = torch.addmm(squares[span, None] + squares, points[span], points.T, alpha=-2)
            distances.diagonal(start).fill_(math.inf)
            sums.append(distances.clamp_min_(0).mul_(-self.t).logsumexp((0, 1)))
        return float(torch.stack(sums).logsumexp(0)) - math.log(len(points) * (len(points) - 1))


@EVALUATORS.register_module()
class Alignment(_LabelFree):
    """Mean |x - y|^alpha over two augmented views' normalised features (Wang and Isola, 2020)."""

    key, needs = "alignment", frozenset({"views"})

    def __init__(self, alpha: float = 2.0) -> None:
        self.alpha = positive(self, "alpha", alpha)

    def measure(self, data: Features) -> float:
        assert data.views is not None
        first, second = map(unit_rows, data.views)
        return float((first - second).norm(dim=1).pow(self.alpha).mean())


@EVALUATORS.register_module()
class LiDAR(_LabelFree):
    """The effective rank of the LDA matrix whose classes are images (Thilak et al., 2024).

    Args:
        delta: Added to the views' covariance, as a share of the features' mean variance.
    """

    key, needs = "lidar", frozenset({"many_views"})

    def __init__(self, delta: float = 1e-4) -> None:
        self.delta = positive(self, "delta", delta)

    def measure(self, data: Features) -> float:
        assert data.many_views is not None
        views = data.many_views.double()
        means = views.mean(0)
        between, within = means - means.mean(0), (views - means).flatten(0, 1)
        covariance = within.T @ within / (len(within) - len(means))
        covariance.diagonal().add_(self.delta * views.flatten(0, 1).var(0).mean() + 1e-300)
        # This (N, N) matrix has the same eigenvalues as the paper's (D, D) one.
        gram = between @ torch.linalg.solve(covariance, between.T)
        return _effective_rank(torch.linalg.eigvalsh(gram).clamp_min(0))


@EVALUATORS.register_module()
class ViewMatch(_LabelFree):
    """The percentage of views whose nearest, among one other view of each image, is its twin."""

    key, needs = "view_match", frozenset({"many_views"})

    def measure(self, data: Features) -> float:
        assert data.many_views is not None
        views = unit_rows(data.many_views.flatten(0, 1)).view_as(data.many_views)
        cosines = views @ views.roll(1, 0).mT
        matched = (cosines >= cosines.diagonal(0, 1, 2)[..., None]).sum(2) == 1
        return 100 * float(matched.double().mean())


@EVALUATORS.register_module()
class TeacherAgreement(_LabelFree):
    """The percentage of each image's k nearest that are also its k nearest for a `teacher`.

    Args:
        teacher: Any WEIGHTS but an ONNX file. Its features are computed once.
        image_size: For the teacher. None: the size that it was trained at.
    """

    key = "teacher_agreement"

    def __init__(self, teacher: str, image_size: int | None = None, k: int = 20) -> None:
        size = None if image_size is None else whole(self, "image_size", image_size)
        self.teacher, self.k = Teacher(os.fspath(teacher), size), whole(self, "k", k)

    def measure(self, data: Features) -> float:
        k = min(self.k, len(data.queries) - 1)
        ours, theirs = (
            nearest(features, features, k + 1, device=data.device).rows[:, 1:]
            for features in (data.queries, data.teachers[self.teacher])
        )
        return 100 * float((ours[:, :, None] == theirs[:, None]).any(2).double().mean())
