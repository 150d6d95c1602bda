"""Choosing a device and moving batches to it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.errors import SelfsupError

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's mallopt parameters
_REUSING = threading.Lock()


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device; by default this process's GPU if there is one, else the CPU."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise SelfsupError(f"Unknown device '{name}'. Use cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        under_srun = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        if device.index is None and count == 1 and under_srun:
            index = 0  # Slurm may show each task only its own GPU
        if index >= count:
            raise SelfsupError(
                f"cuda:{index} is needed, but this machine has {count} GPUs. "
                "Use fewer processes, or --device cpu."
            )
        return torch.device("cuda", index)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise SelfsupError("This machine has no mps device. Use --device cpu.")
    return device


def training_device(name: str | torch.device | None) -> torch.device:
    """`pick_device` for a name that all processes of a job are given."""
    device = pick_device(name)
    numbered = device.type == "cuda" and ":" in str(name)
    if numbered and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise SelfsupError(
            f"Several processes cannot share {device}. Use --device cuda, and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    return device


def device_of(model: Any) -> torch.device:
    """Where `model` takes its input; the CPU for a plain function."""
    parameter = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return torch.device("cpu") if parameter is None else parameter.device


def inference_batch(image_size: int, device: torch.device) -> int:
    """The default batch for a forward pass: as many pixels as 256 images have at 224 px.

    A CPU gains nothing from many large images at once, and takes an eighth of that.
    """
    most = 256 if image_size <= 64 or device.type != "cpu" else 32
    return max(1, min(most, most * 224**2 // image_size**2))


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN, cuBLAS, MPS and the CPU raise a plain RuntimeError, so only its text can tell."""
    words = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in words)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def to_device(value: Any, device: torch.device) -> Any:
    """Copy the tensors inside `value` to `device` without waiting for a GPU."""
    ahead = device.type not in ("cpu", "mps")  # on those, the source may be freed or read too soon
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=ahead), value)


def copied_ahead(
    batches: Generator[Any, None, None], device: torch.device
) -> Generator[Any, None, None]:
    """`batches`, each copied to a CUDA `device` on a side stream while the one before is used."""
    if device.type != "cuda":
        yield from batches
        return
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def start() -> Any:
        batch = next(batches, None)
        with torch.cuda.stream(side):
            return to_device(batch, device)

    with contextlib.closing(batches):
        following = start()
        while following is not None:
            main.wait_stream(side)
            map_tensors(lambda tensor: tensor.record_stream(main), following)
            batch, following = following, start()
            yield batch


@contextlib.contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Keep freed CPU memory for the next step, as torch does on a GPU.

    glibc hands large blocks back to the system, so every step would fault its activations in
    again, page by page. Of nested uses, the outermost counts.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or not _REUSING.acquire(False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # to where glibc's own tuning ends up in a process that uses torch
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
        _REUSING.release()
