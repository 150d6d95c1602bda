"""What this machine offers a run, and what is wrong with it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import platform
import resource
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from selfsup.data.batches.workers import cores_per_process
from selfsup.data.store.cache_folder import cache_root
from selfsup.errors import SelfsupError
from selfsup.ops import ranks
from selfsup.ops.device import training_device
from selfsup.ops.distributed import rank, world_size
from selfsup.version import __version__

# The module to import, and the package that provides it.
_CORE = {
    "torch": "torch",
    "torchvision": "torchvision",
    "numpy": "numpy",
    "mmengine": "mmengine",
    "mmcv": "mmcv-lite",
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "simplejpeg": "simplejpeg",
    "numba": "numba",
    "faiss": "faiss-cpu",
    "sklearn": "scikit-learn",
}
# Each extra, and the modules that it stands for.
EXTRAS = {
    "timm": ("timm", "huggingface_hub", "safetensors"),
    "detr": ("timm", "transformers", "scipy"),
    "onnx": ("onnx", "onnxruntime"),
    "openvino": ("openvino",),
    "tensorrt": ("tensorrt",),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
    "mlflow": ("mlflow",),
    "tiff": ("tifffile", "imagecodecs"),
    "dicom": ("pydicom",),
    "heic": ("pillow_heif",),
    "parquet": ("pyarrow",),
    "video": ("av",),
    "remote": ("fsspec", "aiohttp"),
    "s3": ("s3fs",),
}
_MB = 2**20
_SHARED_MEMORY_MB = 1024  # two batches in flight from each of 8 workers, at 224 px
_OPEN_FILES = 4096
_CACHE_MB = 2048
_CORES_PER_GPU = 6


@dataclass
class Findings:
    """Facts, errors that would stop a run, and warnings about what would slow it down."""

    facts: dict[str, Any] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _libraries(found: Findings) -> None:
    found.facts |= {"selfsup": __version__, "python": platform.python_version()}
    found.facts["system"] = platform.platform()
    for name, package in _CORE.items():
        try:
            module = importlib.import_module(name)
            version = getattr(module, "__version__", None) or metadata.version(package)
            found.facts[package.removesuffix("-python-headless")] = str(version)
        except Exception as error:  # a mismatched binary can raise anything
            what = "torch torchvision" if name == "torchvision" else f"--no-deps {package}"
            found.errors.append(
                f"{name} cannot be imported: {_first_line(error)}. "
                f"Run: pip install --force-reinstall {what}"
            )
    found.facts["missing_extras"] = [
        extra for extra, names in EXTRAS.items() if not all(map(importlib.util.find_spec, names))
    ]


def _driver_gpus() -> list[str]:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=20).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _devices(found: Findings) -> None:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_properties(number) for number in range(count)]
    gpus = [f"{card.name} ({card.total_memory / 2**30:.0f} GB)" for card in cards]
    found.facts |= {"gpus": gpus, "cuda": torch.version.cuda}
    found.facts["mps"] = torch.backends.mps.is_available()
    if not count and (unused := _driver_gpus()):
        if torch.version.cuda is None:
            remedy = "This torch is built for CPUs only: install a CUDA build from pytorch.org."
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            remedy = f"Check CUDA_VISIBLE_DEVICES, now '{os.environ['CUDA_VISIBLE_DEVICES']}'."
        else:
            remedy = f"Update the driver for CUDA {torch.version.cuda}, or install an older build."
        found.errors.append(f"The machine has an {unused[0]}, but torch cannot use it. {remedy}")
    if not count:
        return
    found.facts |= {"cudnn": torch.backends.cudnn.version(), "nccl": dist.is_nccl_available()}
    found.facts["bfloat16"] = min(card.major for card in cards) >= 8
    if not found.facts["bfloat16"]:
        found.warnings.append("A GPU has no bfloat16, so runs use fp32. Pass --amp for float16.")
    cores = cores_per_process() // (1 if "LOCAL_WORLD_SIZE" in os.environ else count)
    if cores < _CORES_PER_GPU:
        found.warnings.append(
            f"{cores} cores for each GPU may not feed it. Ask for {_CORES_PER_GPU} or more, or "
            "train on the output of `selfsup pack` with views made on the device."
        )


def _limits(found: Findings) -> None:
    facts = found.facts
    facts |= {"cores": cores_per_process(), "memory_mb": psutil.virtual_memory().total // _MB}
    if os.path.isdir("/dev/shm"):
        facts["shared_memory_mb"] = free = shutil.disk_usage("/dev/shm").free // _MB
        if free < _SHARED_MEMORY_MB:
            found.warnings.append(
                f"/dev/shm has {free} MB free, too little for the loader's batches. Start the "
                "container with --shm-size=8g or --ipc=host."
            )
    facts["open_file_limit"] = files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= files < _OPEN_FILES:
        found.warnings.append(
            f"A process may open {files} files, which many workers can use up. Run: ulimit -n 65536"
        )
    root = cache_root().absolute()
    present = next(Path(path) for path in (root, *root.parents) if os.path.exists(path))
    facts |= {"cache": str(root), "cache_free_mb": shutil.disk_usage(present).free // _MB}
    remedy = "so images are decoded on every pass. Set SELFSUP_CACHE to a folder on a large disk."
    if not present.is_dir() or not os.access(present, os.W_OK):
        found.warnings.append(f"The cache {root} cannot be written, {remedy}")
    elif facts["cache_free_mb"] < _CACHE_MB:
        found.warnings.append(f"The cache's disk has {facts['cache_free_mb']} MB free, {remedy}")


def _check_kernels(found: Findings, device: torch.device) -> None:
    """Compare a convolution, its gradient and torchvision's NMS with the CPU's results."""

    def results(on: torch.device) -> list[torch.Tensor]:
        x = torch.linspace(-1, 1, 2 * 8 * 64).view(2, 8, 8, 8).to(on).requires_grad_()
        y = torch.conv2d(x, x[:, :, :3, :3])
        boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]], device=on)
        kept = importlib.import_module("torchvision.ops").nms(boxes, boxes[:, 3], 0.5)
        return [each.detach().cpu() for each in (y, *torch.autograd.grad(y.sum(), x), kept)]

    found.facts["device"] = str(device)
    try:
        torch.testing.assert_close(
            results(device), results(torch.device("cpu")), atol=0.1, rtol=0.02
        )
    except Exception as error:
        found.errors.append(
            f"{device} cannot compute: {_first_line(error)}. Install torch and torchvision "
            "together, in builds that support this device."
        )


def _all_reduce(found: Findings, device: torch.device) -> None:
    size = world_size()
    values = torch.full((16 * _MB // 4,), rank() + 1.0, device=device)
    dist.all_reduce(values.clone())  # the first one opens the connections
    began = time.perf_counter()
    dist.all_reduce(values)
    right = bool((values == size * (size + 1) / 2).all())
    speed = 16 / (time.perf_counter() - began)
    members = ranks.from_all((socket.gethostname(), right, torch.__version__, __version__))
    found.facts |= {"backend": str(dist.get_backend()), "all_reduce_mb_per_second": round(speed)}
    found.facts["machines"] = len({member[0] for member in members})
    found.facts["all_reduce"] = all(member[1] for member in members)
    if not found.facts["all_reduce"]:
        found.errors.append(
            "An all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1, and have the links checked."
        )
    if len({member[2:] for member in members}) > 1:
        found.errors.append("The machines' torch or selfsup differ. Install the same on each.")
    # A fault of another machine would otherwise go unseen.
    parts = ranks.from_all((socket.gethostname(), found.errors[:], found.warnings[:]))
    for host, *kinds in parts:
        for own, theirs in zip((found.errors, found.warnings), kinds):
            new = [text for text in theirs if not any(known.endswith(text) for known in own)]
            own.extend(f"On {host}: {text}" for text in new)


def examine(device_name: str | None = None, timeout: float = 60) -> Findings:
    """All processes of a job call this, and each gets the faults of all."""
    found = Findings()
    _libraries(found)
    _devices(found)
    _limits(found)
    found.facts["processes"] = max(world_size(), int(os.environ.get("WORLD_SIZE", 1)))
    try:
        device = training_device(device_name)
        _check_kernels(found, device)
        with ranks.process_group(device, timeout):
            if world_size() > 1:
                _all_reduce(found, device)
    except SelfsupError as error:
        found.errors.append(str(error))
    except RuntimeError as error:
        found.errors.append(
            f"The all-reduce failed: {_first_line(error)}. Run again with NCCL_DEBUG=INFO, and set "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that links the machines."
        )
    if found.facts["processes"] > 1:
        found.facts.setdefault("all_reduce", False)
    return found
