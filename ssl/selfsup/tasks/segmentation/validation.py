"""The forward pass of a segmenter over its validation split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.console import logger
from selfsup.data.batches.masks import MaskedPictures
from selfsup.data.segmentation import SegmentationSplits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import Measured
from selfsup.evaluation.overlap import count_pixels
from selfsup.models.fuse import for_inference
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.tasks.base import task_of
from selfsup.tasks.collect import collect
from selfsup.tasks.loaded import TorchModel
from selfsup.tasks.passes import Pass
from selfsup.tasks.segmentation.evaluating import overlaps_of
from selfsup.tasks.segmentation.segmenter import PixelClassifier
from selfsup.tasks.segmentation.windows import MaskPredictor


class MaskPass(Pass):
    name = "masks"

    def __init__(self, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any) -> None:
        super().__init__(evaluators, data, **options)
        with ranks.together():
            self.images = SegmentationSplits(data.source, data).validation()
            self.images.verify()
        if not len(self.images):
            raise SelfsupError(
                f"{data.source} leaves no image to validate on. Add images or a val split, raise "
                "data.holdout, or set custom_hooks=[] to train without validation."
            )
        if self.images.split == "test":
            logger.info("There is no val split with masks, so best.pth is picked on test data.")

    def check(self, model: Any) -> None:
        if not isinstance(model, PixelClassifier):
            raise SelfsupError(
                "MeanIoU scores a segmenter, in training or by `selfsup evaluate`. To score a "
                "backbone on masks, use the PatchKNN evaluator."
            )
        self.images.in_classes(model.classes)

    def run(self, model: Any) -> dict[str, float]:
        self.check(model)
        truth = self.images.for_model(model.classes, model.preprocessing.pixels)
        loaded = TorchModel(task_of(model), for_inference(model))
        predictor = MaskPredictor(loaded, batch_size=self.batch_size)

        def count(batch: dict[str, Any]) -> list[np.ndarray]:
            pairs = zip(batch["labels"], predictor(batch["inputs"]))
            return [count_pixels(mask, found, len(truth.classes)) for mask, found in pairs]

        counts = collect(
            MaskedPictures(truth, self.data.skip_unreadable_val),
            count,
            device=device_of(model),
            batch_size=truth.fitting_batch(predictor.batch_size),
            workers=self.workers,
        )
        scores = Measured()
        with ranks.together():
            if counts is not None:
                overlaps = overlaps_of(counts, truth)
                for evaluator in self.evaluators:
                    scores |= evaluator(overlaps)
        return scores
