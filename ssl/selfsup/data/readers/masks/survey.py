"""What a sample of a set's mask files holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.targets.mask_files import Coding, Runs, Stored, colour_values, read_runs

_MOST_KINDS = 1000  # of pixels in a file. Noise has more, and only the commonest are kept.
_THIN = 1.5  # the mean length of runs below which a value forms no areas


class MaskSurvey:
    """The values in up to `most` evenly spaced masks.

    Args:
        colours: The values of the colours that have a meaning.

    Attributes:
        pixels: How many pixels have each value. Those that are marked as no data are left out.
        no_data: The values that files mark as no data.
        files: The values of each file.
        thin: Values that form no areas: stray pixels, or what smoothing leaves along an edge.
        lossy: The path of a JPEG file, if there is one.
    """

    def __init__(self, masks: Sequence[Stored], most: int, colours: Collection[float]) -> None:
        sample = []
        for mask in masks[:: -(-len(masks) // most)]:
            try:
                sample.append(_distinct(read_runs(mask)))
            except UnreadableImage as error:  # reported where it is used
                failure = error
        if not sample:
            raise failure
        files = [runs for runs, _ in sample]
        indexed, clear = _is_indexed(files, colours), any(map(_has_black_paint, files))
        self.coding = Coding(indexed, _is_one_hot(files), clear)
        self.lossy = next((runs.path for runs in files if runs.lossy), "")
        self.pixels: Counter[float] = Counter()
        self.no_data: set[float] = set()
        self.files: list[set[float]] = []
        run_counts: Counter[float] = Counter()
        for runs, counts in sample:
            values = runs.values(self.coding)
            self.no_data.update(values[runs.no_data].tolist())
            own = [column[~runs.no_data].tolist() for column in (values, runs.lengths, counts)]
            self.files.append(set(own[0]))
            for value, length, count in zip(*own):
                self.pixels[value] += length
                run_counts[value] += count
        self.thin = {v for v, count in run_counts.items() if self.pixels[v] < _THIN * count}

    def between(self, low: float, high: float) -> int:
        """How many pixels have a value in this range."""
        return sum(count for value, count in self.pixels.items() if low <= value <= high)


def _distinct(runs: Runs) -> tuple[Runs, np.ndarray]:
    """All runs of the same pixel as one, and how many they were."""
    order = np.lexsort(runs.pixels.T)
    rows = np.nan_to_num(runs.pixels[order], nan=np.inf)
    starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(1)])
    lengths = np.add.reduceat(runs.lengths[order], starts)
    kept = np.argsort(-lengths, kind="stable")[:_MOST_KINDS]
    first = order[starts[kept]]
    runs = runs._replace(pixels=runs.pixels[first], no_data=runs.no_data[first])
    return runs._replace(lengths=lengths[kept]), np.diff(starts, append=len(order))[kept]


def _is_indexed(files: list[Runs], colours: Collection[float]) -> bool:
    """False if the palettes differ or have only known colours, or if other masks are coloured."""
    if any(np.ptp(runs.pixels[:, :3], axis=1).any() for runs in files if runs.pixels.shape[1] > 2):
        return False
    pairs = {
        pair
        for runs in files
        if runs.palette is not None
        for pair in zip(runs.pixels[:, 0], colour_values(runs.palette[runs.pixels[:, 0]]))
    }
    indices, used = dict(pairs).keys(), {colour for _, colour in pairs}
    is_known = len(used) == len(indices) and used <= set(colours)
    return len(indices) == len(pairs) and not is_known


def _has_black_paint(runs: Runs) -> bool:
    is_black, is_clear = ~runs.pixels[:, :-1].any(1), runs.pixels[:, -1] == 0
    return runs.alpha and bool(is_clear.any() and (is_black & ~is_clear).any())


def _is_one_hot(files: list[Runs]) -> bool:
    """Whether no pixel is marked in two bands. Pure red, green and blue are colours."""
    counts = {runs.pixels.shape[1] for runs in files}
    if len(counts) > 1 or counts == {1}:
        return False
    pixels = np.concatenate([runs.pixels[~runs.no_data] for runs in files])
    marks = np.unique(pixels[pixels != 0]).tolist()
    is_picture = (counts == {3} and marks != [1]) or (files[0].alpha and not pixels[:, :-1].any())
    return len(marks) == 1 and not is_picture and bool((pixels != 0).sum(1).max() == 1)
