"""The features of every image in a set, in one process."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from selfsup.console import logger
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import all_finite
from selfsup.ops.device import device_of, inference_batch
from selfsup.tasks.collect import own_rows


@torch.no_grad()
def features_of(
    encoder: Any, dataset: EvaluationSet, batch_size: int | None, workers: int | None
) -> tuple[np.ndarray, list[int]]:
    """The features of the readable images, and their indices."""
    device = device_of(encoder)
    rows = own_rows(
        dataset,
        lambda batch: {"features": encoder(batch["inputs"]).float(), "index": batch["index"]},
        device=device,
        batch_size=batch_size or inference_batch(dataset.preprocessing.image_size, device),
        workers=workers,
        together=False,
    )
    if not rows:
        raise SelfsupError("None of the images can be read. `selfsup check` says why.")
    if not all_finite(rows["features"]):
        logger.warning("Some features are NaN or infinite: these weights may have diverged.")
    return rows["features"].numpy(), rows["index"].tolist()
