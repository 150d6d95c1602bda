"""LARS: You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", 2017."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from selfsup.ops.shards import local, norms


class LARS(torch.optim.Optimizer):
    """SGD with momentum, in which each tensor's step is in proportion to that tensor's norm.

    A parameter group with `lars=False` takes plain SGD steps, as norms and biases should.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 0.001,
        eps: float = 1e-8,
    ) -> None:
        settings = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            trust_coefficient=trust_coefficient,
            eps=eps,
        )
        for name, value in settings.items():
            if value < 0:
                raise ValueError(f"LARS needs {name} >= 0, but got {value}")
        super().__init__(params, {**settings, "lars": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            rates = _local_rates(weights, gradients, group) if group["lars"] else None
            velocities = [local(self._velocity(weight)) for weight in weights]
            weights, gradients = list(map(local, weights)), list(map(local, gradients))
            updates = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            if rates is not None:
                torch._foreach_mul_(updates, rates)
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(weights, velocities, alpha=-group["lr"])
        return loss

    def _velocity(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return state["momentum_buffer"]


def _local_rates(
    weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]
) -> list[Tensor]:
    size, slope = norms(weights), norms(gradients)
    rates = (
        group["trust_coefficient"] * size / (slope + group["weight_decay"] * size + group["eps"])
    )
    # A tensor that starts at zero would otherwise stay there.
    return list(torch.where((size > 0) & (slope > 0), rates, 1.0))
