"""Segmentation by nearest patches: the protocol of Hummingbird (Balažević et al., 2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.checks import positive, whole
from selfsup.evaluation.neighbours import nearest
from selfsup.evaluation.outcomes import Measured
from selfsup.evaluation.overlap import MeanIoU, Overlaps
from selfsup.registry import EVALUATORS


@EVALUATORS.register_module()
class PatchKNN(Evaluator):
    """Labels each held-out patch by its nearest labelled ones. Gives `patch_knn_mIoU`.

    Args:
        k, temperature: The neighbours that vote, by a softmax of their cosines.
        bank_size: At most this many labelled patches are kept.
        image_size: Images are shrunk to this longer side. Masks are scored at their own size.
        levels: The backbone's maps that are joined, on the finest one's grid. None: the last two.
        max_images: A seeded sample of this many images of each split is used.
    """

    task = "patches"

    def __init__(
        self,
        k: int = 30,
        temperature: float = 0.02,
        bank_size: int = 16384,
        image_size: int = 256,
        levels: Sequence[int] | None = None,
        max_images: int = 100,
    ) -> None:
        self.k, self.temperature = whole(self, "k", k), positive(self, "temperature", temperature)
        self.bank_size = whole(self, "bank_size", bank_size)
        self.image_size = whole(self, "image_size", image_size)
        self.levels, self.max_images = levels, whole(self, "max_images", max_images)

    def vote(self, queries: Tensor, bank: Tensor, shares: Tensor, device: str = "cpu") -> Tensor:
        """(Q, classes) from the `shares` (B, classes) of each bank patch's pixels, or NaN."""
        found = nearest(queries, bank, self.k, device=device)
        weights = (found.cosines / self.temperature).softmax(1)
        votes = torch.zeros(len(queries), shares.shape[1])
        for rows, weight in zip(found.rows.T, weights.T):
            votes += weight[:, None] * shares[rows]
        return votes

    def __call__(self, data: Overlaps | None) -> Measured:
        """None stands for features that are not finite."""
        if data is None:
            return Measured({"patch_knn_mIoU": math.nan})
        return Measured({"patch_knn_mIoU": MeanIoU()(data).outcomes["mIoU"]})


def patch_pixels(
    mask: np.ndarray, grid: tuple[int, int], cell: tuple[float, float], classes: int
) -> np.ndarray:
    """(patches, classes): each class's pixels in each patch, which covers `cell` of the mask's."""
    rows, columns = (
        np.minimum((np.arange(length) + 0.5) // side, count - 1).astype(np.int64)
        for length, side, count in zip(mask.shape, cell, grid)
    )
    counts = np.zeros((*grid, classes), np.int64)
    for row in range(grid[0]):
        strip = mask[rows == row]
        places = (columns * classes + strip)[strip >= 0]
        counts[row] = np.bincount(places, minlength=grid[1] * classes).reshape(-1, classes)
    return counts.reshape(-1, classes)


def draw_patches(pixels: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Up to `count` labelled rows of `pixels`. Those of the image's rarer classes are likelier."""
    weights = (pixels / np.sqrt(pixels.sum(0).clip(min=1))).sum(1)
    count = min(count, int(np.count_nonzero(weights)))
    if not count:
        return np.zeros(0, np.int64)
    return np.sort(generator.choice(len(pixels), count, replace=False, p=weights / weights.sum()))
