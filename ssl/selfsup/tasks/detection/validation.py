"""The forward pass of a detector over its validation split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from selfsup.console import logger
from selfsup.data.batches.boxes import DetectionPictures
from selfsup.data.detection import Detections, pixels
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.settings import DataSettings
from selfsup.data.targets.detections import match_classes
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.detections import DetectionResults
from selfsup.evaluation.outcomes import Measured
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.tasks.collect import collect
from selfsup.tasks.detection.detector import Detector
from selfsup.tasks.detection.predictor import TorchPredictor
from selfsup.tasks.passes import Pass


class DetectionPass(Pass):
    name = "detections"

    def __init__(self, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any) -> None:
        super().__init__(evaluators, data, **options)
        self.images = DetectionSplits(data.source, data).validation()
        if not len(self.images):
            raise SelfsupError(
                f"{data.source} leaves no image to validate on. Add images or a val split, raise "
                "data.holdout, or set custom_hooks=[] to train without validation."
            )
        if any("labels" in evaluator.needs for evaluator in self.evaluators):
            self.images.require_boxes("validate on")
        pixels.verify(self.images, data)
        if self.images.split == "test":
            logger.info("There is no val split, so best.pth is being picked on test data.")

    def check(self, model: Any) -> None:
        if not isinstance(model, Detector):
            raise SelfsupError(
                f"Detection metrics need a detector, not {type(model).__name__}. "
                "To follow pretraining on a detection set, use the BoxKNN evaluator."
            )
        match_classes([], model.classes, self.images)

    def run(self, model: Any) -> dict[str, float]:
        predictor = TorchPredictor(model)

        def detect(batch: dict[str, Any]) -> list[tuple[int, Detections]]:
            sizes = [self.images.images[index].size for index in batch["index"]]
            return list(zip(batch["index"], predictor.run(batch["inputs"], sizes)))

        found = collect(
            DetectionPictures(self.images, predictor.image_size, self.data),
            detect,
            device=device_of(model),
            batch_size=self.batch_size or 4,
            workers=self.workers,
        )
        scores = Measured()
        with ranks.together():
            if found is not None:
                truth = self.images.subset(index for index, _ in found)
                detections = match_classes([item for _, item in found], model.classes, truth)
                results = DetectionResults(truth, detections)
                for evaluator in self.evaluators:
                    scores |= evaluator(results)
        return scores
