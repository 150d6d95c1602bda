"""How many images a step takes, and how they are divided among processes and passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from selfsup.console import logger
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.loading import TrainLoader
from selfsup.data.batches.workers import default_workers
from selfsup.data.settings import DataSettings
from selfsup.ops.distributed import rank, world_size

# With batch_size=None on a CPU: 32 images at 224 px, about 3 GB for two views in a ResNet-18.
_CPU_BATCH_PIXELS = 32 * 224 * 224


def build_loader(
    config: Mapping[str, Any], dataset: BatchSet, data: DataSettings, device: torch.device
) -> TrainLoader:
    settings = config["train_dataloader"]
    accumulation = config["optim_wrapper"]["accumulative_counts"]
    shares = world_size() * accumulation
    batch_size, total, passes = settings["batch_size"], settings.get("total_batch"), 1
    limit = settings["max_batch_size"]
    if device.type == "cpu":
        limit = min(limit, max(4, _CPU_BATCH_PIXELS // (data.image_size or 224) ** 2))
    if total is not None and total > len(dataset):
        logger.warning(
            f"train_dataloader.total_batch is {total}, but there are only {len(dataset)} images. "
            "The batch is smaller, and the learning rate follows it."
        )
        total = None
    if total is not None:
        batch_size, passes = _divide(total, shares, batch_size, limit)
        while passes > 1 and batch_size * passes * shares > len(dataset):  # it was rounded up
            passes -= 1
    elif batch_size is None:
        # Four steps or more to an epoch, so that dropping the last partial batch costs little.
        fitting = max(2, len(dataset) // (4 * shares))
        batch_size = min(limit, 2 ** (fitting.bit_length() - 1))
    workers = settings["num_workers"]
    return TrainLoader(
        dataset,
        batch_size,
        workers=default_workers(device.type) if workers is None else workers,
        seed=config["randomness"]["seed"],
        rank=rank(),
        world_size=world_size(),
        accumulation=accumulation,
        pin=device.type == "cuda",
        timeout=config["timeout"],
        passes=passes,
    )


def _divide(total: int, shares: int, batch_size: int | None, limit: int) -> tuple[int, int]:
    """The batch size and the number of passes that make up a process's share of `total`."""
    own = max(1, round(total / shares))
    batch_size = batch_size or max(size for size in range(1, limit + 1) if own % size == 0)
    passes = max(1, round(own / batch_size))
    if (taken := batch_size * passes * shares) != total:
        logger.warning(
            f"train_dataloader.total_batch={total} cannot be made of batches of {batch_size} on "
            f"{world_size()} processes. A step takes {taken}, and the learning rate follows that."
        )
    return batch_size, passes
