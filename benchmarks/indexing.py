"""Time and memory to index an ImageNet-sized set, and what a forked worker copies of it.

    python benchmarks/indexing.py [--entries 1300000] [--folder] [--json FILE]

Each layout is indexed in a fresh fork, after the imports. Needs Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.storage.atomic import write_json

CLASSES = 1000


def megabytes(file: str, key: str) -> float:
    found = re.search(rf"^{key}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    assert found is not None
    return int(found[1]) / 1024


def in_fork(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.join()


def generate(root: Path, entries: int, every_file: bool) -> None:
    """Empty files do, since indexing opens none. A list needs only its first ones to exist."""
    for label in range(CLASSES):
        (root / f"train/n{label:08}").mkdir(parents=True)
    with open(root / "list.txt", "w") as lines:
        for index in range(entries):
            label = index * CLASSES // entries
            name = f"train/n{label:08}/n{label:08}_{index}.JPEG"
            lines.write(f"{name} {label}\n")
            if every_file or index < 500:
                open(f"{root}/{name}", "w").close()


def copied_by_worker(splits: Splits) -> float:
    """Memory that stops being shared while a worker reads every path and label."""
    images, before = splits.train, megabytes("smaps_rollup", "Private_Dirty")
    assert images.labels is not None
    for index in range(len(images)):
        images.path(index)
        images.labels[index]
    return megabytes("smaps_rollup", "Private_Dirty") - before


def measure(source: Path) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of peak memory
    memory, wall, cpu = megabytes("status", "VmRSS"), time.perf_counter(), time.process_time()
    splits = open_splits(DataSettings(source=str(source)))
    return {
        "entries": len(splits.train) + len(splits.queries),
        "seconds": time.perf_counter() - wall,
        "cpu_seconds": time.process_time() - cpu,
        "peak_mb": megabytes("status", "VmHWM") - memory,
        "kept_mb": megabytes("status", "VmRSS") - memory,
        "copied_per_worker_mb": in_fork(copied_by_worker, splits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=1_300_000)
    parser.add_argument("--folder", action="store_true", help="also create and index the files")
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        generate(root, options.entries, options.folder)
        results = {"list file": in_fork(measure, root / "list.txt")}
        if options.folder:
            results["class folders"] = in_fork(measure, root / "train")
    print(
        "| Dataset | Entries | Seconds | CPU seconds | Peak MB | Kept MB | MB copied by a worker |"
    )
    print("|---" * 7 + "|")
    for layout, result in results.items():
        entries, *figures = result.values()
        print(f"| {layout} | {entries:,} | " + " | ".join(f"{x:.1f}" for x in figures) + " |")
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    main()
