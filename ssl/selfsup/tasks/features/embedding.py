"""One pass of an encoder over a set of images, giving a row for each readable image."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import all_finite
from selfsup.ops.device import device_of, inference_batch
from selfsup.tasks.collect import NOTHING_READABLE, join, own_rows

NOT_FINITE = "Some features are NaN or infinite: these weights may have diverged."


@torch.no_grad()
def forward_all(
    model: Any,
    images: ImageSet,
    settings: DataSettings,
    function: Callable[[Tensor], Tensor] | None = None,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    skip_unreadable: bool = True,
    together: bool = True,
) -> tuple[Tensor, Tensor]:
    """The features of `images` in eval mode, or what `function` gives, and the images' indices.

    With `together`, all processes call this, share the work, and get the result.
    """
    # Each image is read once, so a cache would only cost time.
    settings = dataclasses.replace(settings, skip_unreadable_val=skip_unreadable, cache_mb=0)
    device, run = device_of(model), function or model
    if was_training := getattr(model, "training", False):
        model.eval()
    rows = own_rows(
        EvaluationSet(images, model.preprocessing, settings),
        lambda batch: {"rows": run(batch["inputs"]).float(), "index": batch["index"]},
        device=device,
        batch_size=batch_size or inference_batch(model.preprocessing.image_size, device),
        workers=workers,
        together=together,
    )
    if was_training:
        model.train()
    if not (rows := join(rows, everywhere=True) if together else rows):
        raise SelfsupError(NOTHING_READABLE)
    return rows["rows"], rows["index"]


def finite(features: Tensor) -> Tensor:
    if not all_finite(features):
        raise SelfsupError(NOT_FINITE)
    return features
