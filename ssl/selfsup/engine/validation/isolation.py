"""Evaluating a model during training without changing its modes or buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from selfsup.ops import ranks
from selfsup.ops.distributed import world_size


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """`model` in eval mode, without gradients, and the same on every process.

    Each process keeps BatchNorm statistics of its own. All use the first one's here, since those
    are what a checkpoint holds and what the scores should describe.
    """
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.no_grad():
        try:
            if world_size() > 1:
                norms = (module for module in model.modules() if isinstance(module, _NormBase))
                statistics = [buffer for norm in norms for buffer in norm.buffers()]
                first = ranks.from_first(lambda: [s.cpu().numpy() for s in statistics])
                for statistic, array in zip(statistics, first):
                    statistic.copy_(torch.from_numpy(array))
            model.eval()
            yield
        finally:
            for buffer, value in buffers:
                buffer.copy_(value)
            for module, training in modes:
                module.training = training
