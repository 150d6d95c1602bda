"""A segmenter's scores, from pixels counted at the resolution of each true mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.data.geometry import Size, Windows
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import Measured, with_intervals
from selfsup.evaluation.overlap import MeanIoU, Overlaps, count_pixels
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Scores, Table, Workload


class MaskScores(Scores):
    """Percentages. `per_class[name]` has `IoU`, `Dice` and the true `pixels`."""

    per_class: dict[str, dict[str, float]] = {}
    class_metric = "IoU in percent"

    def tables(self) -> list[Table]:
        lines = [
            [name, f"{own['pixels']:,}", f"{own['IoU']:.2f}", f"{own['Dice']:.2f}"]
            for name, own in self.per_class.items()
        ]
        means = self.rows(["mIoU", "mDice", "pixel_accuracy"])
        return [means, [["class", "pixels", "IoU", "Dice"], *lines]]


def overlaps_of(counts: Sequence[np.ndarray], images: ImageSet) -> Overlaps:
    if not any(each.any() for each in counts):
        raise SelfsupError(
            f"{images.masks.name} has no pixel to score: none can be read, or all have the value "
            "of data.ignore_index. Try `selfsup check`."
        )
    return Overlaps(np.stack(counts), images.classes)


def score_masks(
    images: ImageSet, counts: Sequence[np.ndarray], metrics: Sequence[Evaluator] | None = None
) -> MaskScores:
    overlaps, measured = overlaps_of(counts, images), Measured()
    for evaluator in metrics or [MeanIoU()]:
        measured |= evaluator(overlaps)
    scores = MaskScores(with_intervals(measured))
    scores.per_class = overlaps.per_class()
    scores.class_scores = {name: own["IoU"] for name, own in scores.per_class.items()}
    return scores


class _Pieces(ImageSet):
    """Every window of every image, in order."""

    def __init__(self, images: ImageSet, sizes: list[Size], windows: Windows) -> None:
        self.regions = [(n, at) for n, size in enumerate(sizes) for at, _ in windows.cut(size)]
        self._images, self.pixels, self._last = images, images.pixels, (-1, np.zeros(0))

    def __len__(self) -> int:
        return len(self.regions)

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        number, region = self.regions[index]
        if number != self._last[0]:
            self._last = number, self._images.load(number)
        return self._last[1][region]


def window_workload(images: ImageSet, windows: Windows, split: str) -> Workload:
    """`bench` times single windows, and scores the masks that they add up to."""
    sizes = images.masks.sizes()
    pieces = _Pieces(images, sizes, windows)

    def score(results: list[Result], *_: Any) -> dict[str, Any]:
        parts = (result["mask"] for result in results)
        counts = [
            count_pixels(images.masks.mask(row), windows.join(size, parts), len(images.classes))
            for row, size in enumerate(sizes)
        ]
        facts = {"split": split, "images": len(images), "windows": len(results)}
        return facts | score_masks(images, counts)

    shapes = [(y.stop - y.start, x.stop - x.start) for _, (y, x) in pieces.regions]
    return Workload(pieces, score, shapes)
