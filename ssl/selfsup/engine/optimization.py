"""Parameter groups, learning-rate scaling and the optimiser wrapper."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from selfsup.errors import SelfsupError, suggest
from selfsup.models.model import Model
from selfsup.ops.lars import LARS
from selfsup.ops.precision import Precision
from selfsup.ops.shards import is_sharded, placed_like
from selfsup.registry import OPTIMIZERS, check_keys

OPTIMIZERS.register_module(module=LARS)

_EMBEDDINGS = ("pos_embed", "cls_token", "mask_token", "reg_token")
_SCALING_POWERS = {"linear": 1.0, "sqrt": 0.5}


class ScalingOptimWrapper(OptimWrapper):
    """mmengine's wrapper, with loss scaling on any device and no wait for the GPU when clipping."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        accumulative_counts: int,
        clip_grad: Mapping[str, Any] | None,
        precision: Precision,
    ) -> None:
        super().__init__(optimizer, accumulative_counts, dict(clip_grad) if clip_grad else None)
        scales = precision.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(precision.device_type, enabled=scales)

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        self._inner_count, self._max_counts = init_counts, max_counts
        self._remainder_counts = max_counts % self._accumulative_counts

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradients of a pass that is not an iteration's last."""
        self.scaler.scale(self.scale_loss(loss)).backward()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(self.scaler.scale(loss), **kwargs)

    def step(self, **kwargs: Any) -> None:
        if self.clip_grad_kwargs:
            self.scaler.unscale_(self.optimizer)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            self.clip_func(parameters, **self.clip_grad_kwargs)
        self.scaler.step(self.optimizer, **kwargs)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """Moments and the loss scale. Rates are left out: they follow from the iteration."""
        return {"state": self.optimizer.state_dict()["state"], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = self.optimizer.state_dict()["param_groups"]
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]

        def place(value: Any, parameter: Tensor) -> Any:
            # Fused optimisers assume that a moment has the memory layout of its parameter.
            is_moment = isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
            return placed_like(value, parameter) if is_moment else value

        state = {
            number: {key: place(value, parameters[number]) for key, value in own.items()}
            for number, own in state_dict["state"].items()
        }
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})
        _start_momentum(self.optimizer)
        if state_dict["scaler"]:
            self.scaler.load_state_dict(state_dict["scaler"])


def _start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD fails if only some parameters have had a gradient, or its first step is skipped."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        for parameter in group["params"] if group["fused"] and group["momentum"] else ():
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _fuses(settings: Mapping[str, Any], device_type: str, sharded: bool = False) -> bool:
    if settings.get("foreach") or settings.get("dampening"):
        return False
    if sharded and settings["type"] == "SGD":  # torch's fused SGD cannot take shards
        return False
    fused = {"cuda": ("AdamW", "Adam", "SGD"), "cpu": ("AdamW",)}
    return settings["type"] in fused.get(device_type, ())


def rate_factor(scaling: Mapping[str, Any], total_batch: int) -> float:
    """What `auto_scale_lr` multiplies the recipe's learning rate by."""
    if not scaling["enable"]:
        return 1.0
    rule = scaling["rule"]
    if rule not in _SCALING_POWERS:
        raise SelfsupError(f"Unknown auto_scale_lr.rule '{rule}'. {suggest(rule, _SCALING_POWERS)}")
    return (total_batch / scaling["base_batch_size"]) ** _SCALING_POWERS[rule]


def _parameter_groups(
    model: nn.Module,
    custom_keys: Mapping[str, Mapping[str, Any]],
    decay_all: bool,
    backbone_mult: float,
) -> list[dict[str, Any]]:
    """One group for each distinct set of options, since optimisers fuse their work by group."""
    names = [name for name, _ in model.named_parameters()]
    for key, treatment in custom_keys.items():
        check_keys(treatment, ("lr_mult", "decay_mult", "fixed_lr"), f"custom_keys.{key}")
        if not any(key in name for name in names):
            parts = {part for name in names for part in name.split(".") if not part.isdigit()}
            raise SelfsupError(f"custom_keys '{key}' matches no parameter. {suggest(key, parts)}")
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        own = custom_keys.get(max((k for k in custom_keys if k in name), key=len, default=""), {})
        exempt = not decay_all and (parameter.ndim <= 1 or name.endswith(_EMBEDDINGS))
        rate = own.get("lr_mult", backbone_mult if name.startswith("backbone.") else 1.0)
        group = {
            "lr_mult": rate * (model.rate_factor(name) if isinstance(model, Model) else 1.0),
            "decay_mult": 0.0 if exempt else own.get("decay_mult", 1.0),
            "fixed_lr": own.get("fixed_lr", False),
            "lars": not exempt,
        }
        groups.setdefault(tuple(group.values()), {**group, "params": []})["params"].append(
            parameter
        )
    if not groups:
        raise SelfsupError("The model has nothing to train: all its parameters are frozen.")
    return list(groups.values())


def build_optimizer(
    model: nn.Module, settings: Mapping[str, Any], factor: float, pretrained: bool = False
) -> torch.optim.Optimizer:
    """The optimiser of an `optim_wrapper` section, with its learning rate times `factor`."""
    paramwise = settings.get("paramwise_cfg") or {}
    check_keys(paramwise, ("custom_keys",), "optim_wrapper.paramwise_cfg")
    groups = _parameter_groups(
        model,
        paramwise.get("custom_keys", {}),
        settings["decay_norm_and_bias"],
        backbone_mult=settings["pretrained_lr_mult"] if pretrained else 1.0,
    )
    defaults: dict[str, Any] = {"params": groups}
    first = groups[0]["params"][0]
    if _fuses(settings["optimizer"], first.device.type, is_sharded(first)):
        defaults["fused"] = True
    try:
        optimizer = OPTIMIZERS.build(settings["optimizer"], defaults)
    except (TypeError, ValueError) as error:
        raise SelfsupError(f"optim_wrapper.optimizer: {error}") from error
    optimizer.defaults["lr"] *= factor
    for group in optimizer.param_groups:
        group["lr"] *= factor * group.pop("lr_mult")
        group["weight_decay"] = group.get("weight_decay", 0.0) * group.pop("decay_mult")
    _start_momentum(optimizer)
    return optimizer
