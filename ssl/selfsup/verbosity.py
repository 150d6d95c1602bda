"""A command's function as the package offers it: with a `verbose` switch."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any


def with_verbose(function: Callable[..., Any], default: bool) -> Callable[..., Any]:
    """`function`, silent unless `verbose`. Its warnings are then raised as Python warnings."""
    from selfsup.console import quiet

    @functools.wraps(function)
    def call(*arguments: Any, verbose: bool = default, **options: Any) -> Any:
        with contextlib.nullcontext() if verbose else quiet():
            return function(*arguments, **options)

    signature = inspect.signature(function)
    switch = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=default)
    parameters = sorted([*signature.parameters.values(), switch], key=lambda each: each.kind)
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    call.__module__ = "selfsup"  # where pickle looks for it
    return call


def make_callable(package: ModuleType, load: Callable[[], Callable[..., Any]]) -> None:
    """Let a sub-package serve as the function of the same name, which it would otherwise hide."""

    class CallablePackage(ModuleType):
        def __call__(self, *arguments: Any, **options: Any) -> Any:
            return load()(*arguments, **options)

        @property
        def __signature__(self) -> inspect.Signature:
            return inspect.signature(load())

    package.__class__ = CallablePackage
