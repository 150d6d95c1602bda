"""Keeping BatchNorm from telling a query which key is its own (MoCo, section 3.3).

Queries are encoded in groups of neighbouring samples. Keys are first shuffled round-robin across
processes, so that the two views of an image never get their statistics from the same images.
A CPU runs the whole network group by group. A GPU would spend that time launching kernels, so there
the network runs once, and each BatchNorm treats the groups as further channels.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from selfsup.ops.distributed import gather, own_rows, world_size
from selfsup.ops.sync_norm import ReplacingBatchNorm, is_synchronized

Encode = Callable[[Any, Tensor], Sequence[Tensor]]

# Smaller groups have noisy statistics, so they are used only when there is no other way to split.
_GOOD_GROUP = 32
_parts = 1


def _grouped_batch_norm(
    parts: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    given = (running_mean, running_var, weight, bias)
    if not training:
        return F.batch_norm(input, *given, False, momentum, eps)
    repeated = [value if value is None else value.repeat(parts) for value in given]
    momentum = 1 - (1 - momentum) ** parts  # as if each group had come in turn
    mean, var, scale, shift = repeated
    side_by_side = torch.cat(input.chunk(parts), 1)
    output = F.batch_norm(side_by_side, mean, var, scale, shift, True, momentum, eps)
    for running, of_groups in zip(given[:2], repeated):
        if running is not None and of_groups is not None:
            running.copy_(of_groups.view(parts, -1).mean(0))
    return torch.cat(output.chunk(parts, 1))


@contextlib.contextmanager
def grouping(parts: int) -> Iterator[None]:
    """Within this block, BatchNorm normalises each of `parts` equal chunks of a batch alone."""
    global _parts
    before, _parts = _parts, parts
    grouped = ReplacingBatchNorm(functools.partial(_grouped_batch_norm, parts))
    try:
        with grouped if parts > 1 else contextlib.nullcontext():
            yield
    finally:
        _parts = before


def current_grouping() -> contextlib.AbstractContextManager[None]:
    """The grouping in force, for a pass that is repeated later."""
    return grouping(_parts)


def _norms(encoder: nn.Module) -> list[nn.Module]:
    return [m for m in encoder.modules() if isinstance(m, _BatchNorm) and m.training]


def _local_groups(count: int, groups: int) -> int:
    """How many groups this process makes of its `count` samples, for about `groups` in all."""
    fewest = 2 if world_size() == 1 and count >= 4 else 1
    return max(fewest, min(math.ceil(groups / world_size()), count // _GOOD_GROUP))


def _run(encode: Encode, encoder: nn.Module, images: Tensor, parts: int) -> Sequence[Tensor]:
    if parts == 1:
        return encode(encoder, images)
    if not images.is_cpu and len(images) % parts == 0:
        with grouping(parts):
            return encode(encoder, images)
    results = [encode(encoder, group) for group in images.tensor_split(parts)]
    return [torch.cat(outputs) for outputs in zip(*results)]


def encode_split(
    encode: Encode, encoder: nn.Module, images: Tensor, groups: int
) -> Sequence[Tensor]:
    """`encode(encoder, images)`, group by group if `encoder` has BatchNorm that calls for it."""
    norms = _norms(encoder)
    if groups == 1 or all(map(is_synchronized, norms)):
        return encode(encoder, images)
    return _run(encode, encoder, images, _local_groups(len(images), groups))


@torch.no_grad()
def encode_shuffled(
    encode: Encode, encoder: nn.Module, images: Tensor, groups: int
) -> Sequence[Tensor]:
    """`encode(encoder, images)` in the original order, from other groups than the queries'."""
    norms, count = _norms(encoder), len(images)
    if groups == 1 or not norms:
        return encode(encoder, images)
    parts = _local_groups(count, groups)
    hands = parts * world_size()
    if hands == 1:
        # Two or three images cannot be split, so use running statistics, which leak nothing.
        try:
            for norm in norms:
                norm.eval()
            return encode(encoder, images)
        finally:
            for norm in norms:
                norm.train()
    order = (torch.arange(count * world_size(), device=images.device) % hands).argsort(stable=True)
    dealt = gather(images.permute(0, 2, 3, 1))[order[own_rows(count)]].permute(0, 3, 1, 2)
    back = order.argsort()[own_rows(count)]
    return [gather(output)[back] for output in _run(encode, encoder, dealt, parts)]
