"""What a classifier that is called from Python gives for one image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from selfsup.tasks.answers import Answer, Answerer, Shown
from selfsup.tasks.classification.decisions import Decider
from selfsup.tasks.classification.sheets import captioned
from selfsup.tasks.inference import Predictor
from selfsup.tasks.pipeline import Result


@dataclass(frozen=True, eq=False)
class ClassifierResult(Answer):
    """The class of one image.

    Attributes:
        labels: The names of the classes that it is given, best first.
        scores: (C,) probabilities, in the order of `classes`.
        thresholds: The score from which a class is given, for the classes that have one.
        novelty, unfamiliar: Above 1 and true if the image is unlike the training images. They are
            None if the model has no record of those.
    """

    labels: list[str]
    scores: np.ndarray
    thresholds: dict[str, float]
    novelty: float | None
    unfamiliar: bool | None

    @property
    def label(self) -> str | None:
        """The best of `labels`. Only a model with several labels an image may give none."""
        return self.labels[0] if self.labels else None

    def draw(self) -> Image.Image:
        lines = [f"{name} {self.scores[self.classes.index(name)]:.2f}" for name in self.labels]
        return captioned(
            self._shown(), (lines or ["no label"]) + ["unfamiliar"] * bool(self.unfamiliar)
        )


class ClassAnswerer(Answerer):
    def __init__(self, predictor: Predictor, *, recall: Mapping[str, float] | None = None) -> None:
        super().__init__(predictor)
        self._decider = Decider(self.description, recall)

    def __call__(self, result: Result, shown: Shown) -> ClassifierResult:
        found, classes = self._decider(result), self.description.classes
        labels, thresholds = [classes[index] for index in found.labels], self._decider.thresholds
        return ClassifierResult(
            classes, shown, labels, found.scores, dict(thresholds), found.novelty, found.unfamiliar
        )
