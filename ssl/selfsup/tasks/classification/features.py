"""One pass of a model over images, leaving out those that cannot be read."""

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
from selfsup.tasks.collect import join, own_rows


@torch.no_grad()
def forward_all(
    model: Any,
    images: ImageSet,
    settings: DataSettings,
    function: Callable[[Tensor], Tensor] | None = None,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The features of `images` in eval mode, or what `function` gives, and the images' indices.

    All processes call this, and all get the result.
    """
    # Each image is read once, so a cache would only cost time.
    settings = dataclasses.replace(settings, skip_unreadable_val=True, cache_mb=0)
    device, run = device_of(model), function or model
    if was_training := getattr(model, "training", False):
        model.eval()
    rows = own_rows(
        EvaluationSet(images, model.preprocessing, settings),
        lambda batch: {"rows": run(batch["inputs"]).float(), "index": batch["index"]},
        device=device,
        batch_size=batch_size or inference_batch(model.preprocessing.image_size, device),
        workers=workers,
    )
    if was_training:
        model.train()
    if not (found := join(rows, everywhere=True)):
        raise SelfsupError("None of the images can be read. `selfsup check` says why.")
    return found["rows"], found["index"]


def finite(features: Tensor) -> Tensor:
    if not all_finite(features):
        raise SelfsupError("Some features are NaN or infinite: these weights may have diverged.")
    return features
