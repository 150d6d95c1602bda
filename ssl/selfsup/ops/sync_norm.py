"""BatchNorm with statistics from all processes. On CUDA it is torch's, which runs nowhere else."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm as CudaSyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from selfsup.ops.distributed import all_reduce_sum, gather, world_size
from selfsup.ops.precision import at_least_fp32

M = TypeVar("M", bound=nn.Module)

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _Normalize(torch.autograd.Function):
    """Normalise with the given statistics, and differentiate through them as well."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, bias, mean, variance, count, ctx.eps = arguments
        ctx.save_for_backward(x, weight, mean, variance, count)
        return F.batch_norm(x, mean, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, mean, variance, count = ctx.saved_tensors
        axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        scale = (variance + ctx.eps).rsqrt()
        normalized = (x - mean.view(shape)).mul_(scale.view(shape))
        gradient = at_least_fp32(gradient)
        of_weight, of_bias = (gradient * normalized).sum(axes), gradient.sum(axes)
        along, level = all_reduce_sum(torch.stack([of_weight, of_bias])) / count
        of_x = normalized.mul_(-along.view(shape)).add_(gradient).sub_(level.view(shape))
        of_x.mul_((scale if weight is None else scale * weight).view(shape))
        found = (of_x.to(x.dtype), of_weight, of_bias, None, None, None, None)
        return tuple(g if needed else None for g, needed in zip(found, ctx.needs_input_grad))


@torch.no_grad()
def _statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mean, variance and number of values of each channel. Processes may hold unequal shares."""
    x = at_least_fp32(x)
    mean = variance = x.new_zeros(x.shape[1])
    if x.numel():
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
    count = torch.full_like(mean, x.numel() // x.shape[1])
    means, variances, counts = gather(torch.stack([mean, variance, count])[None]).unbind(1)
    count = counts.sum(0).clamp_min(1)
    mean = (counts * means).sum(0) / count
    # Pooling variances avoids the cancellation in E[x^2] - E[x]^2.
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    return mean, variance, count


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if input.is_cuda:
        running = (running_mean, running_var)
        everyone = (torch.distributed.group.WORLD, world_size())
        return CudaSyncBatchNorm.apply(input, weight, bias, *running, eps, momentum, *everyone)
    mean, variance, count = _statistics(input)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1).clamp_min(1), momentum)
    return _Normalize.apply(input, weight, bias, mean, variance, count, eps)


class ReplacingBatchNorm(TorchFunctionMode):
    """Within this block, calls of `F.batch_norm` go to `replacement`."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.replacement = replacement

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self.replacement if func is F.batch_norm else func)(*args, **(kwargs or {}))


class SyncBatchNorm(nn.Module):
    """Mixed into a BatchNorm class. Its own `forward` still runs, as timm's holds an activation."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or world_size() == 1:
            return super().forward(x)
        with ReplacingBatchNorm(_batch_norm):
            return super().forward(x)


@functools.cache
def _synchronized(kind: type) -> type:
    return type(f"Sync{kind.__name__}", (SyncBatchNorm, kind), {})


def convert_sync_batchnorm(model: M, device: torch.device | None = None) -> M:
    """Synchronise every BatchNorm of `model`, in place, for a run on `device`.

    State-dict keys stay as they are. A module whose `local_statistics` attribute is true is
    skipped, with its submodules.
    """
    if getattr(model, "local_statistics", False) or world_size() == 1:
        return model
    kind: type = type(model)
    if kind in _PLAIN and device is not None and device.type == "cuda":
        model.__class__, model.process_group = nn.SyncBatchNorm, None  # type: ignore[assignment]
    elif isinstance(model, _BatchNorm) and not is_synchronized(model):
        model.__class__ = _synchronized(kind)
    for child in model.children():
        convert_sync_batchnorm(child, device)
    return model


def is_synchronized(norm: nn.Module) -> bool:
    return isinstance(norm, SyncBatchNorm | nn.SyncBatchNorm)
