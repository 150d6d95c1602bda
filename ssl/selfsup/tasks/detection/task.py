"""The task of the detectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from selfsup.console import warn_once
from selfsup.data.detection import is_detection_set, open_detection, pixels
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.formats import with_format
from selfsup.data.images import FileSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.build import build_evaluators
from selfsup.registry import MODELS, TASKS
from selfsup.tasks.base import Task
from selfsup.tasks.description import Description
from selfsup.tasks.detection import evaluating, predicting
from selfsup.tasks.detection.drawing import draw
from selfsup.tasks.detection.graphs import DenseGraph, RegionGraph
from selfsup.tasks.detection.pipelines import DetectorPipeline, DetrPipeline
from selfsup.tasks.detection.predictor import TorchPredictor
from selfsup.tasks.detection.two_stage import FasterRCNN
from selfsup.tasks.graph import Graph
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.results import TransferData, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.sheets import contact_sheet


@TASKS.register_module("detection")
class DetectionTask(Task):
    kind = "detector"
    monitors = ("bbox_mAP",)
    bench_scores = ("bbox_mAP", "bbox_mAP_50", "bbox_mAP_75", "segm_mAP")
    full_score = 1
    fixed_shapes = False
    any_size = True
    transfer_options = {"metrics": ("coco", "voc")}

    predict = staticmethod(predicting.predict)
    evaluate = staticmethod(evaluating.evaluate)
    showcase = staticmethod(evaluating.showcase)

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        data = dataclasses.replace(data, image_size=data.image_size or 640, crop_ratio=1.0)
        if not is_detection_set(data.source, data):  # the data set reads it, or says what is wrong
            return data
        training = DetectionSplits(data.source, data).training()
        return with_format(data, FileSet(training.paths, max_pixels=data.max_pixels))

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        return build_evaluators(chosen or ["CocoMAP"])

    def log_pictures(self, model: Any, data: DataSettings, images: int) -> dict[str, np.ndarray]:
        kind, drawn = model.preprocessing.pixels, []
        data = dataclasses.replace(data, skip_unreadable_val=True, pixels=kind)
        for labelled in open_detection(str(data.source), None, data).images[: min(images, 4)]:
            if (image := pixels.load_to_score(labelled, data, [])) is not None:
                (found,) = TorchPredictor(model)([image])
                sure = found.select(found.scores >= 0.5)
                shown = draw(kind.picture(image), sure, model.classes, model.category_ids)
                drawn.append(np.asarray(shown))
        return {"predictions": contact_sheet([drawn], 400)} if drawn else {}

    def describe(self, model: Any) -> Description:
        return Description(
            self.kind, model.preprocessing, model.classes, model.category_ids, model.size_divisor
        )

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        if postprocess != "full" and model.has_masks:
            warn_once("Masks are drawn in the boxes that NMS keeps, so this export has none.")
        return (RegionGraph if isinstance(model, FasterRCNN) else DenseGraph)(model, postprocess)

    def pipeline(self, description: Description) -> type[Pipeline]:
        return DetrPipeline if description.detr else DetectorPipeline

    def workload(
        self,
        description: Description,
        data: ScoredSplit,
        scored: bool,
        class_ids: str | None = None,
    ) -> Workload:
        if scored and is_detection_set(data.data, data.settings):
            return evaluating.BoxWorkload(data.boxes(), description, class_ids)
        return super().workload(description, data, scored)

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        kinds = ("bbox", "segm") if MODELS.lookup(model_type).has_masks else ("bbox",)  # type: ignore[attr-defined]
        coco = (f"{kind}_mAP{iou}" for kind in kinds for iou in ("", "_50", "_75"))
        return (*coco, "voc_mAP", "voc_mAP_11point")

    def transfer_data(self, data: DataSettings, split: str | None) -> TransferData:
        splits = DetectionSplits(data.source, data)
        scored, training = splits.open(split), splits.training()
        scored.require_boxes("score")
        if set(scored.paths) & set(training.paths):
            raise SelfsupError(
                f"{scored.name} has training images. Choose a --split that is held out."
            )
        name = scored.split if scored.source == splits.path else "val-data"
        return TransferData(scored.source, scored.split, name, scored.digest(), training.digest())
