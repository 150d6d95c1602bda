"""Tar shards and packs at one size and at ten times that: is time linear and memory flat?

    python benchmarks/scaling.py [--images 5000] [--json FILE]

Each step runs in a fresh fork with the cache off. Memory is the peak growth of the process's own
pages: those of a mapped shard belong to the page cache, which drops them when it needs room.
"""

from __future__ import annotations

import argparse
import io
import multiprocessing
import os
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from selfsup.api.pack import pack
from selfsup.console import logger
from selfsup.data.batches.training import load_training_images
from selfsup.data.opening import open_images
from selfsup.storage.atomic import write_json

SIDE = 64
BATCH = 256
IMAGES_PER_TAR = 2500


def write_tars(folder: Path, count: int) -> None:
    rng, jpegs = np.random.default_rng(0), []
    for _ in range(100):
        buffer = io.BytesIO()
        coarse = Image.fromarray(rng.integers(0, 256, (9, 12, 3), dtype=np.uint8))
        coarse.resize((128, 96)).save(buffer, "JPEG")
        jpegs.append(buffer.getvalue())
    folder.mkdir(parents=True)
    for start in range(0, count, IMAGES_PER_TAR):
        with tarfile.open(folder / f"{start:09}.tar", "w") as archive:
            for index in range(start, min(start + IMAGES_PER_TAR, count)):
                for ending, data in (("jpg", jpegs[index % 100]), ("cls", b"%d" % (index % 10))):
                    member = tarfile.TarInfo(f"{index:09}.{ending}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def epoch(source: Path) -> None:
    images = open_images(source)
    order = np.random.default_rng(0).permutation(len(images))
    for start in range(0, len(order), BATCH):
        loaded, _, skipped = load_training_images(images, order[start : start + BATCH], SIDE)
        assert not skipped and np.stack(loaded).any()


STEPS: dict[str, Callable[[Path], object]] = {
    "index tar shards": lambda root: open_images(root / "tars"),
    "shuffled epoch from tar shards": lambda root: epoch(root / "tars"),
    "write a pack": lambda root: pack(root / "tars", root / "pack", size=SIDE, shard_mb=64),
    "shuffled epoch from the pack": lambda root: epoch(root / "pack"),
}


def own_megabytes(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def measure(step: Callable[[Path], object], root: Path) -> dict[str, float]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def timed() -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        step(root)
        sender.send(
            {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
        )

    start = peak = own_megabytes(psutil.Process())
    process = context.Process(target=timed)
    process.start()
    sender.close()
    watched = psutil.Process(process.pid)
    while not receiver.poll(0.005):
        peak = max(peak, own_megabytes(watched))
    result = receiver.recv()
    process.join()
    return {**result, "memory_mb": peak - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=5000, help="the smaller of the two sizes")
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    logger.setLevel("WARNING")
    torch.set_num_threads(1)
    sizes = {"1x": options.images, "10x": 10 * options.images}
    results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in STEPS}
    for size, count in sizes.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SELFSUP_CACHE"] = f"{scratch}/cache"
            write_tars(Path(scratch, "tars"), count)
            for name, step in STEPS.items():
                results[name][size] = {"images": count, **measure(step, Path(scratch))}
    small, large = (f"{count:,}" for count in sizes.values())
    print(f"| Step | CPU s, {small} | CPU s, {large} | Ratio | MB, {small} | MB, {large} |")
    print("|---" * 6 + "|")
    for name, result in results.items():
        (cpu1, mb1), (cpu10, mb10) = ((r["cpu_seconds"], r["memory_mb"]) for r in result.values())
        print(
            f"| {name} | {cpu1:.2f} | {cpu10:.2f} | {cpu10 / cpu1:.1f} | {mb1:.0f} | {mb10:.0f} |"
        )
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    main()
