"""The task of the pretraining methods."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from selfsup.console import quoted
from selfsup.data.dataset import LABELS, Dataset
from selfsup.data.identity import among
from selfsup.data.opening import has_masks, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.build import build_evaluators, default_evaluators
from selfsup.registry import TASKS
from selfsup.storage.seen import Seen
from selfsup.tasks.base import Task
from selfsup.tasks.description import Description
from selfsup.tasks.features.pipeline import FeaturePipeline
from selfsup.tasks.features.validation import FeaturePass
from selfsup.tasks.features.workload import neighbour_workload
from selfsup.tasks.graph import Graph
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.results import Predictions, Scores, Workload
from selfsup.tasks.scored_split import ScoredSplit


@TASKS.register_module("features")
class FeatureTask(Task):
    kind = "backbone"
    bench_scores = ("knn_top1", "knn_top5", "knn_mAP")
    has_head = False
    passes = {"features": FeaturePass}

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        return backbone_evaluators(data, chosen)

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        return Graph(model)

    def pipeline(self, description: Description) -> type[Pipeline]:
        return FeaturePipeline

    def features(self, model: LoadedModel, images: Tensor) -> Tensor:
        outputs = model.outputs(images)
        return outputs.get("features", next(iter(outputs.values()))).float()

    def predict(
        self, model: LoadedModel, images: Any, out: Path, *_: Any, **__: Any
    ) -> Predictions:
        raise SelfsupError(
            f"{model.name} is a backbone, and has no head to predict with. Train one: selfsup "
            f"train linear (or fcos, or segment) --weights {quoted(model.name)} --data DIR"
        )

    def evaluate(self, model: LoadedModel, data: ScoredSplit, *_: Any, **__: Any) -> Scores:
        raise SelfsupError(
            f"{model.name} is a backbone, and has no head. To score it, run: "
            f"selfsup probe {quoted(model.name)} --data {quoted(data.data)}"
        )

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        source = data.settings.source
        labelled = isinstance(source, Dataset) and source.targets == LABELS and source.classes
        if scored and labelled and data.split is not None:
            raise SelfsupError(
                "A backbone is scored on the held-out images, so --split does not apply. Leave "
                "it out, or add --no-eval to only time that split."
            )
        if scored and labelled and sum(map(len, source.splits.values())) > 1:
            splits = open_splits(data.settings)
            if splits.bank is not None:
                bank = splits.bank.in_format(description.preprocessing.pixels)
                return neighbour_workload(splits.queries, bank, splits.query_split)
        return super().workload(description, data, scored)


def backbone_evaluators(
    data: DataSettings, chosen: Any, learned_the_bank: bool = False
) -> list[Evaluator]:
    """The `chosen` evaluators, or else those that suit the labels or masks of `data`."""
    splits = open_splits(data)
    labelled = splits.bank is not None
    if not chosen and not labelled and has_masks(data):
        chosen = ["PatchKNN", "RankMe", "Spread"]
    few = has_few(splits, data.seen) and not learned_the_bank
    return build_evaluators(chosen or default_evaluators(labelled, few), labelled)


def has_few(splits: Splits, seen: Seen) -> bool:
    """Whether so few labelled images are held out that leave-one-out scores should be added.

    A user's own val split may differ from the bank on purpose, so its limit is lower. They add
    little if the weights have learned from most of the bank, which they then leave out.
    """
    enough = 1000 if splits.query_split == "holdout" else 200
    if splits.bank is None or len(splits.queries) >= enough or len(splits.bank) > 10_000:
        return False
    is_unrecorded = seen.earlier is not None and seen.earlier.supervised
    return not is_unrecorded and among(splits.bank, seen.learned).mean() < 0.5
