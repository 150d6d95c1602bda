"""What a detector that is called from Python gives for one image."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from selfsup.data.targets import shapes
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.tasks.answers import Answer, Answerer, Shown
from selfsup.tasks.detection.drawing import draw
from selfsup.tasks.inference import Predictor


@dataclass(frozen=True, eq=False)
class DetectorResult(Answer):
    """The objects in one image, best first.

    Attributes:
        boxes: (K, 4) x1, y1, x2, y2 in the image's own pixels.
        scores: (K,) from 0 to 1.
        labels: (K,) class names.
        indices: (K,) places in `classes`.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    indices: np.ndarray = field(repr=False)
    _codes: list[shapes.Rle] | None = field(repr=False)

    @property
    def masks(self) -> list[np.ndarray] | None:
        """An (H, W) boolean array for each box, or None from a detector without masks."""
        return None if self._codes is None else [shapes.decode(code) > 0 for code in self._codes]

    def draw(self) -> Image.Image:
        found = Detections(self.boxes, self.scores, self.indices, self._codes)
        return draw(self._shown(), found, self.classes, range(len(self.classes)))


class BoxAnswerer(Answerer):
    def __init__(self, predictor: Predictor, *, threshold: float = 0.5) -> None:
        super().__init__(predictor)
        self.threshold, self._names = (
            checked_threshold(threshold),
            np.array(predictor.model.classes),
        )

    def __call__(self, result: Detections, shown: Shown) -> DetectorResult:
        order = np.argsort(-result.scores, kind="stable")
        sure = result.select(order[result.scores[order] >= self.threshold])
        codes = None if sure.masks is None else list(sure.masks)
        names, classes = self._names[sure.labels], self.description.classes
        return DetectorResult(classes, shown, sure.boxes, sure.scores, names, sure.labels, codes)

    def uncertainty(self, result: Detections) -> float:
        """How many boxes are expected to be on the wrong side of a score of one half."""
        return float(np.minimum(result.scores, 1 - result.scores).sum())


def checked_threshold(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise SelfsupError(f"--threshold is a score from 0 to 1, not {threshold}.")
    return threshold
