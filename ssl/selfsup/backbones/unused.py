"""Parameters that feature maps leave out, such as the norm after pooling."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from selfsup.ops.shards import is_sharded


def tie_to_graph(maps: list[Tensor], module: nn.Module) -> list[Tensor]:
    """`maps`, unchanged in value, with a gradient for every parameter of `module`.

    DistributedDataParallel fails on a trainable parameter that the loss does not reach. FSDP
    does not, and its shards cannot be added to a plain tensor.
    """
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (distributed and module.training and torch.is_grad_enabled()):
        return maps
    whole = (p for p in module.parameters() if p.requires_grad and not is_sharded(p))
    zero = sum(0 * p.flatten()[0] for p in whole)
    return [*maps[:-1], maps[-1] + zero]
