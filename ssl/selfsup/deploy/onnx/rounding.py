"""Rounding of weights whose errors cancel, the aim of SQuant (arXiv 2202.07471).

Neighbouring pixels are alike and activations are mostly positive, so the error of a layer's
output is mainly the sum of its weights' errors. Rounding each to the nearest lets that sum grow.
"""

from __future__ import annotations

import numpy as np


def round_balanced(weights: np.ndarray) -> np.ndarray:
    """Round each of `weights` (outputs, inputs, *kernel) up or down to a whole number.

    The sum of each kernel moves by less than 1, and that of each output by at most a half.
    """
    kernels = weights.astype(np.float64).reshape(*weights.shape[:2], -1)
    sums = kernels.sum(axis=2)
    kernel_totals = _apportion(sums, np.rint(sums.sum(axis=1)))
    return _apportion(kernels, kernel_totals).reshape(weights.shape)


def _apportion(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Whole numbers with `totals` along the last axis: the largest remainders are rounded up."""
    floors = np.floor(values)
    ranks = np.argsort(floors - values, axis=-1, kind="stable").argsort(axis=-1)
    return floors + (ranks < (totals - floors.sum(axis=-1))[..., None])
