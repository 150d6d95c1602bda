"""Runs a function on each sample exactly once and in order, on any number of processes.

Each process takes consecutive whole batches. A sample is therefore in the same batch whatever the
number of processes, and gets the same result. A batch that does not fit in memory is halved.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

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

T = TypeVar("T")
NOTHING_READABLE = "None of the images can be read. `selfsup check` says why."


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


def _own_batches(
    count: int, batch_size: int, together: bool, shared: bool
) -> list[loading.Request]:
    requests = loading.in_order(count, batch_size)
    if not together:
        return requests
    parts = world_size() if shared else 1
    start, stop = (-(-len(requests) * part // parts) for part in (rank(), rank() + 1))
    return requests[start:stop]


def run_batches(
    dataset: BatchSet,
    function: Callable[[Any], T],
    *,
    device: torch.device,
    batch_size: int,
    workers: int | None = None,
    together: bool = True,
    shared: bool = True,
) -> Iterator[T]:
    """Yield `function(batch)` for each of this process's batches.

    Args:
        together: All processes call this. Otherwise this one does everything on its own.
        shared: They divide the batches. Otherwise they wait for the first.
    """
    requests = _own_batches(len(dataset), batch_size, together, shared)
    workers = default_workers(device.type) if workers is None else workers
    options: dict[str, Any] = {"pin": device.type == "cuda", "timeout": ranks.stall_timeout()}
    watching = ranks.together(watch=True) if together else contextlib.nullcontext(lambda: None)
    skipped: list[tuple[str, str]] = []
    with watching as alive, reusing_memory(device):
        while pending := requests:
            requests = []
            batches = loading.load(dataset, pending, min(workers, len(pending) - 1), **options)
            with contextlib.closing(batches):
                for number, batch in enumerate(progress(batches, "forward pass", len(pending))):
                    if isinstance(batch, dict) and batch.get("skipped") is not None:
                        skipped.extend(batch.pop("skipped"))
                        if not len(batch["inputs"]):
                            continue
                    try:
                        with forward_precision():
                            output = function(batch)
                    except RuntimeError as error:
                        if not is_out_of_memory(error):
                            raise
                        requests = _halved(pending[number:], device)
                        break
                    yield output
                    alive()
    for part in (ranks.to_first(skipped) or []) if together else [skipped]:
        for path, reason in part:
            warn_once(f"Skipping unreadable image {path}: {reason}")


def collect(
    dataset: BatchSet, function: Callable[[Any], list[Any]], **options: Any
) -> list[Any] | None:
    """`function`'s items for the whole set on the first process, and None on the others."""
    parts = ranks.to_first(list(chain.from_iterable(run_batches(dataset, function, **options))))
    return None if parts is None else list(chain.from_iterable(parts))


def own_rows(
    dataset: BatchSet,
    function: Callable[[Any], Mapping[str, Tensor]],
    *,
    device: torch.device,
    batch_size: int,
    shared: bool = True,
    together: bool = True,
    workers: int | None = None,
) -> dict[str, Tensor]:
    """Run `function` on this process's batches on `device`, and join its tensors on the CPU."""
    capacity = sum(len(own) for own, _ in _own_batches(len(dataset), batch_size, together, shared))
    rows: dict[str, Tensor] = {}
    filled: dict[str, int] = {}

    def store(batch: Any) -> None:
        # Rows are written into place, since joining the batches would need the memory twice.
        for key, value in function(dataset.finish(to_device(batch, device))).items():
            if key not in rows:
                dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype  # for numpy
                rows[key] = torch.empty((capacity, *value.shape[1:]), dtype=dtype)
            start = filled.get(key, 0)
            filled[key] = start + len(value)
            rows[key][start : filled[key]] = value

    options: dict[str, Any] = {"shared": shared, "together": together, "workers": workers}
    list(run_batches(dataset, store, device=device, batch_size=batch_size, **options))
    return {key: value[: filled[key]] for key, value in rows.items()}


def join(rows: Mapping[str, Tensor], *, everywhere: bool = False) -> dict[str, Tensor]:
    """All processes' `own_rows` in order. Unless `everywhere`, only the first process gets them."""
    keys = dict.fromkeys(key for part in ranks.from_all(list(rows)) for key in part)
    joined = {key: ranks.join_rows(rows.get(key), everywhere=everywhere) for key in keys}
    return {key: value for key, value in joined.items() if value is not None}
