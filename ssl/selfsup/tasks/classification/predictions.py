"""A classifier's scores for a set of images, and predictions.csv."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from selfsup.console import progress, warn_once
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.batches.loading import iterate
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import check_writable
from selfsup.tasks.classification.spreadsheet import path_cell, text_cell, write_csv
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.results import Predictions

FILE_NAME = "predictions.csv"
_HEADER = ("path", "label", "score")


def classify(
    model: LoadedModel, images: ImageSet, settings: DataSettings, batch_size: int | None = None
) -> tuple[Tensor, np.ndarray]:
    """(N, classes) logits, and the indices of the N images that could be read."""
    batch_size = 64 if batch_size is None else batch_size
    if batch_size < 1:
        raise SelfsupError(f"The batch size must be positive, not {batch_size}.")
    # Each image is read once, so a cache would only cost time.
    dataset = EvaluationSet(images, model.preprocessing, dataclasses.replace(settings, cache_mb=0))
    device = torch.device("cpu") if model.module is None else model.module.head.weight.device
    logits, kept = [], []
    with contextlib.closing(iterate(dataset, batch_size, device)) as batches:
        for batch in progress(batches, "classifying", -(-len(images) // batch_size)):
            for path, reason in batch.get("skipped", ()):
                warn_once(f"Skipping unreadable image {path}: {reason}")
            if len(batch["index"]):
                logits.append(model.outputs(batch["inputs"])["logits"].float())
                kept += batch["index"].tolist()
    if not kept:
        raise SelfsupError("No image can be read. `selfsup check` says why.")
    return torch.cat(logits), np.array(kept)


def probabilities(logits: Tensor, multi_label: bool) -> np.ndarray:
    return (logits.sigmoid() if multi_label else logits.softmax(1)).numpy()


def write_predictions(
    model: LoadedModel,
    images: ImageSet,
    out: Path,
    threshold: float | None,
    top_k: int | None,
    multi_label: bool | None,
    batch_size: int | None,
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
    settings = dataclasses.replace(model.data, skip_unreadable_val=True)
    logits, kept = classify(model, images, settings, batch_size)
    if not logits.isfinite().all():
        raise SelfsupError(f"{model.name} gives scores that are not finite: it has diverged.")
    rows: list[tuple[str, str, str | float]] = []
    counts = collections.Counter[str]()
    for index, chances in zip(kept.tolist(), probabilities(logits, multi_label)):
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
    return Predictions(target, len(kept), len(images) - len(kept), summary)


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
