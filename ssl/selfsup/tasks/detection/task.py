"""The task of the detectors."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import logger, warn_once
from selfsup.data.batches.pictures import verify
from selfsup.data.dataset import BOXES, Dataset
from selfsup.data.formats import with_format
from selfsup.data.images import ImageSet
from selfsup.data.names import IMAGE_SUFFIXES
from selfsup.data.opening import all_files
from selfsup.data.readers.files import files_in
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections, category_ids_in, match_classes
from selfsup.errors import NoTargets, SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.detections import DetectionResults
from selfsup.registry import MODELS, TASKS
from selfsup.tasks.base import Task
from selfsup.tasks.definition import announced
from selfsup.tasks.description import Description
from selfsup.tasks.detection import writing
from selfsup.tasks.detection.answers import BoxAnswerer
from selfsup.tasks.detection.box_features import BoxPass
from selfsup.tasks.detection.detr import DETR
from selfsup.tasks.detection.detr_graph import QueryGraph
from selfsup.tasks.detection.drawing import draw
from selfsup.tasks.detection.graphs import DenseGraph, RegionGraph
from selfsup.tasks.detection.mistakes import side_by_side
from selfsup.tasks.detection.pipelines import DetectorPipeline, DetrPipeline
from selfsup.tasks.detection.predictor import BoxPredictor, ValidationPredictor
from selfsup.tasks.detection.scores import DetectionScores, metrics_for, score_detections
from selfsup.tasks.detection.slicing import Slicing
from selfsup.tasks.detection.two_stage import FasterRCNN
from selfsup.tasks.graph import Graph
from selfsup.tasks.inference import Prediction, infer
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Pipeline, Result
from selfsup.tasks.results import Example, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.sheets import contact_sheet

_SURE = 0.5


@TASKS.register_module("detection")
class DetectionTask(Task):
    kind = "detector"
    targets = BOXES
    evaluator_task = "detections"
    passes = {"boxes": BoxPass}
    monitors = ("bbox_mAP",)
    bench_scores = ("bbox_mAP", "bbox_mAP_50", "bbox_mAP_75", "segm_mAP")
    full_score = 1
    fixed_shapes = False
    any_size = True
    transfer_options = {"metrics": ("coco", "voc")}

    answerer = BoxAnswerer
    write = staticmethod(writing.write)

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        """Without an image size, the images' own is taken, between 320 and 640 px."""
        stated = data.image_size
        data = dataclasses.replace(data, image_size=stated or 640, crop_ratio=1.0)
        with contextlib.suppress(NoTargets):  # a user's own data set may still read this source
            data = self.opened(data)
            images = announced(self.splits(data)).train
            if stated is None and len(images):
                usual = np.median([max(image.size) for image in images.boxes.images])
                data = dataclasses.replace(data, image_size=int(np.clip(usual, 320, 640)))
            return with_format(data, images)
        return data

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        return build_evaluators(chosen or ["CocoMAP"])

    def describe(self, model: Any) -> Description:
        return Description(
            self.kind, model.preprocessing, model.classes, model.category_ids, model.size_divisor
        )

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        if postprocess != "full" and model.has_masks:
            warn_once("Masks are drawn in the boxes that NMS keeps, so this export has none.")
        if isinstance(model, DETR):
            return QueryGraph(model, postprocess)
        return (RegionGraph if isinstance(model, FasterRCNN) else DenseGraph)(model, postprocess)

    def pipeline(self, description: Description) -> type[Pipeline]:
        return DetrPipeline if description.detr else DetectorPipeline

    def predictor(
        self,
        model: LoadedModel,
        *,
        batch_size: int | None = None,
        slicing: Slicing | None = None,
        max_detections: int | None = None,
    ) -> BoxPredictor:
        if max_detections is not None:
            if max_detections < 1:
                raise SelfsupError(f"--max-detections must be positive, not {max_detections}.")
            if model.module is None:
                logger.info("An ONNX detector keeps the detection limit that it was exported with.")
            else:
                model.module.limit_detections(max_detections)
        return BoxPredictor(model, slicing, batch_size)

    def validation_predictor(self, model: Any, batch_size: int | None) -> BoxPredictor:
        return ValidationPredictor(self.load(model), batch_size=batch_size)

    def prepare(self, model: Description, images: ImageSet, *, metrics: Any = None) -> ImageSet:
        if metrics_for(metrics, images.boxes):
            match_classes([], model.classes, images.boxes)
        return images

    def score(
        self,
        model: Description,
        images: ImageSet,
        results: Sequence[Detections],
        *,
        metrics: Any = None,
        save_predictions: str | Path | None = None,
        max_detections: int | None = None,
    ) -> DetectionScores:
        """`metrics=[]` scores nothing, for saving predictions on images without labels.

        `max_detections` replaces the limit of the metric named `coco`.
        """
        truth = images.boxes
        if save_predictions is not None:
            ids = category_ids_in(truth, model.classes, model.category_ids)
            named = dataclasses.replace(truth, classes=model.classes, category_ids=ids)
            DetectionResults(named, results).save(save_predictions)
        # COCO's limit must exceed 10. Its default of 100 already counts all of fewer detections.
        limit = max_detections if (max_detections or 0) > 10 else None
        if metrics := metrics_for(metrics, truth, limit):
            results = match_classes(results, model.classes, truth)
        return score_detections(truth, results, metrics)

    def draw(self, model: Description, picture: np.ndarray, result: Detections) -> np.ndarray:
        sure = result.select(result.scores >= _SURE)
        return np.asarray(draw(picture, sure, model.classes, model.category_ids))

    def example(self, model: Description, images: ImageSet, prediction: Prediction) -> Example:
        truth, picture = images.boxes, images.pixels.picture(prediction.picture)
        return side_by_side(picture, truth, prediction.number, prediction.result, model.classes)

    def log_pictures(self, model: Any, data: DataSettings, images: int) -> dict[str, np.ndarray]:
        loaded, held_out = self.load(model), self.splits(data).queries
        first = held_out.subset(range(min(images, 4, len(held_out))))
        predictions = infer(self.predictor(loaded), first, skip_unreadable=True, workers=0)
        drawn = [
            self.draw(loaded.description, loaded.preprocessing.pixels.picture(picture), found)
            for _, picture, found, _ in predictions
        ]
        return {"predictions": contact_sheet([drawn], 400)}

    def images_to_predict(self, model: LoadedModel, source: Any, split: str | None) -> ImageSet:
        """For a detection set, also the unannotated images in the folders of its own."""
        dataset = model.data.source
        if split is not None or not (isinstance(dataset, Dataset) and dataset.targets == BOXES):
            return super().images_to_predict(model, source, split)
        paths = all_files(dataset).paths()
        folders = sorted({Path(path).parent for path in paths}) if os.path.isdir(source) else []
        beside = (path for folder in folders for path in files_in(folder, *IMAGE_SUFFIXES))
        return all_files(dataset, list(map(str, beside)))

    def workload(
        self,
        description: Description,
        data: ScoredSplit,
        scored: bool,
        class_ids: str | None = None,
    ) -> Workload:
        dataset = data.settings.source
        if not (scored and isinstance(dataset, Dataset) and dataset.targets == BOXES):
            return super().workload(description, data, scored)
        images, split = data.scored(dataset)
        facts, truth, count = {"split": split}, images.boxes, len(description.classes)
        if description.detr and description.classes == tuple(map(str, range(count))):
            facts["class_ids"], classes = _name_logits(count, truth, class_ids)
            description = dataclasses.replace(description, classes=classes)
        verify(self.prepare(description, images))

        def score(results: list[Result], *_: Any) -> dict[str, Any]:
            found = [Detections(**result) for result in results]
            found = [each.select(each.labels < len(description.classes)) for each in found]
            return {**facts, **self.score(description, images, found)}

        return Workload(images, score, [image.size[::-1] for image in truth.images])

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        kinds = ("bbox", "segm") if MODELS.lookup(model_type).has_masks else ("bbox",)  # type: ignore[attr-defined]
        coco = (f"{kind}_mAP{iou}" for kind in kinds for iou in ("", "_50", "_75"))
        return (*coco, "voc_mAP", "voc_mAP_11point")


def _name_logits(count: int, truth: Boxes, rule: str | None) -> tuple[str, tuple[str, ...]]:
    """Name the `count` logits of a DETR from elsewhere, by the `--class-ids` rule that it returns.

    By default a logit's number is a category id if all ids fit, as in models trained on COCO.
    """
    if rule is None:
        rule = "category" if not count or max(truth.category_ids) < count else "index"
        meaning = "category id N" if rule == "category" else "the Nth class"
        logger.info(f"Taking logit N for {meaning}. --class-ids changes that.")
    ids = truth.category_ids if rule == "category" else range(len(truth.classes))
    names = dict(zip(ids, truth.classes))
    return rule, tuple(names.get(number, "") for number in range(max(ids) + 1))
