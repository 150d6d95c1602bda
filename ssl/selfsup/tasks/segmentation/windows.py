"""The mask of an image of any size, from overlapping windows.

Each window answers for the pixels that are nearer to its centre than to a neighbour's. So only
the image and its mask grow with the image, however many classes there are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, product
from typing import TYPE_CHECKING

import numpy as np

from selfsup.data.segmentation.geometry import FIT, Size
from selfsup.errors import SelfsupError
from selfsup.tasks.description import Description
from selfsup.tasks.loaded import LoadedModel

if TYPE_CHECKING:
    from selfsup.tasks.detection.slicing import Slicing

Region = tuple[slice, slice]
_BATCH_VALUES = 2**25  # logits in a pass, and about as much again in activations


@dataclasses.dataclass(frozen=True)
class Windows:
    """How images are cut. `size` is in the image's pixels, and None takes each whole."""

    size: Size | None
    overlap: float = 0.2

    @classmethod
    def of(cls, description: Description) -> Windows:
        scale, (height, width) = (description.decoding[key] for key in ("scale", "window"))
        if scale == FIT:
            return cls(None)
        return cls((max(1, int(height / scale)), max(1, int(width / scale))))

    def cut(self, size: Size) -> list[tuple[Region, Region]]:
        """Each window, and the part of the image that it answers for."""
        rows, columns = (self._along(*pair) for pair in zip(size, self.size or size))
        return [((y, x), (own_y, own_x)) for (y, own_y), (x, own_x) in product(rows, columns)]

    def _along(self, length: int, side: int) -> list[tuple[slice, slice]]:
        side = min(side, length)
        gaps = math.ceil((length - side) / max(1, int(side * (1 - self.overlap))))
        starts = np.linspace(0, length - side, gaps + 1).round().astype(int).tolist()
        seams = [0, *((a + side + b) // 2 for a, b in pairwise(starts)), length]
        return [(slice(at, at + side), slice(*seams[n : n + 2])) for n, at in enumerate(starts)]

    def join(self, size: Size, parts: Iterable[np.ndarray]) -> np.ndarray:
        """One mask from the next of `parts`, which are in the order of `cut`."""
        mask = np.zeros((0, 0))
        for (window, own), part in zip(self.cut(size), parts):
            mask = mask if mask.size else np.empty(size, part.dtype)
            y, x = (slice(o.start - w.start, o.stop - w.start) for w, o in zip(window, own))
            mask[own] = part[y, x]
        return mask


class MaskPredictor:
    """Pictures in, masks of the same sizes out.

    Args:
        slicing: Replaces the model's window. Only its `size` and `overlap` apply.
        batch_size: Windows in one pass.
    """

    def __init__(
        self, model: LoadedModel, slicing: Slicing | None = None, batch_size: int | None = None
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise SelfsupError(f"The batch size must be positive, not {batch_size}.")
        self.model, self.windows = model, Windows.of(model.description)
        if slicing is not None:
            self._use(slicing)
        values = math.prod(model.pipeline.usual_size) * max(len(model.classes), 32)
        self.batch_size = batch_size or max(1, min(8, _BATCH_VALUES // values))

    def _use(self, slicing: Slicing) -> None:
        if slicing != type(slicing)(slicing.size, slicing.overlap, batch_size=slicing.batch_size):
            raise SelfsupError("A segmenter's slices take only --slice-size and --slice-overlap.")
        model, size = self.model, (slicing.size, slicing.size)
        if (own := self.windows.size) is not None and model.pipeline.canvas is not None:
            size = min(slicing.size, own[0]), min(slicing.size, own[1])
        elif own is not None:  # a larger slice is not shrunk: the window grows with it
            side = math.ceil(slicing.size * model.description.decoding["scale"])
            steps = model.pipeline
            model.pipeline = type(steps)(steps.signature, model.description, side)
        self.windows = Windows(size, slicing.overlap)

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        sizes = [(picture.shape[0], picture.shape[1]) for picture in pictures]
        pieces = (p[window] for p, s in zip(pictures, sizes) for window, _ in self.windows.cut(s))
        masks = self._run(pieces)
        return [self.windows.join(size, masks) for size in sizes]

    def _run(self, pieces: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        while batch := list(islice(pieces, self.batch_size)):
            yield from (result["mask"] for result in self.model.run(batch))
