"""The task of the classifiers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.console import logger
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import NothingUnseen, Splits
from selfsup.evaluation.base import Evaluator
from selfsup.ops.device import device_of
from selfsup.registry import TASKS
from selfsup.tasks.base import Task, task_of
from selfsup.tasks.classification import predictions
from selfsup.tasks.classification.answers import ClassAnswerer
from selfsup.tasks.classification.decisions import Decider
from selfsup.tasks.classification.novelty import Novelty
from selfsup.tasks.classification.pool import refuse_objects
from selfsup.tasks.classification.rounds import SelfTrainPass
from selfsup.tasks.classification.scores import Accuracy, ClassifierScores
from selfsup.tasks.classification.sheets import thumbnail
from selfsup.tasks.description import Description
from selfsup.tasks.features.task import backbone_evaluators
from selfsup.tasks.graph import Graph, Outputs
from selfsup.tasks.inference import Prediction, Predictor, infer
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Example, Scores, Showcase
from selfsup.tasks.scored_split import ScoredSplit


class ClassifierGraph(Graph):
    """Calibrated `logits`, the `features` that they come from, and the image's `novelty`."""

    offsets: Tensor

    def __init__(self, model: Any, recall: Mapping[str, float] | None = None) -> None:
        super().__init__(model)
        self._recall = recall
        reference, device = model.fitted.novelty, device_of(model)
        self.novelty = None if reference is None else Novelty(reference).to(device)
        self.register_buffer("offsets", torch.tensor(model.fitted.offsets or 0.0, device=device))

    def outputs(self, images: Tensor) -> Outputs:
        model = self.model
        features = scaled = model.backbone(images)
        if not isinstance(model.norm, nn.Identity):  # the exporter cannot size one without weights
            norm = model.norm
            scaled = (features - norm.running_mean) * (norm.running_var + norm.eps).rsqrt()
        # Inside the last layer, which fp16 and int8 exports then find and leave in fp32.
        weight, bias = (p.detach() / model.temperature for p in model.head.parameters())
        logits = nn.functional.linear(scaled, weight, bias + self.offsets)
        more = {} if self.novelty is None else {"novelty": self.novelty(features, images)}
        return {"logits": logits, "features": features, **more}

    def is_comparable(self, name: str) -> bool:
        return name != "novelty"  # a difference of features, which magnifies their rounding

    def decoding(self) -> dict[str, Any]:
        if not self._recall:
            return _decoding(self.model)
        decider = Decider(task_of(self.model).describe(self.model), self._recall)
        logger.info(" ".join(decider.notes))
        return _decoding(self.model) | {"thresholds": decider.thresholds}


def _decoding(model: Any) -> dict[str, Any]:
    known = {} if model.multi_label is None else {"multi_label": model.multi_label}
    keys = ("thresholds", "cross_validated", "recall_curves")
    fitted = {key: value for key in keys if (value := getattr(model.fitted, key))}
    return {**known, "calibrated": model.calibrated, **fitted}


@TASKS.register_module("classification")
class ClassificationTask(Task):
    kind = "classifier"
    monitors = (
        *("head0_balanced", "head0_top1", "head0_mAP", "knn_balanced", "knn_top1", "knn_mAP"),
        *("linear_balanced", "linear_top1"),
    )
    bench_scores = ("top1", "mAP")
    examples = 24

    answerer = ClassAnswerer
    write = staticmethod(predictions.write)

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        return backbone_evaluators(data, chosen, learned_the_bank=True)

    def describe(self, model: Any) -> Description:
        return dataclasses.replace(super().describe(model), decoding=_decoding(model))

    def graph(
        self, model: Any, postprocess: str = "full", *, recall: Mapping[str, float] | None = None
    ) -> Graph:
        return ClassifierGraph(model, recall)

    def predictor(self, model: LoadedModel, *, batch_size: int | None = None) -> Predictor:
        return predictions.CropPredictor(model, batch_size, default_batch_size=64)

    def prepare(
        self, model: Description, images: ImageSet, *, recall: Mapping[str, float] | None = None
    ) -> ImageSet:
        Accuracy(images, model.classes, Decider(model, recall))  # refuses what does not fit
        return images

    def score(
        self,
        model: Description,
        images: ImageSet,
        results: Sequence[Result],
        *,
        recall: Mapping[str, float] | None = None,
    ) -> ClassifierScores:
        logits = torch.from_numpy(np.stack([result["logits"] for result in results]))
        return Accuracy(images, model.classes, Decider(model, recall)).explained(logits)

    def evaluate(self, model: LoadedModel, data: ScoredSplit, **options: Any) -> Scores:
        """On the labels that it has all learned, a model gives its cross-validated scores."""
        try:
            return super().evaluate(model, data, **options)
        except NothingUnseen:
            stored = dict(model.description.decoding.get("cross_validated", {}))
            if not stored or options.get("recall"):
                raise
        count, scores = stored.pop("images"), Scores()
        scores |= stored
        plain = " and without its thresholds" * ("thresholds" in model.description.decoding)
        scores.about = f"the {count:,} labelled images that it learned, cross-validated{plain}"
        return scores

    def example(self, model: Description, images: ImageSet, prediction: Prediction) -> Example:
        several = images.labels is not None and images.labels.ndim == 2
        decision, number = Decider(model, None, several)(prediction.result), prediction.number
        best = decision.labels[0] if decision.labels else decision.scores.argmax()
        said = f"{model.classes[best]} {decision.scores[best]:.2f}"
        return Example(f"{Path(images.path(number)).name}: {said}", thumbnail(images, number, 160))

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ("top1", "balanced_accuracy", "mAP")


@TASKS.register_module("selftrain")
class SelfTrainTask(ClassificationTask):
    passes = {"selftrain": SelfTrainPass}

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        refuse_objects(data := self.opened(data))
        if (seen := data.seen).resumed:  # the run may itself have learned its hold-out
            seen = dataclasses.replace(seen, learned=np.setdiff1d(seen.learned, seen.held))
        return super().open_data(dataclasses.replace(data, seen=seen), dataset)

    def showcase(
        self, model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]
    ) -> Showcase | None:
        """A model that has learned all its labels is shown on its pool, and is not scored."""
        if "cross_validated" not in model.description.decoding:
            return super().showcase(model, data, enough)
        pool = open_images(data.source, data)
        images = pool.subset(pool.sample_indices(self.examples))
        found = infer(self.predictor(model), images, skip_unreadable=True, workers=0)
        return Showcase([self.example(model.description, images, each) for each in found])

    def splits(self, data: DataSettings) -> Splits:
        return open_splits(data)

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ()  # it picks its result on the held-out images
