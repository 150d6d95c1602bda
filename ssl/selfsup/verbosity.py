"""A command's function as the package offers it: with a `verbose` switch."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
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
