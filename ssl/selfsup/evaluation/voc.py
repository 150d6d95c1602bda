"""PASCAL VOC's mAP, by the rules of its development kit."""

from __future__ import annotations

import numpy as np

from selfsup.data.geometry import overlaps
from selfsup.data.targets.boxes import LabelledImage
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.evaluation.detections import ClassScores, DetectionEvaluator, DetectionResults
from selfsup.evaluation.outcomes import Measured, precision_effects
from selfsup.registry import EVALUATORS

_HIT, _FALSE, _IGNORED = 1, 0, -1


@EVALUATORS.register_module()
class VocMAP(DetectionEvaluator):
    """`voc_mAP` over all recall points (2010 on) and `voc_mAP_11point` (2007).

    A detection goes to the box of its class that it overlaps most. If a better one took that box it
    is a false positive; if the box is difficult or a crowd, it counts for nothing.

    Args:
        iou: Least overlap of a hit.
        inclusive: The devkit's pixels: a box from 1 to 10 is 10 wide, not 9.
        per_class: Also give `voc_AP_NAME` for each class.
    """

    def __init__(self, iou: float = 0.5, inclusive: bool = True, per_class: bool = False) -> None:
        if not 0 < iou <= 1:
            raise SelfsupError(f"VocMAP's iou must be above 0 and at most 1, not {iou}.")
        self.iou, self.per_class = iou, per_class
        self.margin = np.array([0, 0, 1, 1]) * inclusive

    def __call__(self, data: DetectionResults) -> dict[str, float]:
        found = data.detections
        outcomes = np.concatenate([self._match(*pair) for pair in zip(data.truth.images, found)])
        confidences = np.concatenate([item.scores for item in found])
        order = np.argsort(-confidences, kind="stable")
        outcomes, labels = outcomes[order], np.concatenate([item.labels for item in found])[order]
        owners = np.repeat(np.arange(len(found)), [len(item) for item in found])[order]
        wanted = [image.labels[image.counted] for image in data.truth.images]
        holders = np.repeat(np.arange(len(wanted)), [len(each) for each in wanted])
        truth, effects = np.concatenate(wanted), []
        classes = data.per_class["voc"] = {}
        for label, (name, count) in enumerate(zip(data.truth.classes, data.truth.class_counts())):
            if count:
                own = (labels == label) & (outcomes != _IGNORED)
                classes[name] = _curve(outcomes[own], count)
                positives = np.bincount(holders[truth == label], minlength=len(found))
                guesses = confidences[order[own]], outcomes[own], owners[own]
                effects.append(precision_effects(*guesses, positives))
        scores = Measured()
        for key in ("AP", "AP_11point"):
            mean = float(np.mean([own.scores[key] for own in classes.values()]))
            scores |= {f"voc_m{key}": data.outcomes(mean, effects)}
        if self.per_class:
            scores |= {f"voc_AP_{name}": own.scores["AP"] for name, own in classes.items()}
        return scores

    def _match(self, image: LabelledImage, found: Detections) -> np.ndarray:
        outcomes = np.full(len(found), _FALSE)
        if not len(found) or not len(image.boxes):
            return outcomes
        overlap = overlaps(found.boxes + self.margin, image.boxes + self.margin)
        overlap[found.labels[:, None] != image.labels] = -1
        order = np.argsort(-found.scores, kind="stable")
        order = order[overlap.max(1)[order] >= self.iou]
        targets = overlap.argmax(1)[order]
        outcomes[order[np.unique(targets, return_index=True)[1]]] = _HIT
        outcomes[order[~image.counted[targets]]] = _IGNORED
        return outcomes


def _curve(outcomes: np.ndarray, positives: int) -> ClassScores:
    hits = np.cumsum(outcomes)
    precision = hits / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    # In whole numbers, since 0.1 * 3 is above 0.3.
    first_reaching = np.searchsorted(10 * hits, np.arange(11) * positives)
    scores = {
        "AP": float(envelope[outcomes == _HIT].sum() / positives),
        "AP_11point": float(np.append(envelope, 0)[first_reaching].mean()),
    }
    return ClassScores(scores, (hits / positives)[outcomes == _HIT], envelope[outcomes == _HIT])
