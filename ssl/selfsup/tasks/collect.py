"""Forward-collect: each sample exactly once and in order, on any number of processes.

Processes take runs of whole batches. Nothing is padded, and a sample meets the same batch
whatever the number of processes, so its result does not depend on that number. A batch that does
not fit in memory is halved.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from selfsup.console import progress, warn_once
from selfsup.data.batches import loading
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.workers import default_workers
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.ops.device import is_out_of_memory, reusing_memory, to_device
from selfsup.ops.distributed import rank, world_size
from selfsup.ops.precision import forward_precision


def own_share(count: int, batch_size: int, shared: bool = True) -> list[loading.Request]:
    """This process's batches. Without `shared`, the first process has them all."""
    requests = loading.in_order(count, batch_size)
    parts = world_size() if shared else 1
    start, stop = (-(-len(requests) * part // parts) for part in (rank(), rank() + 1))
    return requests[start:stop]


def _halved(requests: list[loading.Request], device: torch.device) -> list[loading.Request]:
    size = len(requests[0][0]) // 2
    if not size:
        raise SelfsupError(
            f"{device} is out of memory for a forward pass on a single image. Lower --image-size."
        )
    warn_once(f"{device} is out of memory for a forward pass, which goes on in batches of {size}.")
    return [
        (indices[start : start + size], moment)
        for indices, moment in requests
        for start in range(0, len(indices), size)
    ]


def _visit(
    dataset: BatchSet,
    requests: list[loading.Request],
    visit: Callable[[Any], None],
    device: torch.device,
    workers: int | None,
) -> None:
    workers = default_workers(device.type) if workers is None else workers
    loader = functools.partial(
        loading.load, dataset, pin=device.type == "cuda", timeout=ranks.stall_timeout()
    )
    skipped: list[tuple[str, str]] = []

    def attempt(pending: list[loading.Request]) -> list[loading.Request]:
        """Returns the requests from the first one that did not fit in memory."""
        with contextlib.closing(loader(pending, min(workers, len(pending) - 1))) as batches:
            for number, batch in enumerate(progress(batches, "forward pass", len(pending))):
                if isinstance(batch, dict) and batch.get("skipped") is not None:
                    skipped.extend(batch.pop("skipped"))
                    if not len(batch["inputs"]):
                        continue
                try:
                    batch = dataset.finish(to_device(batch, device))
                    with forward_precision():
                        visit(batch)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    return pending[number:]
                alive()
        return []

    with ranks.together(watch=True) as alive, reusing_memory(device):
        while requests and (requests := attempt(requests)):
            requests = _halved(requests, device)
    for part in ranks.to_first(skipped) or []:
        for path, reason in part:
            warn_once(f"Skipping unreadable image {path}: {reason}")


def collect(
    dataset: BatchSet,
    function: Callable[[Any], list[Any]],
    *,
    device: torch.device,
    batch_size: int,
    workers: int | None = None,
) -> list[Any] | None:
    """`function`'s items for the whole set on the first process, and None on the others."""
    items: list[Any] = []
    requests = own_share(len(dataset), batch_size)
    _visit(dataset, requests, lambda batch: items.extend(function(batch)), device, workers)
    parts = ranks.to_first(items)
    return None if parts is None else [item for part in parts for item in part]


def own_rows(
    dataset: BatchSet,
    function: Callable[[Any], Mapping[str, Tensor]],
    *,
    device: torch.device,
    batch_size: int,
    workers: int | None = None,
    shared: bool = True,
) -> dict[str, Tensor]:
    """`function`'s tensors for this process's share, on the CPU. Empty without a share."""
    requests = own_share(len(dataset), batch_size, shared)
    capacity = sum(len(indices) for indices, _ in requests)
    rows: dict[str, Tensor] = {}
    filled: dict[str, int] = {}

    def store(batch: Any) -> None:
        # Into place: joining the batches afterwards would need the memory twice.
        for key, value in function(batch).items():
            if key not in rows:
                dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype  # for numpy
                rows[key] = torch.empty((capacity, *value.shape[1:]), dtype=dtype)
            start = filled.get(key, 0)
            filled[key] = start + len(value)
            rows[key][start : filled[key]] = value

    _visit(dataset, requests, store, device, workers)
    return {key: value[: filled[key]] for key, value in rows.items()}


def join(rows: Mapping[str, Tensor], *, everywhere: bool = False) -> dict[str, Tensor]:
    """All processes' `own_rows` in order, on the first process or `everywhere`. Else empty."""
    keys = dict.fromkeys(key for part in ranks.from_all(list(rows)) for key in part)
    joined = {key: ranks.join_rows(rows.get(key), everywhere=everywhere) for key in keys}
    return {key: value for key, value in joined.items() if value is not None}
