"""Random state that needs no saving: each step is seeded from its position in the run."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_globally(device: torch.device, *place: int) -> None:
    """Seed Python, numpy and torch from a tuple such as (seed, process, iteration)."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    seed = int.from_bytes(digest, "little") >> 1
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed also queues work for each GPU
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextlib.contextmanager
def private_randomness(device: torch.device) -> Iterator[None]:
    """A block with a fixed seed, after which the global streams go on as if it had not run."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_globally(device, 0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
