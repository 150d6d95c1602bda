"""The hardware and versions that a measurement was taken with."""

from __future__ import annotations

import contextlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from selfsup.version import __version__


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": _processor(),
        "cpu_cores": usable_cores(),
        "ram_gb": round(psutil.virtual_memory().total / 2**30, 1),
        "os": platform.platform(),
        "python_version": platform.python_version(),
        "selfsup_version": __version__,
        "torch_version": metadata.version("torch"),
    }


def usable_cores() -> int:
    """Physical cores, or as many as this process may run on if those are fewer."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None
    return min(count for count in (psutil.cpu_count(False), allowed, psutil.cpu_count()) if count)


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
