"""The task of the classifiers."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from selfsup.data.detection import is_detection_set
from selfsup.data.fingerprints import digest
from selfsup.data.images import ImageSet
from selfsup.data.names import is_image_name
from selfsup.data.opening import open_splits, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.errors import SelfsupError
from selfsup.registry import TASKS
from selfsup.tasks.base import Task
from selfsup.tasks.classification import calibration, selftrain  # noqa: F401 (they register)
from selfsup.tasks.classification.predictions import classify, probabilities, write_predictions
from selfsup.tasks.classification.scores import Accuracy, ClassifierScores, ScoredImages
from selfsup.tasks.classification.sheets import thumbnail
from selfsup.tasks.description import Description
from selfsup.tasks.features.task import FeatureTask
from selfsup.tasks.graph import Graph, Outputs
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import CropPipeline, Pipeline
from selfsup.tasks.results import Example, Predictions, Showcase, TransferData, Workload
from selfsup.tasks.scored_split import ScoredSplit

_SHOWCASE_IMAGES, _SHOWN = 500, 24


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
class ClassificationTask(FeatureTask):
    kind = "classifier"
    monitors = ("head0_top1", "head0_mAP", "knn_top1", "knn_mAP", "linear_top1")
    bench_scores = ("top1", "mAP")
    has_head = True

    def splits(self, data: DataSettings) -> Splits:
        """The run's parts, of which the `queries` are held out."""
        return supervised_splits(data)

    def describe(self, model: Any) -> Description:
        return dataclasses.replace(Task.describe(self, model), decoding=_decoding(model))

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        return ClassifierGraph(model)

    def pipeline(self, description: Description) -> type[Pipeline]:
        return CropPipeline

    def predict(
        self,
        model: LoadedModel,
        images: str | Path,
        out: Path,
        *,
        split: str | None = None,
        threshold: float | None = None,
        top_k: int | None = None,
        multi_label: bool | None = None,
        batch_size: int | None = None,
    ) -> Predictions:
        stated = {key: value for key, value in vars(model.data).items() if key != "source"}
        chosen = split and ScoredSplit(images, split, stated=stated)
        found = _labelled(chosen)[0] if chosen else model.open(images)
        return write_predictions(model, found, out, threshold, top_k, multi_label, batch_size)

    def evaluate(
        self, model: LoadedModel, data: ScoredSplit, *, batch_size: int | None = None
    ) -> ClassifierScores:
        images, split = _labelled(data)
        accuracy = Accuracy(images.in_format(model.preprocessing.pixels), model.classes)
        scores = accuracy.explained(*classify(model, images, data.settings, batch_size))
        scores.about = f"{scores.images:,} images of {data.data} ({split})"
        return scores

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        may_have_labels = not (is_image_name(data.data) or is_detection_set(data.data))
        if (scored or data.split) and may_have_labels and (labelled := data.labelled()):
            images, split = labelled
            return ScoredImages(images, description.classes, split) if scored else Workload(images)
        return Task.workload(self, description, data, scored)

    def showcase(
        self, model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]
    ) -> Showcase | None:
        queries = self.splits(data).queries
        if queries.labels is None:
            return None
        order = np.random.default_rng(0).permutation(len(queries))[:_SHOWCASE_IMAGES]
        count = next((n for n in range(4, len(order)) if enough(n)), len(order))
        images = queries.subset(order[:count]).in_format(model.preprocessing.pixels)
        settings = dataclasses.replace(data, skip_unreadable_val=True)
        logits, kept = classify(model, images, settings)
        scores = Accuracy(images, model.classes).explained(logits, kept)
        chances = probabilities(logits, queries.labels.ndim == 2)
        examples = [
            Example(
                f"{Path(images.path(index)).name}: {model.classes[row.argmax()]} {row.max():.2f}",
                thumbnail(images, index, 160),
            )
            for index, row in zip(kept[:_SHOWN].tolist(), chances)
        ]
        key = "AP" if queries.labels.ndim == 2 else "recall"
        by_class = {name: own[key] for name, own in scores.per_class.items() if key in own}
        return Showcase(examples, by_class, f"Each class's {key} on {len(kept):,} held-out images.")

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ("top1", "balanced_accuracy", "mAP")

    def transfer_data(self, data: DataSettings, split: str | None) -> TransferData:
        splits, source = self.splits(data), str(data.val_source or data.source)
        if splits.bank is None:
            raise SelfsupError(f"{data.source} has no class labels to learn from and hold out.")
        if split is None and splits.query_split == "holdout":
            split = "holdout"
        stated = {**vars(data), "val_source": None}
        scored, split = _labelled(ScoredSplit(source, split, stated=stated))
        if _files(scored) & _files(splits.bank):
            raise SelfsupError(
                f"{source} ({split}) has training images. Choose a --split that is held out."
            )
        name = "val-data" if data.val_source else split
        return TransferData(source, split, name, _digest(scored), _digest(splits.bank))


@TASKS.register_module("selftrain")
class SelfTrainTask(ClassificationTask):
    def splits(self, data: DataSettings) -> Splits:
        return open_splits(data)

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        return ()  # it picks its result on the held-out images


def _files(images: ImageSet) -> set[str]:
    return {os.path.realpath(images.path(index)) for index in range(len(images))}


def _digest(images: ImageSet) -> str:
    names = (os.path.basename(images.path(index)) for index in range(len(images)))
    return digest([images.classes, np.asarray(images.labels).tobytes(), *names])


def _labelled(data: ScoredSplit) -> Any:
    if (labelled := data.labelled()) is None:
        raise SelfsupError(f"Accuracy and --split need labels, and {data.data} has none.")
    return labelled
