"""Mixed precision, and the parts of a model that stay out of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from selfsup.console import warn_once
from selfsup.errors import SelfsupError, suggest
from selfsup.ops.precision import Precision, exempt_from_autocast, has_bfloat16

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _computes_in_16_bits(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 7
    return has_bfloat16(device)


def uses_amp(enable: bool | str | None, device: torch.device) -> bool:
    """Whether `amp.enable` turns mixed precision on for `device`.

    'bfloat16' is on wherever the hardware has that type, None only on such GPUs, and 'auto'
    wherever it has any 16-bit floats.
    """
    if enable in ("bfloat16", None):
        return has_bfloat16(device) and (enable is not None or device.type == "cuda")
    if enable == "auto":
        return _computes_in_16_bits(device)
    if enable and device.type == "cpu" and not _computes_in_16_bits(device):
        warn_once(
            "This CPU has no bfloat16 instructions, so mixed precision can make training many "
            "times slower. Leave out --amp, or set amp.enable=auto."
        )
    return bool(enable)


def autocast_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The named type; by default bfloat16, except on GPUs that only have float16."""
    if name is None:
        old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float16 if old_gpu else torch.bfloat16
    if name not in _DTYPES:
        raise SelfsupError(f"Unknown amp.dtype '{name}'. {suggest(name, _DTYPES)}")
    return _DTYPES[name]


def choose_precision(amp: Mapping[str, Any], device: torch.device) -> Precision:
    """From the config's `amp` section."""
    tf32 = amp.get("tf32", True)
    if tf32 not in (True, False):
        raise SelfsupError(f"amp.tf32 must be True or False, not {tf32!r}.")
    dtype = autocast_dtype(amp["dtype"], device) if uses_amp(amp["enable"], device) else None
    return Precision(device.type, dtype, tf32)


def keep_in_fp32(model: nn.Module, names: Sequence[str]) -> None:
    """Run the submodules whose dotted names end in one of `names` without autocast."""
    modules = dict(model.named_modules())
    for name in [names] if isinstance(names, str) else names:
        chosen = [part for path, part in modules.items() if f".{path}".endswith(f".{name}")]
        if not chosen:
            raise SelfsupError(f"amp.keep_fp32 names no module '{name}'. {suggest(name, modules)}")
        # Hook the children too: calling a backbone's `feature_maps` bypasses its own hooks.
        exempt_from_autocast({inner for part in chosen for inner in part.modules()})
