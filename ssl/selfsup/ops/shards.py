"""Tensors of which each process holds a part, as under FSDP. Ordinary ones pass through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor would slow every start


def local(tensor: Any) -> Tensor:
    """This process's part, sharing its memory. It carries no gradient."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All parts joined. All processes call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def placed_like(value: Tensor, like: Any) -> Tensor:
    """The whole tensor `value` with the device, the memory layout and the sharding of `like`."""
    if not is_sharded(like):
        return torch.empty_like(like, dtype=value.dtype).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return shard.clone(memory_format=torch.contiguous_format)


def norms(tensors: Sequence[Any]) -> Tensor:
    """The Euclidean norm of each whole tensor, with at most one exchange."""
    found = torch.stack(torch._foreach_norm([local(tensor) for tensor in tensors]))
    if not is_sharded(tensors[0]):
        return found
    mesh = tensors[0].device_mesh
    dist.all_reduce(found.square_(), group=mesh.get_group(mesh.ndim - 1))
    return found.sqrt_()
