"""A classifier's scores for a set of images, and predictions.csv."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import warn_once
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.storage.outputs import reserve
from selfsup.tasks.classification.decisions import Decider, Decision
from selfsup.tasks.classification.spreadsheet import path_cell, text_cell, write_csv
from selfsup.tasks.inference import Prediction, Predictor
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Predictions

FILE_NAME = "predictions.csv"
_HEADER = ("path", "label", "score", "unfamiliar")


class CropPredictor(Predictor):
    """Decodes only as much of each image as its square needs, as validation does."""

    def batches(self, images: ImageSet, skip_unreadable: bool) -> tuple[BatchSet, int]:
        # Each image is read once, so a cache would only cost time.
        data = dataclasses.replace(self.model.data, cache_mb=0, skip_unreadable_val=skip_unreadable)
        return EvaluationSet(images, self.model.preprocessing, data), self.batch_size

    def __call__(self, pictures: Any) -> list[Result]:
        outputs = self.model.outputs(pictures)
        kept = {
            key: outputs[key].float().numpy() for key in ("logits", "novelty") if key in outputs
        }
        return [dict(zip(kept, rows)) for rows in zip(*kept.values())]


def write(
    model: LoadedModel,
    images: ImageSet,
    predictions: Iterable[Prediction],
    out: Path,
    *,
    threshold: float | None = None,
    top_k: int | None = None,
    multi_label: bool | None = None,
    recall: Mapping[str, float] | None = None,
) -> Predictions:
    """A row for each label given, the answer first. An image that gets none has an empty one."""
    decider = Decider(model.description, recall, _is_multi_label(model, multi_label))
    if threshold is not None and not 0 <= threshold <= 1:
        raise SelfsupError(f"--threshold must be from 0 to 1, not {threshold}.")
    if top_k is not None and top_k < 1:
        raise SelfsupError(f"--top-k must be positive, not {top_k}.")
    reserve(out, [FILE_NAME])
    rows: list[tuple[str | float, ...]] = []
    counts, flags = collections.Counter[str](), []
    for each in predictions:
        if not np.isfinite(each.result["logits"]).all():
            raise SelfsupError(f"{model.name} gives scores that are not finite: it has diverged.")
        decision = decider(each.result)
        given = _listed(decision, decider, model.classes, threshold, top_k)
        cells = [(text_cell(model.classes[c]), round(float(decision.scores[c]), 4)) for c in given]
        flags.append(decision.unfamiliar)
        flag = () if flags[-1] is None else ("yes" if flags[-1] else "no",)
        path = path_cell(images.path(each.number))
        rows += [(path, *own, *flag) for own in cells] or [(path, "", "", *flag)]
        named = [model.classes[c] for c in (given if decider.multi_label else given[:1])]
        counts.update(named or ["without a label"])
    write_csv(out / FILE_NAME, _HEADER[: len(rows[0])], rows)
    commonest = ", ".join(f"{count:,} {name}" for name, count in counts.most_common(10))
    said = [f"Classified {len(flags):,} images: {commonest}{', ...' if len(counts) > 10 else '.'}"]
    if any(flags):
        said.append(
            f"Marked as unlike the training images: {flags.count(True):,}. About 1% of ordinary "
            "images are."
        )
    return Predictions(out / FILE_NAME, summary=" ".join([*said, *decider.notes]))


def _listed(
    decision: Decision,
    decider: Decider,
    classes: Sequence[str],
    threshold: float | None,
    top_k: int | None,
) -> list[int]:
    """The classes that get a row. `threshold` is for those without one of their own."""
    scores, given = decision.scores, decision.labels
    if decider.multi_label and threshold is None:
        return given[:top_k]
    order = np.argsort(-scores, kind="stable").tolist()
    if not decider.multi_label:
        order = list(dict.fromkeys([*given, *order]))[: top_k or 1]
    limits = decider.thresholds
    return [c for c in order if scores[c] >= limits.get(classes[c], threshold or 0)][:top_k]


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
