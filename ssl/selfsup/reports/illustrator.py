"""Makes a report's pictures from a run's images and checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.views.preview import render_views
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import all_finite, label_ranks
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.neighbours import nearest
from selfsup.evaluation.outcomes import accuracy
from selfsup.registry import MODELS
from selfsup.reports.content import ClassChart, RunContent, Sample
from selfsup.reports.embedding import describe
from selfsup.storage.run_folder import load_last
from selfsup.tasks.base import task_of
from selfsup.tasks.results import Example
from selfsup.tasks.segmentation.patches import patch_strips
from selfsup.tasks.sheets import thumbnail
from selfsup.tasks.teaching.settings import Teaching

_SECONDS = 2.5  # of decoding and forward passes, since every training ends with a report
_FEWEST, _MOST = 64, 1500
_THUMBNAIL, _TILE = 96, 128
_PREDICTIONS = 6
_DENSE_FROM = 128  # pixels, below which a feature map has too few cells to look at


def _sheet_rows(sheet: np.ndarray) -> list[np.ndarray]:
    """A contact sheet's rows, which a page can lay out to fit its width."""
    count = len(sheet) // _TILE
    tops = np.linspace(0, len(sheet) - _TILE, count).round().astype(int)
    return [sheet[top : top + _TILE] for top in tops]


@dataclasses.dataclass
class Illustrator:
    """Adds pictures to `content`. What cannot be made is left out, with a note that says why.

    `open_encoder` and `open_model` open a checkpoint as `probe` and as `predict` do.
    """

    folder: Path
    content: RunContent
    source: str | None
    images: int | None
    device: torch.device
    open_encoder: Callable[..., Any]
    open_model: Callable[..., Any]

    def illustrate(self) -> None:
        config = self.content.config
        if not config:
            return
        with self._optional("pictures", "If the images have moved, name them with --data."):
            settings = {**config["data"], "cache_mb": 0, "skip_unreadable_val": True}
            if self.source:
                settings["source"] = self.source
            data = DataSettings.from_config(settings)
            known = config["model"]["type"] in MODELS.names()
            task = task_of(config["model"] if known else None)
            data, dataset = task.opened(data), config["train_dataloader"]["dataset"]
            if dataset.get("type") == "ViewDataset":
                with self._optional("views"):
                    sheet = render_views(dataset, data, count=6, tile=_TILE)
                    self.content.views = _sheet_rows(sheet)
            if task.has_head and self._show_predictions(data):
                return
            splits = open_splits(data)
            with self._optional("neighbours or map"):
                self._embed(splits.queries, splits.bank, data, task.has_head)

    @contextlib.contextmanager
    def _optional(self, what: str, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except (SelfsupError, OSError) as error:
            self.content.notes.append(f"No {what}: {error} {remedy}".strip())
        except (KeyError, TypeError) as error:
            self.content.notes.append(f"No {what}: config.json is not as expected ({error!r}).")

    def _last_checkpoint(self) -> Path:
        found = load_last(self.folder)
        if found is None:
            raise SelfsupError("the run has no checkpoint.")
        return found[0]

    def _enough(self, count: int, began: float, fewest: int) -> bool:
        if self.images is not None:
            return count >= self.images
        return count >= _MOST or (count >= fewest and time.monotonic() - began > _SECONDS)

    def _embed(
        self, queries: ImageSet, bank: ImageSet | None, data: DataSettings, saw_labels: bool
    ) -> None:
        checkpoints = {"After training": self._last_checkpoint()}
        if (self.folder / "initial.pth").is_file():
            checkpoints = {"Before training": self.folder / "initial.pth", **checkpoints}
        encoders = {t: self.open_encoder(p, data, str(self.device)) for t, p in checkpoints.items()}
        parts: dict[str, list[Tensor]] = {title: [] for title in encoders}
        preprocessing = encoders["After training"].preprocessing
        if preprocessing.image_size >= _DENSE_FROM or self.content.series("val/patch_knn_mIoU"):
            with self._optional("patch features"):
                self.content.patches = patch_strips(list(encoders.values()), queries)
        samples: list[Sample] = []
        held_out, began = 0, time.monotonic()
        # A small held-out set is filled up from the bank, to give its images neighbours.
        for images in [queries] if bank is None else [queries, bank]:
            dataset = EvaluationSet(images, preprocessing, data)
            order = np.random.default_rng(0).permutation(len(images))
            for start in range(0, len(order), 32):
                if self._enough(len(samples), began, _FEWEST):
                    break
                room = min(32, (self.images or _MOST) - len(samples))
                batch = dataset.batch(order[start : start + room].tolist())
                if len(batch["index"]):
                    for title, encoder in encoders.items():
                        parts[title].append(encoder(batch["inputs"].to(self.device)).cpu())
                    shown = preprocessing.pixels.picture(
                        batch["inputs"].permute(0, 2, 3, 1).numpy()
                    )
                    samples += map(_sample, [images] * len(shown), batch["index"].tolist(), shown)
            held_out = held_out or len(samples)
        if len(samples) < 2:
            raise SelfsupError("fewer than 2 images were read.")
        features = {title: torch.cat(rows) for title, rows in parts.items()}
        if not all_finite(*features.values()):
            raise SelfsupError("some features are NaN or infinite.")
        self.content.samples = samples
        self.content.embeddings = [describe(title, rows) for title, rows in features.items()]
        if self.content.class_scores is None and all(s.label is not None for s in samples):
            scored = held_out if saw_labels else len(samples)
            scores = [_accuracy_by_class(rows, samples, scored) for rows in features.values()]
            caption = (
                f"Nearest-neighbour accuracy in percent, estimated for {scored:,} images from a "
                f"sample of {len(samples):,}. For exact scores, use the PerClass evaluator."
            )
            self.content.class_scores = ClassChart(caption, 100, *reversed(scores))

    def _show_predictions(self, data: DataSettings) -> bool:
        """Add the model's predictions. False if its task shows none."""
        model, began = self.open_model(self._last_checkpoint(), str(self.device)), time.monotonic()
        scored = self.content.class_scores is not None

        def enough(count: int) -> bool:
            return self._enough(count, began, _PREDICTIONS) or (scored and count >= _PREDICTIONS)

        if (shown := task_of(model).showcase(model, data, enough)) is None:
            return False
        self.content.predictions = shown.examples
        self._show_pseudo_labels()
        if not scored and shown.class_scores:
            self.content.class_scores = ClassChart(shown.caption, shown.full, shown.class_scores)
        return True

    def _show_pseudo_labels(self) -> None:
        last = Teaching.of(self.content.config) and load_last(self.folder)
        if last and (state := last[1]["resume"]["hooks"].get("PoolHook.1")):
            by = f"labelled by the {state['labelled']}"
            self.content.pseudo_labels = [
                Example(f"{name}, {by}", pixels.numpy()) for name, pixels in state["examples"]
            ]


def _sample(images: ImageSet, index: int, shown: np.ndarray) -> Sample:
    label = None
    if images.classes and images.labels is not None and images.labels.ndim == 1:
        label = images.classes[images.labels[index]]
    return Sample(Path(images.path(index)).name, thumbnail(shown, _THUMBNAIL), label)


def _accuracy_by_class(features: Tensor, samples: list[Sample], held_out: int) -> dict[str, float]:
    """Leave-one-out kNN accuracy of each class, over the first `held_out` samples."""
    names, numbers = np.unique([str(sample.label) for sample in samples], return_inverse=True)
    labels, knn = torch.from_numpy(numbers), KNN()
    k = max(1, min(knn.ks[0], len(samples) // len(names) // 2))
    found = nearest(features[:held_out], features, k + 1)
    found.cosines[found.rows == torch.arange(held_out)[:, None]] = -torch.inf
    votes = torch.cat(list(knn.votes(found, labels, k + 1, len(names))))
    truth = labels[:held_out]
    right = label_ranks(votes, truth) == 0
    return {
        str(names[label]): accuracy(right[truth == label]).score
        for label in truth.unique().tolist()
    }
