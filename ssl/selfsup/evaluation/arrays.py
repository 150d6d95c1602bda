"""Array operations that several feature evaluators share."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from selfsup.console import warn_once
from selfsup.evaluation.outcomes import Outcomes, accuracy, precision_effects

ROWS = 4096
_ONEDNN_AVX512 = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def unit_rows(features: Tensor, out: Tensor | None = None) -> Tensor:
    """A float32 copy with rows of length 1, in `out` if given. Zero rows stay zero."""
    rows = features.to(torch.float32, copy=True) if out is None else out.copy_(features)
    # Untrained nets can give values whose squares leave float32's range.
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    rows.div_(largest.clamp_min(1e-37))
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp_min(1e-12))


def dot_products(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right.T` for large float32 matrices, in `out` if given."""
    # MKL leaves AVX-512 unused on AMD processors, and oneDNN does not.
    if left.is_cpu and _ONEDNN_AVX512 and len(left) >= 64:
        products = torch.nn.functional.linear(left.to_mkldnn(), right).to_dense()
        return products if out is None else out.copy_(products)
    return torch.mm(left, right.T, out=out)


def all_finite(*tensors: Tensor) -> bool:
    """Whether no value is NaN or infinite. Allocates nothing of the tensors' size."""
    return all(math.isfinite(end) for t in tensors if t.numel() for end in t.aminmax())


def nan_scores(keys: Iterable[str]) -> dict[str, float]:
    """What an evaluator returns for features that are not finite."""
    warn_once("Some features are NaN or infinite, so their scores are NaN.")
    return dict.fromkeys(keys, math.nan)


def sample_rows(count: int, limit: int, seed: int = 0) -> Tensor:
    """Up to `limit` of `count` row numbers, seeded and in order."""
    if count <= limit:
        return torch.arange(count)
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(count, limit, False)))


def rows_by_class(labels: Tensor, rng: np.random.Generator) -> list[Tensor]:
    """The shuffled row numbers of each class that occurs, by ascending class."""
    order = torch.from_numpy(rng.permutation(len(labels)))
    grouped, position = labels[order].sort(stable=True)
    counts = grouped.unique_consecutive(return_counts=True)[1]
    return list(order[position].split(counts.tolist()))


def folds(labels: np.ndarray, groups: np.ndarray | None, count: int, seed: int = 0) -> np.ndarray:
    """A number below `count` for each image: even within a class, and the same within a group."""
    units = np.arange(len(labels)) if groups is None else groups
    _, first, numbers = np.unique(units, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), labels[first]))
    return np.argsort(order)[numbers] % count


def label_ranks(scores: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before the true one in each row.

    It loses every tie, or the order of the classes' names would decide.
    """
    return scores.shape[1] - 1 - (scores < scores.gather(1, labels[:, None])).sum(1)


def average_precision(scores: Tensor, truth: Tensor, eleven_points: bool = True) -> float:
    """One class's AP, 0 to 1; NaN without positives. `truth`: 1 present, 0 absent, -1 ignore.

    VOC07 averages the best precision at 11 recalls. Otherwise it is the area under the steps.
    """
    counted = truth >= 0
    ranked, order = scores[counted].sort(descending=True)
    found = truth[counted][order].double().cumsum(0)
    if not len(found) or found[-1] == 0:
        return math.nan
    # Equal scores pass a threshold together, so their order earns nothing.
    ends = ranked.unique_consecutive(return_counts=True)[1].cumsum(0)
    found = found[ends - 1]
    precision = found / ends
    if eleven_points:
        return sum(float(precision[10 * found >= n * found[-1]].max()) for n in range(11)) / 11
    return float((precision * found.diff(prepend=found.new_zeros(1))).sum() / found[-1])


def mean_average_precision(
    scores: Tensor, truth: Tensor, eleven_points: bool = True, groups: np.ndarray | None = None
) -> Outcomes:
    """The mean AP in percent over the columns that have a positive."""
    each, effects = [], np.zeros(len(truth))
    for guesses, column in zip(scores.T, truth.T):
        if (column > 0).any():
            each.append(average_precision(guesses, column, eleven_points))
            known, present = np.flatnonzero(column >= 0), (column > 0).numpy()
            effects += precision_effects(guesses.numpy()[known], present[known], known, present)
    if not each:
        return Outcomes(math.nan, effects)
    return Outcomes(100 * float(np.mean(each)), 100 * effects / len(each), groups)


def class_outcomes(
    scores: Tensor, labels: Tensor, groups: np.ndarray | None = None, topk: Iterable[int] = (1, 5)
) -> dict[str, Outcomes]:
    """A classifier's `top1`, `top5` and so on, or its `mAP` with several labels an image."""
    if labels.ndim > 1:
        return {"mAP": mean_average_precision(scores, labels, False, groups)}
    # A class that the model does not know is a miss, and so is NaN.
    known = (labels < scores.shape[1]) & ~scores.isnan().any(1)
    ranks = label_ranks(scores, labels.long() * known)
    return {f"top{k}": accuracy(known & (ranks < k), groups) for k in topk}
