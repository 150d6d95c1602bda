"""The task of the segmenters."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.data.dataset import MASKS
from selfsup.data.formats import with_format
from selfsup.data.geometry import resize, round_up
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import NoTargets, SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.overlap import count_pixels
from selfsup.models.fuse import for_inference
from selfsup.registry import TASKS
from selfsup.tasks.base import Task
from selfsup.tasks.definition import announced
from selfsup.tasks.description import Description
from selfsup.tasks.detection.slicing import Slicing
from selfsup.tasks.graph import Graph, Outputs
from selfsup.tasks.inference import Prediction, Predictor
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.results import Example, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.segmentation import writing
from selfsup.tasks.segmentation.answers import MaskAnswerer
from selfsup.tasks.segmentation.drawing import overlay
from selfsup.tasks.segmentation.patches import PatchPass
from selfsup.tasks.segmentation.pipeline import SegmenterPipeline
from selfsup.tasks.segmentation.predictor import MaskPredictor, windows_of
from selfsup.tasks.segmentation.scores import MaskScores, score_masks, window_workload

_LARGEST_DEFAULT_WINDOW = 512
_EXAMPLE_SIDE = 320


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
    targets = MASKS
    evaluator_task = "masks"
    passes = {"patches": PatchPass}
    monitors = ("mIoU",)
    bench_scores = ("mIoU", "mDice")
    fixed_shapes = False
    any_size = True

    answerer = MaskAnswerer
    write = staticmethod(writing.write)

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        if not (images := announced(self.splits(data := self.opened(data))).bank):
            raise SelfsupError(f"{data.source} has no image with a mask left to train on.")
        side = data.image_size or data.tile
        if side is None:  # small images fit into one window
            sizes, scale = images.sample_sizes(), dataset.get("scale")
            longest = sizes.max() * (scale if isinstance(scale, int | float) and scale > 0 else 1)
            side = min(_LARGEST_DEFAULT_WINDOW, round_up(int(np.ceil(longest)), 32))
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

    def predictor(
        self, model: LoadedModel, *, batch_size: int | None = None, slicing: Slicing | None = None
    ) -> MaskPredictor:
        return MaskPredictor(model, slicing, batch_size)

    def validation_predictor(self, model: Any, batch_size: int | None) -> Predictor:
        return super().validation_predictor(for_inference(model), batch_size)

    def prepare(self, model: Description, images: ImageSet, *, metrics: Any = None) -> ImageSet:
        """`metrics` are the evaluators of a ValidateHook. `evaluate` offers no others."""
        given = metrics if isinstance(metrics, list) else [metrics]
        if metrics is not None and {getattr(each, "task", None) for each in given} != {"masks"}:
            raise SelfsupError("The option 'metrics' is not for a segmenter. Leave it out.")
        images.masks.require_polygons()
        return images.with_targets(images.masks.in_classes(model.classes))

    def keep(self, images: ImageSet, prediction: Prediction) -> np.ndarray:
        assert prediction.mask is not None
        return count_pixels(prediction.mask, prediction.result, len(images.classes))

    def score(
        self,
        model: Description,
        images: ImageSet,
        results: Sequence[np.ndarray],
        *,
        metrics: Any = None,
    ) -> MaskScores:
        return score_masks(images, results, metrics)

    def draw(self, model: Description, picture: np.ndarray, result: Any) -> np.ndarray:
        return overlay(picture, result, model.classes, _EXAMPLE_SIDE)

    def example(self, model: Description, images: ImageSet, prediction: Prediction) -> Example:
        shown = images.pixels.picture(prediction.picture)
        left, right = (self.draw(model, shown, m) for m in (prediction.mask, prediction.result))
        truth, mistakes = prediction.mask, shown // 2
        assert truth is not None
        mistakes[(truth >= 0) & (truth != prediction.result)] = (255, 0, 0)
        gap, third = np.full_like(left[:, :4], 255), resize(mistakes, left.shape[:2])
        name = f"{Path(images.path(prediction.number)).name}: true, predicted, mistakes"
        return Example(name, np.hstack([left, gap, right, gap, third]))

    def scored_images(
        self, model: Description, data: ScoredSplit, **options: Any
    ) -> tuple[ImageSet, str]:
        # An export has no run's settings, so take the value that its description records.
        if data.settings.ignore_index == DataSettings.ignore_index:
            ignored = model.decoding["ignore_index"]
            data.settings = dataclasses.replace(data.settings, ignore_index=ignored)
        return super().scored_images(model, data, **options)

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        with contextlib.suppress(NoTargets):
            images, split = self.scored_images(description, data)
            work = window_workload(images, windows_of(description), split)
            return work if scored else dataclasses.replace(work, score=None)
        return super().workload(description, data, scored)

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ("mIoU", "mDice", "pixel_accuracy")
