"""Finding a model's repeated blocks, for `torch.compile` and activation checkpointing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from selfsup.backbones.base import Backbone
from selfsup.console import warn_once
from selfsup.ops import split_norm

_LISTS = (nn.Sequential, nn.ModuleList)
_BACKBONE_METHODS = ("forward", "feature_maps", "tokens", "features_and_maps")
# One `forward` is compiled for many widths and view sizes, which exceeds torch's default limit.
_RECOMPILE_LIMIT = 128


def blocks(model: nn.Module) -> list[nn.Module]:
    """The innermost members of lists that are made of layers, such as a transformer's blocks."""
    found = []
    for child in model.children():
        inner = blocks(child)
        layered = any(True for part in child.children() for _ in part.parameters())
        listed = isinstance(model, _LISTS) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        # A list inside a block, such as a ResNet's shortcut, holds bare layers and so no block.
        found += inner or ([child] if listed and layered else [])
    return list(dict.fromkeys(found))


def _compiled_parts(model: nn.Module, units: set[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """The methods to compile: those of each backbone, and `forward` of other blocks and stacks."""
    for child in model.children():
        if isinstance(child, Backbone):
            yield from ((child, name) for name in _BACKBONE_METHODS if hasattr(child, name))
        elif child in units or isinstance(child, nn.Sequential):
            yield child, "forward"
        else:
            yield from _compiled_parts(child, units)


@contextlib.contextmanager
def _preserving_buffers(
    block: nn.Module, grouping: contextlib.AbstractContextManager[Any]
) -> Iterator[None]:
    """Recompute `block` on copies of its buffers, so that BatchNorm counts each batch once."""
    kept = [(module, module._buffers) for module in block.modules() if module._buffers]
    for module, own in kept:
        vars(module)["_buffers"] = {k: v if v is None else v.clone() for k, v in own.items()}
    try:
        with grouping:
            yield
    finally:
        for module, own in kept:
            vars(module)["_buffers"] = own


def _recomputed(block: nn.Module) -> Callable[..., Any]:
    forward = block.forward

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _preserving_buffers(block, split_norm.current_grouping())

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():  # a compiled graph updates its buffers once by itself
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    return run


class StepPatches:
    """Puts compiled and recomputing methods in place of a model's own, during a step only.

    Outside it the model is an ordinary one, which can be copied, validated and exported.

    Args:
        compile: True, or arguments for `torch.compile`.
        by_block: Compile each block alone, since FSDP acts between them.
    """

    def __init__(
        self, model: nn.Module, compile: bool | Mapping[str, Any], recompute: bool, by_block: bool
    ) -> None:
        self._methods: dict[tuple[nn.Module, str], Callable[..., Any]] = {}
        self._settings: Callable[[], Any] = contextlib.nullcontext
        units = blocks(model) if compile or recompute else []
        if recompute:
            self._methods |= {(block, "forward"): _recomputed(block) for block in units}
            if not units:
                warn_once(
                    "activation_checkpointing does nothing here: it works on the blocks in an "
                    "nn.Sequential or nn.ModuleList, and this model has none."
                )
        if compile:
            options = compile if isinstance(compile, Mapping) else {}
            each = [(block, "forward") for block in units]
            for part in each if by_block else _compiled_parts(model, set(units)):
                method = self._methods.get(part) or getattr(*part)
                self._methods[part] = torch.compile(method, **options)
            patch = torch._dynamo.config.patch
            self._settings = functools.partial(patch, recompile_limit=_RECOMPILE_LIMIT)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = {part: vars(part[0]).get(part[1]) for part in self._methods}
        for (module, name), method in self._methods.items():
            vars(module)[name] = method
        try:
            with self._settings():
                yield
        finally:
            for (module, name), own in before.items():
                if own is None:
                    del vars(module)[name]
                else:
                    vars(module)[name] = own
