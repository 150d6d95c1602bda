"""The mask of an image of any size, from overlapping windows.

Each pixel takes its class from the window whose centre is nearest. Logits are never kept for the
whole image, so memory does not grow with the number of classes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from selfsup.data.geometry import FIT, Size, Windows
from selfsup.errors import SelfsupError
from selfsup.tasks.description import Description
from selfsup.tasks.detection.slicing import Slicing
from selfsup.tasks.inference import Predictor
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Result
from selfsup.tasks.segmentation.pipeline import SegmenterPipeline

_BATCH_VALUES = 2**25  # the most logits in one pass; activations take about as much again


def windows_of(description: Description) -> Windows:
    """The windows that fill a segmenter's input at its scale."""
    scale, (height, width) = (description.decoding[key] for key in ("scale", "window"))
    if scale == FIT:
        return Windows(None)
    return Windows((max(1, int(height / scale)), max(1, int(width / scale))))


class MaskPredictor(Predictor):
    """Pictures in, masks of the same sizes out.

    Args:
        slicing: Replaces the model's window. Only its `size` and `overlap` apply.
        batch_size: Windows in one pass.
    """

    def __init__(
        self, model: LoadedModel, slicing: Slicing | None = None, batch_size: int | None = None
    ) -> None:
        self.model, self.windows = model, windows_of(model.description)
        if slicing is not None:
            self._use_slices(slicing)
        values = math.prod(model.pipeline.usual_size) * max(len(model.classes), 32)
        super().__init__(model, batch_size, max(1, min(8, _BATCH_VALUES // values)))

    def _use_slices(self, slicing: Slicing) -> None:
        if slicing != Slicing(slicing.size, slicing.overlap, batch_size=slicing.batch_size):
            raise SelfsupError("A segmenter's slices take only --slice-size and --slice-overlap.")
        model, size = self.model, (slicing.size, slicing.size)
        if (own := self.windows.size) is not None and model.pipeline.canvas is not None:
            size = min(slicing.size, own[0]), min(slicing.size, own[1])
        elif own is not None:  # keep the model's scale, by resizing its input to the slice
            side = math.ceil(slicing.size * model.description.decoding["scale"])
            steps = model.pipeline
            model.pipeline = type(steps)(steps.signature, model.description, side)
        self.windows = Windows(size, slicing.overlap)

    def keep_scores(self) -> None:
        """From now on, give each mask together with the probability of each pixel's class."""
        assert isinstance(self.model.pipeline, SegmenterPipeline)
        self.model.pipeline.with_scores = True

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Any]:
        sizes = [(picture.shape[0], picture.shape[1]) for picture in pictures]
        pieces = (p[window] for p, s in zip(pictures, sizes) for window, _ in self.windows.cut(s))
        results = self._run(pieces)
        return [self._join(size, results) for size in sizes]

    def _join(self, size: Size, results: Iterator[Result]) -> Any:
        own = list(islice(results, len(self.windows.cut(size))))
        whole = [self.windows.join(size, (part[key] for part in own)) for key in own[0]]
        return tuple(whole) if "scores" in own[0] else whole[0]

    def _run(self, pieces: Iterator[np.ndarray]) -> Iterator[Result]:
        while batch := list(islice(pieces, self.batch_size)):
            yield from self.model.run(batch)
