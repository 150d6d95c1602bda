"""Memory and utilisation: this process's from the kernel, a GPU's through NVML."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from pathlib import Path
from typing import Any

import psutil

from selfsup.errors import SelfsupError

MB = 2**20
_PAUSE = 0.05  # seconds between samples


class Meter:
    """Follows memory from its creation on. `sample` belongs between timed runs."""

    def __init__(self, cuda_id: int | None = None) -> None:
        self._process = psutil.Process()
        self._peak = self._process.memory_info().rss
        self._gpu = None if cuda_id is None else GpuMeter(cuda_id)
        self._due = 0.0

    def sample(self) -> None:
        if time.monotonic() < self._due:
            return
        self._peak = max(self._peak, self._process.memory_info().rss)
        if self._gpu is not None:
            self._gpu.sample()
        self._due = time.monotonic() + _PAUSE

    def figures(self) -> dict[str, Any]:
        resident = self._process.memory_info().rss
        figures = {
            "cpu_memory_mb": max(self._peak, resident, _high_water_mark()) / MB,
            "cpu_memory_steady_mb": resident / MB,
        }
        return figures if self._gpu is None else figures | self._gpu.figures()


def _high_water_mark() -> int:
    # Linux sees peaks inside a run too. Not ru_maxrss, which starts at the parent's size.
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


def physical_gpu(cuda_id: int, visible: str | None) -> int | str:
    """NVML's index or UUID for CUDA device `cuda_id`. NVML ignores CUDA_VISIBLE_DEVICES.

    Indices agree only under CUDA_DEVICE_ORDER=PCI_BUS_ID, which measuring processes run with.
    """
    if visible is None:
        return cuda_id
    entries = [entry.strip() for entry in visible.split(",") if entry.strip()]
    if cuda_id >= len(entries):
        raise SelfsupError(f"There is no cuda:{cuda_id}: CUDA_VISIBLE_DEVICES is '{visible}'.")
    return int(entries[cuda_id]) if entries[cuda_id].isdecimal() else entries[cuda_id]


class GpuMeter:
    """GPU memory and utilisation. Without NVML it gives a `note` in place of figures."""

    def __init__(self, cuda_id: int) -> None:
        self._memory: list[int] = []
        self._utilisation: list[int] = []
        self._facts: dict[str, Any] = {}
        self._handle = None
        try:
            import pynvml
        except ImportError:
            self._facts["note"] = "For GPU memory and utilisation, run: pip install nvidia-ml-py"
            return
        self._nvml = pynvml
        gpu = physical_gpu(cuda_id, os.environ.get("CUDA_VISIBLE_DEVICES"))
        try:
            pynvml.nvmlInit()
            if isinstance(gpu, int):
                handle = pynvml.nvmlDeviceGetHandleByIndex(gpu)
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
            self._before = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            self._facts["gpu"] = pynvml.nvmlDeviceGetName(handle)
            self._facts["gpu_driver"] = pynvml.nvmlSystemGetDriverVersion()
            self._handle = handle
        except pynvml.NVMLError as error:
            self._facts["note"] = f"NVML cannot read cuda:{cuda_id}: {error}."

    def sample(self) -> None:
        if self._handle is None:
            return
        with contextlib.suppress(self._nvml.NVMLError):
            self._memory.append(self._used())
        with contextlib.suppress(self._nvml.NVMLError):  # MIG slices report none
            self._utilisation.append(self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)

    def _used(self) -> int:
        for process in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return process.usedGpuMemory
        # In a container NVML lists the host's process ids, so take the device's growth.
        return max(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used - self._before, 0)

    def figures(self) -> dict[str, Any]:
        figures = dict(self._facts)
        if self._memory:
            figures["gpu_memory_mb"] = max(self._memory) / MB
        if self._utilisation:
            figures["gpu_utilization"] = statistics.fmean(self._utilisation)
        return figures
