"""A linear probe kept as a classifier, with no training run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfsup.console import logger
from selfsup.data.fingerprints import fingerprints
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings, absolute
from selfsup.errors import SelfsupError
from selfsup.evaluation.names import with_key
from selfsup.models.build import with_channels
from selfsup.models.classifier import Classifier
from selfsup.storage.atomic import check_writable
from selfsup.storage.checkpoint import is_checkpoint, load_tensors, save_checkpoint
from selfsup.storage.file_kinds import is_onnx
from selfsup.tasks.classification.calibration import fit_temperature, some_of
from selfsup.tasks.classification.heads import fit_head
from selfsup.tasks.classification.scores import Accuracy
from selfsup.tasks.features.embedding import finite, forward_all
from selfsup.version import __version__
from selfsup.weights.load import load_backbone


def check_target(weights: Any, settings: DataSettings, target: Path) -> None:
    """Refuse early if `save_probe` would fail, or would overwrite other weights."""
    if target.suffix.lower() != ".pth":
        raise SelfsupError(f"--save takes a file named like classifier.pth, not {target}.")
    if not isinstance(weights, str | os.PathLike) or is_onnx(os.fspath(weights)):
        raise SelfsupError("--save needs the path or name of torch weights, and no ONNX file.")
    check_writable(target)
    if target.exists():
        content = load_tensors(target)
        if not (is_checkpoint(content, target) and content.get("meta", {}).get("probe")):
            raise SelfsupError(f"Will not overwrite {target}: its weights are not a saved probe.")
    if open_splits(settings).bank is None:
        raise SelfsupError(f"--save needs labels to fit a head on, and {settings.source} has none.")


def save_probe(
    weights: Any, encoder: Any, settings: DataSettings, target: Path, **loading: Any
) -> None:
    """Fit a head on the bank, calibrate it on the held-out images, and write a checkpoint.

    Args:
        encoder: What computes the features of `weights`, and says how its images are prepared.
    """
    splits = open_splits(settings)
    bank, queries = splits.bank, some_of(splits.queries)
    assert bank is not None and bank.labels is not None and queries.labels is not None
    features, kept = forward_all(encoder, bank, settings, **loading)
    head = fit_head(finite(features), torch.tensor(bank.labels)[kept], len(bank.classes))
    features, kept = forward_all(encoder, queries, settings, **loading)
    logits = head(features)
    arguments = {
        "preprocessing": encoder.preprocessing.to_dict(),
        "classes": list(bank.classes),
        "multi_label": np.ndim(bank.labels) == 2,
        "temperature": fit_temperature(logits, torch.tensor(queries.labels)[kept]),
    }
    backbone = with_channels(load_backbone(weights), encoder.preprocessing.channels)
    model = Classifier(backbone=backbone, **arguments)
    model.head.load_state_dict({"weight": head.weight, "bias": head.bias})
    drawn = splits.queries if splits.query_split == "holdout" else None
    stated = {key: value for key, value in vars(settings.plain()).items() if key != "pixels"}
    content = {
        "state_dict": model.state_dict(),
        "model": {"type": "Classifier", "backbone": backbone.spec, **arguments},
        "config": {"data": {**stated, "source": absolute(stated["source"])}},
        "held_out": drawn and fingerprints(map(drawn.path, range(len(drawn)))),
        "meta": {"version": __version__, "probe": True},
    }
    save_checkpoint(content, target)
    scores = Accuracy(queries, bank.classes).explained(logits, kept.numpy())
    key = "mAP" if model.multi_label else "top1"
    logger.info(
        f"Wrote a classifier to {target}. Its {with_key(key)} is {scores[key]:.1f} "
        f"({scores.interval(key, 1)}) on {len(kept):,} held-out images."
    )
