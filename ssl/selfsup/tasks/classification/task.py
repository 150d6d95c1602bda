"""The task of the classifiers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.data.images import ImageSet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.evaluation.base import Evaluator
from selfsup.registry import TASKS
from selfsup.tasks.base import Task
from selfsup.tasks.classification import calibration, predictions, selftrain  # noqa: F401
from selfsup.tasks.classification.scores import Accuracy, ClassifierScores
from selfsup.tasks.classification.sheets import thumbnail
from selfsup.tasks.description import Description
from selfsup.tasks.features.task import backbone_evaluators
from selfsup.tasks.graph import Graph, Outputs
from selfsup.tasks.inference import Prediction, Predictor
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Example


class ClassifierGraph(Graph):
    """Calibrated `logits`, and the `features` that they come from."""

    def outputs(self, images: Tensor) -> Outputs:
        model = self.model
        features = scaled = model.backbone(images)
        if not isinstance(model.norm, nn.Identity):  # the exporter cannot size one without weights
            norm = model.norm
            scaled = (features - norm.running_mean) * (norm.running_var + norm.eps).rsqrt()
        # Inside the last layer, which fp16 and int8 exports then find and leave in fp32.
        weight, bias = (p.detach() / model.temperature for p in model.head.parameters())
        return {"logits": nn.functional.linear(scaled, weight, bias), "features": features}

    def decoding(self) -> dict[str, Any]:
        return _decoding(self.model)


def _decoding(model: Any) -> dict[str, Any]:
    known = {} if model.multi_label is None else {"multi_label": model.multi_label}
    return {**known, "calibrated": model.calibrated}


@TASKS.register_module("classification")
class ClassificationTask(Task):
    kind = "classifier"
    monitors = ("head0_top1", "head0_mAP", "knn_top1", "knn_mAP", "linear_top1")
    bench_scores = ("top1", "mAP")
    examples = 24

    write = staticmethod(predictions.write)

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        return backbone_evaluators(data, chosen, learned_the_bank=True)

    def describe(self, model: Any) -> Description:
        return dataclasses.replace(super().describe(model), decoding=_decoding(model))

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        return ClassifierGraph(model)

    def predictor(self, model: LoadedModel, *, batch_size: int | None = None) -> Predictor:
        return predictions.CropPredictor(model, batch_size, default_batch_size=64)

    def prepare(self, model: Description, images: ImageSet) -> ImageSet:
        Accuracy(images, model.classes)  # refuses classes that do not fit
        return images

    def score(
        self, model: Description, images: ImageSet, results: Sequence[Result]
    ) -> ClassifierScores:
        logits = torch.from_numpy(np.stack([result["logits"] for result in results]))
        return Accuracy(images, model.classes).explained(logits, np.arange(len(logits)))

    def example(self, model: Description, images: ImageSet, prediction: Prediction) -> Example:
        logits, number = torch.from_numpy(prediction.result["logits"]), prediction.number
        several = images.labels is not None and images.labels.ndim == 2
        (chances,) = predictions.probabilities(logits[None], several)
        said = f"{model.classes[chances.argmax()]} {chances.max():.2f}"
        return Example(f"{Path(images.path(number)).name}: {said}", thumbnail(images, number, 160))

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ("top1", "balanced_accuracy", "mAP")


@TASKS.register_module("selftrain")
class SelfTrainTask(ClassificationTask):
    def splits(self, data: DataSettings) -> Splits:
        return open_splits(data)

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ()  # it picks its result on the held-out images
