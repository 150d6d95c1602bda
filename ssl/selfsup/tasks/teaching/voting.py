"""One result from several views of a picture, which is better than the model's on any one.

A student can learn nothing from its own plain predictions, but it can from these (data
distillation, Radosavovic et al., 2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.data import geometry
from selfsup.data.targets.detections import Detections
from selfsup.models.fuse import for_inference
from selfsup.tasks.base import task_of
from selfsup.tasks.inference import Predictor
from selfsup.tasks.segmentation.predictor import MaskPredictor

View = tuple[float, bool]  # a factor of size, and whether it is mirrored
ScoredMask = tuple[np.ndarray, np.ndarray]

PLAIN: Sequence[View] = [(1.0, False)]
_SAME_OBJECT = 0.55  # IoU


def views_for(model: Any, may_mirror: bool) -> Sequence[View]:
    if getattr(model, "has_masks", False):  # instance masks are not merged
        return PLAIN
    mirrored = [(1.0, True)] if may_mirror else []
    if model.task_name == "segmentation" and may_mirror:  # resizing blurs thin classes
        return [*PLAIN, *mirrored]
    return [*PLAIN, *mirrored, (1.2, may_mirror), (0.8, False)]


class VotingPredictor(Predictor):
    """Gives `Detections`, or a mask with each pixel's probability, from a model in eval mode."""

    def __init__(self, model: Any, views: Sequence[View]) -> None:
        task, side = task_of(model), model.preprocessing.image_size
        self._views, model = [], for_inference(model)
        for factor, mirrored in views:
            predictor = task.predictor(task.load(model, round(factor * side)))
            if isinstance(predictor, MaskPredictor):
                predictor.keep_scores()
            self._views.append((predictor, factor, -1 if mirrored else 1))
        super().__init__(self._views[0][0].model, self._views[0][0].batch_size)

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Any]:
        if isinstance(self._views[0][0], MaskPredictor):
            return [vote_pixels(list(self._masks(picture))) for picture in pictures]
        return [vote_boxes(own) for own in zip(*self._boxes(pictures))]

    def _boxes(self, pictures: Sequence[np.ndarray]) -> Any:
        for predictor, _, step in self._views:
            found = predictor([np.ascontiguousarray(picture[:, ::step]) for picture in pictures])
            for own, picture in zip(found, pictures if step < 0 else ()):
                own.boxes[:, ::2] = picture.shape[1] - own.boxes[:, 2::-2]
            yield found

    def _masks(self, picture: np.ndarray) -> Any:
        size = picture.shape[0], picture.shape[1]
        for predictor, factor, step in self._views:
            seen = np.ascontiguousarray(picture[:, ::step])
            (found,) = predictor([geometry.resize_sharply(seen, geometry.scaled(size, factor))])
            yield tuple(geometry.resize_mask(plane, size)[:, ::step] for plane in found)


def vote_boxes(views: Sequence[Detections]) -> Detections:
    """Each object gets the weighted mean of its boxes, and the mean of each view's best score."""
    if len(views) == 1:
        return views[0]
    boxes, scores, labels = (
        np.concatenate([getattr(view, name) for view in views])
        for name in ("boxes", "scores", "labels")
    )
    from_view = np.repeat(np.eye(len(views)), list(map(len, views)), 0)
    alike = (geometry.overlaps(boxes, boxes) > _SAME_OBJECT) & (labels[:, None] == labels)
    free, leaders = np.ones(len(scores), bool), []
    for best in np.argsort(-scores, kind="stable"):
        if free[best] and (own := alike[best] & free).any():
            free &= ~own
            boxes[best] = np.average(boxes[own], 0, scores[own] ** 2 + 1e-12)
            scores[best] = (scores[own, None] * from_view[own]).max(0).mean()
            leaders.append(best)
    return Detections(boxes, scores, labels).select(np.array(leaders, int))


def vote_pixels(views: Sequence[ScoredMask]) -> ScoredMask:
    """Each pixel gets the class with the most probability behind it, and the mean of that."""
    masks, scores = (np.stack(part) for part in zip(*views))
    support = np.stack([((masks == mask) * scores).mean(0) for mask in masks])
    return np.take_along_axis(masks, support.argmax(0)[None], 0)[0], support.max(0)
