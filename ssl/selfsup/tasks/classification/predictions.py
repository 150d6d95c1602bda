"""A classifier's scores for a set of images, and predictions.csv."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import warn_once
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import check_writable
from selfsup.tasks.classification.spreadsheet import path_cell, text_cell, write_csv
from selfsup.tasks.inference import Prediction, Predictor
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Predictions

FILE_NAME = "predictions.csv"
_HEADER = ("path", "label", "score")


class CropPredictor(Predictor):
    """Decodes only as much of each image as its centre crop needs, as validation does."""

    def batches(self, images: ImageSet, skip_unreadable: bool) -> tuple[BatchSet, int]:
        # Each image is read once, so a cache would only cost time.
        data = dataclasses.replace(self.model.data, cache_mb=0, skip_unreadable_val=skip_unreadable)
        return EvaluationSet(images, self.model.preprocessing, data), self.batch_size

    def __call__(self, pictures: Any) -> list[Result]:
        return [{"logits": row} for row in self.model.outputs(pictures)["logits"].float().numpy()]


def probabilities(logits: Tensor, multi_label: bool) -> np.ndarray:
    return (logits.sigmoid() if multi_label else logits.softmax(1)).numpy()


def write(
    model: LoadedModel,
    images: ImageSet,
    predictions: Iterable[Prediction],
    out: Path,
    *,
    threshold: float | None = None,
    top_k: int | None = None,
    multi_label: bool | None = None,
) -> Predictions:
    """A row for each label given, likeliest first. An image that gets none has an empty one."""
    multi_label = _is_multi_label(model, multi_label)
    if threshold is None:
        threshold = 0.5 if multi_label else 0.0
    if top_k is None:
        top_k = len(model.classes) if multi_label else 1
    if not 0 <= threshold <= 1:
        raise SelfsupError(f"--threshold must be from 0 to 1, not {threshold}.")
    if top_k < 1:
        raise SelfsupError(f"--top-k must be positive, not {top_k}.")
    target = out / FILE_NAME
    check_writable(target)
    kept = {each.number: each.result["logits"] for each in predictions}
    logits = torch.from_numpy(np.stack(list(kept.values())))
    if not logits.isfinite().all():
        raise SelfsupError(f"{model.name} gives scores that are not finite: it has diverged.")
    rows: list[tuple[str, str, str | float]] = []
    counts = collections.Counter[str]()
    for index, chances in zip(kept, probabilities(logits, multi_label)):
        path = path_cell(images.path(index))
        given = [c for c in np.argsort(-chances, kind="stable")[:top_k] if chances[c] >= threshold]
        rows += [(path, text_cell(model.classes[c]), round(float(chances[c]), 4)) for c in given]
        if not given:
            rows.append((path, "", ""))
        named = [model.classes[c] for c in (given if multi_label else given[:1])]
        counts.update(named or ["without a label"])
    write_csv(target, _HEADER, rows)
    commonest = ", ".join(f"{count:,} {name}" for name, count in counts.most_common(10))
    summary = f"Classified {len(kept):,} images: {commonest}{', ...' if len(counts) > 10 else '.'}"
    return Predictions(target, summary=summary)


def _is_multi_label(model: LoadedModel, asked: bool | None) -> bool:
    decoding = model.description.decoding
    if not decoding.get("calibrated"):
        warn_once(f"{model.name} was not calibrated, so its scores may be too sure or too modest.")
    recorded = decoding.get("multi_label")
    if recorded is None and asked is None:
        warn_once(
            f"{model.name} does not record whether an image may have several labels. Taking one "
            "an image; otherwise pass --multi-label."
        )
    if asked and recorded is False:
        raise SelfsupError(f"{model.name} learned one label an image. For more, use --top-k N.")
    return bool(recorded or asked)
