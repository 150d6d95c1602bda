"""How a search scores its candidates, all on the same labels, and how it stores the winner."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfsup.backbones.base import Backbone
from selfsup.data.dataset import LABELS
from selfsup.data.fingerprints import digest
from selfsup.data.formats import with_format
from selfsup.data.identity import image_keys, keys_of, mixed
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images, open_splits, resolve_settings
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.errors import NoTargets, SelfsupError
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.leave_one_out import ClassRanking
from selfsup.evaluation.outcomes import Measured, with_intervals
from selfsup.methods.distill_teacher import input_size
from selfsup.models.build import with_channels
from selfsup.registry import TASKS
from selfsup.storage.auto import Candidate, Search
from selfsup.storage.checkpoint import load_checkpoint, save_checkpoint
from selfsup.storage.export import save_native
from selfsup.storage.pixel_format import RGB
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.storage.seen import Seen
from selfsup.tasks.features.validation import FeaturePass
from selfsup.tasks.validation import TaskPass
from selfsup.weights.exporters.classification import state_of
from selfsup.weights.load import load_backbone
from selfsup.weights.whole_model import load_model

_MOST_SCORED = 300  # images with boxes or masks. More would take time from training.
_MOST_TIMED = 8


@dataclass(frozen=True)
class Commands:
    """What a search is made of, bound to its device and workers."""

    train: Callable[..., Any]
    open_encoder: Callable[..., Any]
    write_backbone: Callable[..., Any]
    device: torch.device
    workers: int | None


class Judge:
    """Scores candidates on the labels of --val-data that none of them has learned.

    Attributes:
        roles: The candidates that it can score.
        arguments: Those of `train` that all runs share.
        scored: The images that candidates are compared on, after `look`.
    """

    metric: str
    roles: tuple[str, ...]
    arguments: dict[str, Any]
    scored: list[ImageSet]

    def __init__(self, search: Search, commands: Commands, task: str) -> None:
        self.search, self.commands, self.task = search, commands, TASKS.build(task)
        request = search.request
        keys = {"source": request["val_data"], "image_size": request["image_size"]}
        self.labelled = self.task.opened(DataSettings.from_config(keys | request["data_keys"]))

    def look(self, seen: Seen) -> str:
        """Choose the images for models with the record `seen`. Returns a digest of their labels."""
        self.labelled = replace(self.labelled, seen=seen)
        splits, source = self._splits(), self.search.request["val_data"]
        if not splits.bank or not splits.queries:
            raise NoTargets(
                f"{source} has too few {self.task.targets} to judge by. --val-data needs at least "
                "two images with boxes, with masks or of one class."
            )
        self._refuse_test(splits)
        self.scored = self._to_score(splits)
        # Labels that a model has learned are not scored, so its record is part of the digest.
        parts = [
            (each.digest(), image_keys(each).tobytes(), np.asarray(each.groups).tolist())
            for each in self.scored
        ]
        return digest([*parts, seen.learned.tobytes() if self.task.targets == LABELS else ""])

    def _refuse_test(self, splits: Splits) -> None:
        if not splits.chooses:
            raise SelfsupError(
                f"The labels of {self.labelled.source} are a test split, which must not choose a "
                "winner. Give training or validation labels, and leave data.watch_test out."
            )

    def _splits(self) -> Splits:
        return self.task.splits(self.labelled)

    def _to_score(self, splits: Splits) -> list[ImageSet]:
        raise NotImplementedError

    def score(self, candidate: Candidate) -> tuple[Measured, float]:
        """Its scores, which only the first process gets, and its images a second."""
        raise NotImplementedError

    def deliver(self, winner: Candidate, out: Path) -> None:
        """Write the winning run's model, without what only resuming needs."""
        source = resolve_checkpoint(self.search.path(winner))
        content = load_checkpoint(source)
        content["seen"] = (Seen.of_checkpoint(content, source) | self._choosers()).to_dict()
        save_checkpoint({k: v for k, v in content.items() if k not in ("optimizer", "resume")}, out)

    def _choosers(self) -> Seen:
        """The record of the images that picked the winner, if there was a choice."""
        compared = [each for each in self.search.candidates if each.outcomes]
        return Seen(chose=keys_of(*self.scored)) if len(compared) > 1 else Seen()


class BackboneJudge(Judge):
    """Ranks backbones by their features. That trains nothing, so every label can be scored.

    Attributes:
        pool_size: The number of images that runs train on.
    """

    metric = "ranking_mAP"
    roles = ("start", "teacher", "try", "final")

    def __init__(self, search: Search, commands: Commands) -> None:
        super().__init__(search, commands, "features")
        request = search.request
        both = replace(self.labelled, source=request["data"], val_source=self.labelled.source)
        both = resolve_settings(self.task.opened(both))
        self._refuse_test(splits := open_splits(both))
        pool = splits.train
        self.pool_size, self._pixels = len(pool), with_format(both, pool).pixels or RGB
        self.labelled = replace(self.labelled, image_size=both.image_size)
        self.arguments = {key: request[key] for key in ("data", "val_data", "seed")}
        self.arguments["image_size"] = both.image_size

    def _splits(self) -> Splits:
        return open_splits(self.labelled)

    def _to_score(self, splits: Splits) -> list[ImageSet]:
        assert splits.bank is not None
        return [splits.bank, splits.queries]

    def _open(self, candidate: Candidate) -> tuple[Backbone, Any]:
        """Its backbone with the size, bands and scale that it is scored at, and its encoder."""
        backbone, data = load_backbone(self.search.path(candidate)), self.labelled
        if candidate.role == "teacher":
            data = replace(data, image_size=input_size(backbone, self.arguments["image_size"]))
        if backbone.in_channels != self._pixels.channels:  # convert it as training would
            backbone = with_channels(backbone, self._pixels.channels)
            backbone.preprocessing = backbone.preprocessing.with_pixels(self._pixels, True)
        encoder = self.commands.open_encoder(backbone, data)
        backbone.preprocessing = encoder.preprocessing
        return backbone, encoder

    def score(self, candidate: Candidate) -> tuple[Measured, float]:
        accuracy = "LeaveOneOut" if sum(map(len, self.scored)) <= 5000 else "KNN"
        evaluators = build_evaluators([ClassRanking(), accuracy])
        scoring = FeaturePass(evaluators, self.labelled, workers=self.commands.workers)
        return with_intervals(scoring.run(self._open(candidate)[1])), scoring.speed

    def deliver(self, winner: Candidate, out: Path) -> None:
        if winner.role == "classifier":
            return super().deliver(winner, out)
        backbone = self._open(winner)[0]
        seen = backbone.seen_images | self._choosers()
        save_native(backbone.spec, state_of(backbone), backbone.preprocessing, out, seen)
        self.commands.write_backbone(out, out)  # for its sidecar


class ModelJudge(Judge):
    """Scores detectors or segmenters on held-out images."""

    roles = ("fitted", "try", "final")

    def __init__(self, search: Search, commands: Commands) -> None:
        request = search.request
        super().__init__(search, commands, request["task"])
        self.metric = self.task.monitors[0]
        open_images(request["data"], self.labelled)  # a wrong path must not wait for the final run
        self.arguments = {"data": request["val_data"], "seed": request["seed"]}
        self.arguments |= {"image_size": request["image_size"]} if request["image_size"] else {}

    def _to_score(self, splits: Splits) -> list[ImageSet]:
        order = np.argsort(mixed(image_keys(splits.queries), 0), kind="stable")
        return [splits.queries.subset(np.sort(order[:_MOST_SCORED]))]

    def score(self, candidate: Candidate) -> tuple[Measured, float]:
        model = load_model(self.search.path(candidate)).to(self.commands.device)
        scoring = TaskPass(self.task, [], self.labelled, workers=self.commands.workers)
        scoring.images = images = self.scored[0]
        scores = with_intervals(scoring.run(model))
        loaded = self.task.load(model)
        timed = loaded.read(images.subset(range(min(len(images), _MOST_TIMED))))
        pictures, predictor = [picture for _, picture in timed], self.task.predictor(loaded)
        began = time.perf_counter()
        predictor(pictures)
        return scores, len(pictures) / (time.perf_counter() - began)
