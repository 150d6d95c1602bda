"""The task of the segmenters."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.data.detection import is_detection_set
from selfsup.data.formats import with_format
from selfsup.data.segmentation import SegmentationSplits, is_mask_set
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.build import build_evaluators
from selfsup.registry import TASKS
from selfsup.tasks.base import Task
from selfsup.tasks.description import Description
from selfsup.tasks.graph import Graph, Outputs
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.results import TransferData, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.segmentation import (
    evaluating,
    patches,  # noqa: F401 (registers PatchKNN and its pass)
    predicting,
    validation,  # noqa: F401 (registers the models and their pass)
)
from selfsup.tasks.segmentation.pipeline import SegmenterPipeline

_LARGEST_DEFAULT_WINDOW = 512


class SegmenterGraph(Graph):
    """`logits` (N, classes, H, W), at the size of the input."""

    def outputs(self, images: Tensor) -> Outputs:
        return {"logits": self.model.logits(images)}

    def size_axes(self, name: str) -> tuple[int, ...]:
        return (2, 3)

    def decoding(self) -> dict[str, Any]:
        return {"scale": self.model.scale, "ignore_index": self.model.ignore_index}


@TASKS.register_module("segmentation")
class SegmentationTask(Task):
    kind = "segmenter"
    monitors = ("mIoU",)
    bench_scores = ("mIoU", "mDice")
    fixed_shapes = False
    any_size = True

    predict = staticmethod(predicting.predict)
    evaluate = staticmethod(evaluating.evaluate)
    showcase = staticmethod(evaluating.showcase)

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        images = SegmentationSplits(data.source, data).training().images
        side = data.image_size or data.tile
        if side is None:  # a window that holds each image, if they are small
            sizes, scale = images.sample_sizes(), dataset.get("scale")
            longest = sizes.max() * (scale if isinstance(scale, int | float) and scale > 0 else 1)
            side = min(_LARGEST_DEFAULT_WINDOW, 32 * int(np.ceil(longest / 32)))
        if isinstance(side, bool) or not isinstance(side, int) or side < 1:
            raise SelfsupError(f"The image size must be a positive whole number, but is {side!r}.")
        return with_format(dataclasses.replace(data, image_size=side, crop_ratio=1.0), images)

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        return build_evaluators(chosen or ["MeanIoU"])

    def describe(self, model: Any) -> Description:
        decoding = self.graph(model).decoding()
        return dataclasses.replace(
            super().describe(model), size_divisor=model.size_divisor, decoding=decoding
        )

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        return SegmenterGraph(model)

    def pipeline(self, description: Description) -> type[Pipeline]:
        return SegmenterPipeline

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        drawn = is_detection_set(data.data) and data.boxes(scored=False).has_masks
        if not (drawn or is_mask_set(data.data)):
            return super().workload(description, data, scored)
        work = evaluating.MaskWorkload(evaluating.true_masks(data, description), description)
        work.is_scored = scored
        return work

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ("mIoU", "mDice", "pixel_accuracy")

    def transfer_data(self, data: DataSettings, split: str | None) -> TransferData:
        splits = SegmentationSplits(data.source, data)
        scored, training = splits.open(split), splits.training()
        if set(scored.paths) & set(training.paths):
            raise SelfsupError(
                f"{scored.name} has training images. Choose a --split that is held out."
            )
        name = scored.split if scored.source == training.source else "val-data"
        return TransferData(scored.source, scored.split, name, scored.digest(), training.digest())
