"""The precision that networks run in, and keeping losses out of half precision."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Precision:
    """How a run computes: with autocast to `dtype`, if any, and with TF32 products or without."""

    device_type: str = "cpu"
    dtype: torch.dtype | None = None
    tf32: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self.device_type, self.dtype)

    @contextmanager
    def products(self) -> Iterator[None]:
        """Set TF32 within this block only, since the evaluators' solvers need full precision."""
        parts: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        try:
            before = [part.allow_tf32 for part in parts] if self.device_type == "cuda" else []
        except RuntimeError:  # the program has chosen for itself, through `fp32_precision`
            before = []
        for part, _ in zip(parts, before):
            part.allow_tf32 = self.tf32
        try:
            yield
        finally:
            for part, allowed in zip(parts, before):
                part.allow_tf32 = allowed

    @contextmanager
    def for_validation(self) -> Iterator[None]:
        """Within this block, `forward_precision` uses this precision."""
        token = _validation.set(self)
        try:
            yield
        finally:
            _validation.reset(token)


_validation: ContextVar[Precision] = ContextVar("validation")


@contextmanager
def forward_precision() -> Iterator[None]:
    """Inside a training run its precision, and elsewhere torch's default."""
    precision = _validation.get(Precision())
    with precision.products(), precision.autocast():
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` has instructions for bfloat16. For a CPU, SELFSUP_BFLOAT16 may say."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    if (stated := os.environ.get("SELFSUP_BFLOAT16")) in ("0", "1"):
        return stated == "1"
    if not torch.backends.mkldnn.is_available():
        return False
    if torch.cpu._is_avx512_supported():  # oneDNN counts its emulation there as support
        return torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def quick_precision(device: torch.device) -> Precision:
    """For passes that only rank or teach: bfloat16 if `device` has it."""
    return Precision(device.type, torch.bfloat16 if has_bfloat16(device) else None, tf32=True)


def exempt_from_autocast(modules: Iterable[nn.Module]) -> None:
    """From now on, run these modules with autocast off and with their arguments in fp32."""
    suspended: list[ExitStack] = []

    def widen(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(widen, value))
        return at_least_fp32(value) if isinstance(value, Tensor) else value

    def enter(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        suspended.append(ExitStack())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            suspended[-1].enter_context(torch.autocast(kind, enabled=False))
        return widen(arguments)

    for module in modules:
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(lambda *_: suspended.pop().close(), always_call=True)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with autocast off, and with its half-precision tensor arguments as fp32."""

    def widen(value: Any) -> Any:
        return at_least_fp32(value) if isinstance(value, Tensor) else value

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        kind = first.device.type
        casts = torch.amp.is_autocast_available(kind)
        with torch.autocast(kind, enabled=False) if casts else nullcontext():
            return function(*map(widen, args), **{key: widen(v) for key, v in kwargs.items()})

    return wrapper
