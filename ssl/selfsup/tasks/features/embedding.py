"""The features of every image in a set, in one process."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
import torch

from selfsup.console import logger, progress
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.batches.loading import iterate
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import all_finite
from selfsup.ops.device import device_of, inference_batch


@torch.no_grad()
def features_of(
    encoder: Any, dataset: EvaluationSet, batch_size: int | None, workers: int | None, skip: bool
) -> tuple[np.ndarray, list[int]]:
    """The features of the readable images, and their indices. Without `skip` all must be."""
    device = device_of(encoder)
    batch_size = batch_size or inference_batch(dataset.preprocessing.image_size, device)
    steps = math.ceil(len(dataset) / batch_size)
    features, kept = None, []  # type: ignore[var-annotated]
    with contextlib.closing(iterate(dataset, batch_size, device, workers)) as batches:
        for batch in progress(batches, "embedding", steps):
            for path, reason in batch.get("skipped", ()):
                if not skip:
                    raise SelfsupError(
                        f"Cannot read {path}: {reason}. Repair or remove it, or add "
                        "--skip-unreadable."
                    )
                logger.warning(f"Skipping unreadable image {path}: {reason}")
            if len(batch["index"]):
                rows = encoder(batch["inputs"].to(device))
                if features is None:
                    features = torch.empty(len(dataset), rows.shape[1])
                features[len(kept) : len(kept) + len(rows)] = rows
                kept += batch["index"].tolist()
    if features is None:
        raise SelfsupError("None of the images can be read. `selfsup check` says why.")
    if not all_finite(features[: len(kept)]):
        logger.warning("Some features are NaN or infinite: these weights may have diverged.")
    return features[: len(kept)].numpy(), kept
