"""From a classifier's outputs to its answer: labels, thresholds and unfamiliar images. No torch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from selfsup.errors import SelfsupError, suggest
from selfsup.tasks.description import Description
from selfsup.tasks.pipeline import Result


class Decision(NamedTuple):
    """The answer for one image.

    Attributes:
        scores: (C,) probabilities.
        labels: The indices of the classes that it is given, best first.
        novelty: Above 1, it is unlike the training images. None if the model cannot tell.
    """

    scores: np.ndarray
    labels: list[int]
    novelty: float | None

    @property
    def unfamiliar(self) -> bool | None:
        return None if self.novelty is None else self.novelty > 1


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """(..., C) scores from logits."""
    if multi_label:
        return np.exp(-np.logaddexp(0, -logits))
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def recall_curves(
    scores: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> dict[str, dict[str, list[float]]]:
    """For each class, the scores of its images from the highest, and the false alarms at each.

    False alarms are the percentage of the other images that score at least as much.
    """
    curves = {}
    for index, name in enumerate(classes):
        truth = labels == index if labels.ndim == 1 else labels[:, index]
        own, others = (np.sort(scores[truth == flag, index]) for flag in (1, 0))
        if len(own):
            alarms = 100 * (len(others) - others.searchsorted(own)) / max(1, len(others))
            curves[name] = {
                "scores": own[::-1].tolist(),
                "false_alarms": alarms[::-1].round(2).tolist(),
            }
    return curves


def checked_recall(recall: Any, classes: Sequence[str]) -> dict[str, float]:
    """The share of each named class that is to be found."""
    if not isinstance(recall, Mapping):
        raise SelfsupError(f"recall is a dict such as {{'{classes[0]}': 0.9}}, not {recall!r}.")
    for name, share in recall.items():
        if str(name) not in classes:
            raise SelfsupError(f"--recall names no class: '{name}'. {suggest(str(name), classes)}")
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise SelfsupError(
                f"--recall takes a share above 0 and up to 1, such as {name}=0.9, not {share!r}."
            )
    return {str(name): float(share) for name, share in recall.items()}


class Decider:
    """Gives a class that has a threshold exactly to the images whose score reaches it.

    Args:
        recall: The share of each named class to find. It replaces that class's stored threshold.
        multi_label: For a model that does not record it.

    Attributes:
        thresholds: By class name. With several labels an image, the others have 0.5.
        notes: For each threshold, a sentence on what it finds and costs.
    """

    def __init__(
        self,
        description: Description,
        recall: Mapping[str, float] | None = None,
        multi_label: bool | None = None,
    ) -> None:
        decoding, classes = description.decoding, description.classes
        self.multi_label = bool(decoding.get("multi_label") or multi_label)
        self._curves = decoding.get("recall_curves", {})
        self._source = "cross-validated" if "cross_validated" in decoding else "held-out"
        self.thresholds: dict[str, float] = dict(decoding.get("thresholds", {}))
        if not all(n in classes and isinstance(t, Real) for n, t in self.thresholds.items()):
            raise SelfsupError(f"thresholds maps class names to scores, not {self.thresholds}.")
        asked = checked_recall(recall or {}, classes)
        self.thresholds |= {name: self._threshold(name, share) for name, share in asked.items()}
        self._limits = np.array([self.thresholds.get(name, np.nan) for name in classes])
        self.notes = [self._note(name, asked.get(name, 0)) for name in self.thresholds]

    def _threshold(self, name: str, share: float) -> float:
        """A new image outscores the k-th of n known ones k times in n + 1."""
        if name not in self._curves:
            raise SelfsupError(
                f"--recall needs scores of '{name}' images that the model did not learn, and it "
                "has stored none. Train it again, with at least two images of that class."
            )
        scores = self._curves[name]["scores"]
        return scores[min(len(scores), math.ceil(share * (len(scores) + 1) - 1e-9)) - 1]

    def _note(self, name: str, asked: float) -> str:
        text = f"{name} is given from a score of {self.thresholds[name]:.3g}."
        curve = self._curves.get(name, {"scores": []})
        if self.thresholds[name] not in curve["scores"]:  # the user wrote it into the JSON
            return text
        count = len(curve["scores"])
        found = sum(score >= self.thresholds[name] for score in curve["scores"])
        text += (
            f" That finds {found} of its {count} {self._source} images, and raises a false alarm "
            f"on {curve['false_alarms'][found - 1]:.3g}% of the others."
        )
        if asked > (promised := count / (count + 1)):
            text += f" So few images promise only a recall of {promised:.0%}: label more of them."
        return text

    def given(self, scores: np.ndarray) -> np.ndarray:
        """(N, C) flags of the labels that are given, for (N, C) `scores`."""
        if self.multi_label:
            return scores >= np.nan_to_num(self._limits, nan=0.5)
        merit = scores
        if self.thresholds:
            # First the classes that reach their thresholds, then those that have none.
            ratios = scores / np.maximum(self._limits, 1e-30)
            merit = np.where(np.isnan(self._limits), scores, ratios + np.where(ratios < 1, -2, 1))
        return merit.argmax(1)[:, None] == np.arange(scores.shape[1])

    def __call__(self, result: Result) -> Decision:
        scores = probabilities(np.asarray(result["logits"]), self.multi_label)
        given = np.flatnonzero(self.given(scores[None])[0])
        labels = given[np.argsort(-scores[given], kind="stable")].tolist()
        return Decision(scores, labels, float(result["novelty"]) if "novelty" in result else None)
