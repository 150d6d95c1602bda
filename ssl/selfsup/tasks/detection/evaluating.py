"""A detector in any runtime, scored on a data set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from selfsup.console import logger, progress, warn_once
from selfsup.data.detection import Boxes, Detections, open_detection, pixels
from selfsup.data.images import FileSet
from selfsup.data.settings import DataSettings
from selfsup.data.targets.detections import category_ids_in, match_classes
from selfsup.errors import SelfsupError
from selfsup.evaluation.detections import DetectionResults
from selfsup.tasks.description import Description
from selfsup.tasks.detection.predictor import BoxPredictor
from selfsup.tasks.detection.scores import DetectionScores, metrics_for, score_detections
from selfsup.tasks.detection.slicing import Slicing, predictor_of
from selfsup.tasks.loaded import LoadedModel, in_batches
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Example, RunPictures, Showcase, Workload
from selfsup.tasks.scored_split import ScoredSplit

_EXAMPLES, _BOXES, _SURE = 6, 50, 0.5


def evaluate(
    model: LoadedModel,
    data: ScoredSplit,
    *,
    metrics: Any = None,
    save_predictions: str | Path | None = None,
    slicing: Slicing | None = None,
    max_detections: int | None = None,
    batch_size: int = 4,
) -> DetectionScores:
    """`metrics=[]` scores nothing, for saving predictions on images without labels.

    `max_detections` replaces the detector's limit, and that of the metric named `coco`.
    """
    predictor = predictor_of(model, slicing, max_detections)
    truth = data.boxes(scored=metrics != [])
    # COCO's limit must exceed 10, and its default counts all that such a detector keeps.
    evaluators = metrics_for(metrics, truth, max_detections if (max_detections or 0) > 10 else None)
    if evaluators:
        match_classes([], predictor.classes, truth)  # fails before the long pass, not after
    truth, found = _detect(predictor, truth, data.settings, batch_size)
    if save_predictions is not None:
        ids = category_ids_in(truth, predictor.classes, predictor.category_ids)
        named = replace(truth, classes=tuple(predictor.classes), category_ids=ids)
        DetectionResults(named, found).save(save_predictions)
    return score_detections(truth, found, evaluators, predictor.classes if evaluators else None)


def _detect(
    predictor: BoxPredictor, truth: Boxes, settings: DataSettings, batch_size: int
) -> tuple[Boxes, list[Detections]]:
    pixels.verify(truth, settings)
    skipped: list[tuple[str, str]] = []

    def pictures() -> Iterator[tuple[int, np.ndarray]]:
        for index, image in enumerate(progress(truth.images, "detecting", len(truth))):
            if (picture := pixels.load_to_score(image, settings, skipped)) is not None:
                yield index, picture

    found = {index: item for index, _, item in in_batches(predictor, pictures(), batch_size)}
    for path, reason in skipped:
        warn_once(f"Skipping unreadable image {path}: {reason}")
    return truth.subset(found), list(found.values())


def showcase(model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]) -> Showcase:
    predictor, truth = predictor_of(model), open_detection(str(data.source), None, data)
    data = replace(data, pixels=model.preprocessing.pixels)
    done: dict[int, Detections] = {}
    examples: list[Example] = []
    for index in np.random.default_rng(0).permutation(len(truth)).tolist():
        if enough(len(done)):
            break
        if (picture := pixels.load_to_score(truth.images[index], data, [])) is not None:
            (done[index],) = predictor([picture])
            if len(examples) < _EXAMPLES:
                examples.append(_example(truth.paths[index], picture, done[index], model))
    if not done:
        raise SelfsupError("none of the validation images can be read.")
    scores = score_detections(truth.subset(done), list(done.values()), ["coco"], model.classes)
    each = {name: own.scores["AP"] for name, own in scores.per_class["bbox"].items()}
    caption = f"Box AP on {len(done):,} of the {len(truth):,} validation images."
    return Showcase(examples, each, caption, full=1)


def _example(path: str, picture: np.ndarray, found: Detections, model: LoadedModel) -> Example:
    small = Image.fromarray(model.preprocessing.pixels.picture(picture))
    small.thumbnail((480, 480))
    # A young detector is sure of nothing: show its best few then.
    count = min(_BOXES, max(8, int((found.scores >= _SURE).sum())))
    found = found.select(np.argsort(-found.scores, kind="stable")[:count])
    boxes = found.boxes * np.tile(np.divide(small.size, picture.shape[1::-1]), 2)
    names = [model.classes[label] for label in found.labels]
    return Example(Path(path).name, np.asarray(small), boxes, found.scores, names)


class BoxWorkload(Workload):
    is_scored = True

    def __init__(self, truth: Boxes, model: Description, class_ids: str | None) -> None:
        self._truth = truth
        truth.require_boxes("score")
        pixels.verify(truth)
        super().__init__(FileSet(truth.paths))
        self._classes, self._facts = model.classes, {"split": truth.split}
        if model.detr and all(name == str(index) for index, name in enumerate(model.classes)):
            self._name_logits(len(model.classes), class_ids)
        match_classes([], self._classes, truth)  # fails before the timing, not after

    def sizes(self) -> list[tuple[int, int]]:
        return [(image.size[1], image.size[0]) for image in self._truth.images]

    def _name_logits(self, count: int, rule: str | None) -> None:
        """A DETR from elsewhere has no class names. Models trained on COCO use its ids."""
        ids, names = self._truth.category_ids, self._truth.classes
        if rule is None:
            rule = "category" if not count or max(ids) < count else "index"
            meaning = "category id N" if rule == "category" else "the Nth class"
            logger.info(f"Taking logit N for {meaning}. --class-ids changes that.")
        self._facts["class_ids"] = rule
        self._by_logit = dict(zip(ids if rule == "category" else range(len(ids)), range(len(ids))))
        self._classes = names

    def score(self, results: list[Result], run: RunPictures, batch_size: int) -> dict[str, Any]:
        found = [Detections(**result) for result in results]
        if "class_ids" in self._facts:
            found = [self._relabelled(item) for item in found]
        return self._facts | score_detections(self._truth, found, classes=self._classes)

    def _relabelled(self, found: Detections) -> Detections:
        labels = np.array([self._by_logit.get(n, -1) for n in found.labels.tolist()], np.int64)
        return replace(found, labels=labels).select(labels >= 0)
