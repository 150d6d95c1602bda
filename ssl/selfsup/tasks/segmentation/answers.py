"""What a segmenter that is called from Python gives for one image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from selfsup.tasks.answers import Answer, Answerer, Shown
from selfsup.tasks.segmentation.drawing import overlay
from selfsup.tasks.segmentation.predictor import MaskPredictor


@dataclass(frozen=True, eq=False)
class SegmenterResult(Answer):
    """The classes of one image's pixels.

    Attributes:
        mask: (H, W) places in `classes`, at the image's own size.
        scores: (H, W) probabilities of the likeliest class.
    """

    mask: np.ndarray
    scores: np.ndarray

    def draw(self) -> Image.Image:
        return Image.fromarray(
            overlay(self._shown(), self.mask, self.classes, max(self.mask.shape))
        )


class MaskAnswerer(Answerer):
    def __init__(self, predictor: MaskPredictor) -> None:
        super().__init__(predictor)
        predictor.keep_scores()

    def __call__(self, result: tuple[np.ndarray, np.ndarray], shown: Shown) -> SegmenterResult:
        return SegmenterResult(self.description.classes, shown, *result)

    def uncertainty(self, result: tuple[np.ndarray, np.ndarray]) -> float:
        """The share of the pixels that is expected to be wrong."""
        return 1 - float(result[1].mean())
