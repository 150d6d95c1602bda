"""A whole one-step `selfsup train` with a warm cache, against importing torch and torchvision."""

from __future__ import annotations

import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from stages.race import Result, Setup, in_turn


def startup(setup: Setup) -> Result:
    """The ratio is of seconds, so less is better. `cpu` is the same ratio in CPU time."""
    folder = setup.scratch / "startup"
    train = ["-m", "selfsup", "train", "simclr", "--data", str(setup.data / "cifar10" / "test")]
    train += ["--backbone", "convnet", "--batch-size", "32", "--iters", "1", "--workers", "0"]
    train += ["--device", str(setup.device), "--work-dir", str(folder)]
    train += ["--cfg-options", "report=False", "custom_hooks=[]"]
    # An installed package has its bytecode, so a checkout may keep its own too.
    env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    busy: tuple[list[float], list[float]] = ([], [])

    def side(words: list[str], own: list[float]) -> Callable[[], float]:
        def seconds() -> float:
            shutil.rmtree(folder, ignore_errors=True)
            began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([sys.executable, *words], env=env, check=True, stdout=subprocess.DEVNULL)
            own.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
            return time.perf_counter() - began

        return seconds

    if not setup.quick:
        side(train, [])()  # fills the caches of images and of compiled kernels
    bare = side(["-c", "import torch, torchvision"], busy[1])
    times = in_turn(setup.count(5), side(train, busy[0]), bare)
    cpu = statistics.median(ours / theirs for ours, theirs in zip(*busy))
    return Result("import torch, torchvision", "s", *times, extras={"cpu": cpu})
