"""The precision that networks run in, and keeping losses out of half precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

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
