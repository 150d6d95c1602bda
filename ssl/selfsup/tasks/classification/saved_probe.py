"""A linear probe kept as a classifier, with no training run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import logger
from selfsup.data.identity import among
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings, absolute
from selfsup.errors import SelfsupError
from selfsup.evaluation import names
from selfsup.evaluation.calibration import Unseen
from selfsup.evaluation.linear import unseen_scores
from selfsup.evaluation.outcomes import with_intervals
from selfsup.models.build import with_channels
from selfsup.models.classifier import Classifier
from selfsup.storage.checkpoint import save_checkpoint
from selfsup.storage.file_kinds import is_onnx
from selfsup.storage.outputs import check_output, output_file
from selfsup.tasks.classification import novelty
from selfsup.tasks.classification.calibration import adopt, assess, decider_of, some_of
from selfsup.tasks.classification.decisions import checked_recall
from selfsup.tasks.classification.heads import fit_head
from selfsup.tasks.classification.pool import few_labels
from selfsup.tasks.features.embedding import finite, forward_all
from selfsup.version import __version__
from selfsup.weights.load import load_backbone


def check_target(weights: Any, settings: DataSettings, target: Path, recall: Any) -> None:
    """Refuse early if `save_probe` would fail, or would overwrite other weights."""
    if target.suffix.lower() != ".pth":
        raise SelfsupError(f"--save takes a file named like classifier.pth, not {target}.")
    if not isinstance(weights, str | os.PathLike) or is_onnx(os.fspath(weights)):
        raise SelfsupError("--save needs the path or name of torch weights, and no ONNX file.")
    check_output(target, "probe", weights)
    if (bank := open_splits(settings).bank) is None:
        raise SelfsupError(f"--save needs labels to fit a head on, and {settings.source} has none.")
    checked_recall(recall or {}, bank.classes)


def save_probe(
    weights: Any, encoder: Any, settings: DataSettings, target: Path, recall: Any, **loading: Any
) -> None:
    """Fit a head, on all labels if they are few and else on the bank, and write a checkpoint.

    Args:
        encoder: What computes the features of `weights`, and says how its images are prepared.
    """

    def embedded(images: ImageSet) -> tuple[ImageSet, Tensor, Tensor]:
        features, kept = forward_all(encoder, images, settings, **loading)
        images = images.subset(kept.numpy())
        return images, finite(features), torch.tensor(images.labels)

    splits = open_splits(settings)
    few = few_labels(splits, settings)
    assert splits.bank is not None
    bank, features, labels = embedded(few or splits.bank)
    learned = among(bank, settings.seen.learned)
    head = fit_head(features, labels, len(bank.classes), bank.groups, learned=learned)
    arguments = {
        "preprocessing": encoder.preprocessing.to_dict(),
        "classes": list(bank.classes),
        "multi_label": labels.ndim == 2,
        "balanced": True,
        "recall": recall,
    }
    backbone = with_channels(load_backbone(weights), encoder.preprocessing.channels)
    model = Classifier(backbone=backbone, **arguments)
    model.head.load_state_dict({"weight": head.weight, "bias": head.bias})
    if labels.ndim == 1:
        model.count_classes(labels)
    images, scored = bank.subset(np.flatnonzero(head.folds >= 0)), head.unseen
    unseen = scored
    if few is None:  # the held-out images give the score, and join the bank's for the thresholds
        queries, features, truth = embedded(some_of(splits.queries))
        scored = Unseen(head(features), truth, queries.groups)
        parts = [unseen, scored] if splits.chooses else [unseen]
        unseen = Unseen(torch.cat([p.logits for p in parts]), torch.cat([p.labels for p in parts]))
    adopt(model, assess(model, images, unseen, shift=False))
    model.fitted.novelty = novelty.survey(encoder, splits.train, settings, **loading)
    arguments |= {"temperature": model.temperature, "fitted": vars(model.fitted)}
    stated = {
        key: value for key, value in vars(settings.plain()).items() if key not in ("pixels", "seen")
    }
    content = {
        "state_dict": model.state_dict(),
        "model": {"type": "Classifier", "backbone": backbone.spec, **arguments},
        "config": {"data": {**stated, "source": absolute(stated["source"])}},
        "seen": settings.seen.after(splits.record(bank)).to_dict(),
        "backbone_seen": settings.seen.to_dict(),
        "meta": {"version": __version__, "probe": True},
    }
    with output_file(target, "probe") as draft:
        save_checkpoint(content, draft)
    scores = with_intervals(unseen_scores("head0", scored, bank.classes))
    key, count = min(scores, key=names.importance), len(scored.labels)
    source = f"cross-validated on its {count:,} labels" if few else f"on {count:,} held-out images"
    logger.info(
        f"Wrote a classifier to {target}. Its {names.in_words(key)} is {scores[key]:.1f}% (95% "
        f"interval: {scores[f'{key}_low']:.1f} to {scores[f'{key}_high']:.1f}), {source}."
    )
    for sentence in filter(None, [names.by_class(scores, key), *decider_of(model).notes]):
        logger.info(sentence)
