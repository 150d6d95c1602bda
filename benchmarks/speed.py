"""Time selfsup and its peers in turn on every stage of training. See docs/benchmarks.md.

python benchmarks/speed.py --data DIR --json speed.json
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import logging
import os
import platform
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

# JSON key: the module in stages/ with the function of that name, and the ratio aimed at.
STAGES = {
    "views_224_jpeg": ("views", 6),
    "views_224_cached": ("views", 15),
    "views_32": ("views", 20),
    "multicrop": ("views", 6),
    "views_224_jpeg_albumentations": ("views_albumentations", 2),
    "views_224_cached_albumentations": ("views_albumentations", 4),
    "multicrop_albumentations": ("views_albumentations", 3),
    "views_bands_albumentations": ("views_albumentations", 2),
    "train_step": ("training", 1.7),
    "validation": ("scoring", 4),
    "linear_sweep": ("scoring", 3),
    "engine_efficiency": ("engine", 0.97),
    "startup": ("startup", 1.2),
    "time_to_mIoU": ("fine_tuning", 3),
    "time_to_mAP": ("fine_tuning", 2),
}
# These take about twenty minutes each, and have a set of their own.
LONG = {"time_to_mIoU": "nuclei", "time_to_mAP": "fruits"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds photos/, cifar10/, nuclei/ and fruits/")
    add("--ultralytics", type=Path, metavar="PYTHON", help="of an environment with Ultralytics")
    add("--json", type=Path, help="write the figures here, after each stage")
    add("--only", nargs="+", choices=STAGES, metavar="KEY", help=", ".join(STAGES))
    add("--device", help="default: a GPU if there is one")
    add("--workers", type=int, help="lightly's loader processes (default: one a core, up to 8)")
    add("--rounds", type=int, help="rounds of each stage (default: 3 or 5, by its length)")
    add("--quick", action="store_true", help="only check that it runs: the figures mean nothing")
    options = parser.parse_args()
    lacking = {key: f"it needs {options.data / name}" for key, name in LONG.items()}
    lacking = {key: lacking[key] for key in LONG if not (options.data / LONG[key]).is_dir()}
    if not options.ultralytics:
        lacking["time_to_mAP"] = "it needs --ultralytics"
    for key in lacking.keys() & (options.only or STAGES):
        (parser.error if options.only else print)(f"{key} cannot be measured: {lacking[key]}")
    options.only = [key for key in STAGES if key in (options.only or STAGES.keys() - lacking)]
    for key in (key for key in options.only if key not in LONG):
        photos = key.startswith(("views_224", "views_bands", "multicrop"))
        for folder in ["photos"] if photos else ["cifar10/train", "cifar10/test"]:
            if not (options.data / folder).is_dir():
                parser.error(f"{key} needs class folders of images in {options.data / folder}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    for peer in _peers(options.only):
        if importlib.util.find_spec(peer) is None:
            parser.error(f"{peer}, a peer, is not installed: pip install {peer}")
    return options


def _peers(keys: list[str]) -> set[str]:
    """Those that must be installed beside selfsup."""
    short = (key for key in keys if key not in LONG)
    peers = {"albumentations" if key.endswith("_albumentations") else "lightly" for key in short}
    return peers | ({"segmentation_models_pytorch"} if "time_to_mIoU" in keys else set())


def hardware(device: Any, peers: set[str]) -> dict[str, Any]:
    import torch

    from selfsup.data.batches.workers import cores_per_process

    cpu, info = platform.processor(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            cpu = line.partition(":")[2].strip()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": cpu,
        "cores": cores_per_process(),
        "threads": torch.get_num_threads(),
        **{name: version(name) for name in ("torch", *sorted(peers), "scikit-learn")},
    }


def table_row(key: str, result: Any) -> str:
    ours, theirs = (statistics.median(rates) for rates in (result.ours, result.theirs))
    cells = [
        f"`{key}`",
        f"**{result.ratio:.2f}** ({min(result.ratios):.2f} to {max(result.ratios):.2f})",
        f"{STAGES[key][1]:g}",
        f"{ours:,.{0 if ours > 100 else 2}f}",
        f"{theirs:,.{0 if theirs > 100 else 2}f} ({result.peer})",
        result.unit,
        ", ".join(f"{name} {value:.4g}" for name, value in result.extras.items())
        + ": **the scores differ**" * (result.agrees is False),
    ]
    return f"| {' | '.join(cells)} |"


def measure(options: argparse.Namespace, scratch: Path) -> None:
    # Both peers ask a server for their latest version unless told not to.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
    os.environ["SELFSUP_CACHE"] = str(scratch / "cache")
    from stages.race import Setup

    from selfsup.console import logger
    from selfsup.ops.device import pick_device
    from selfsup.storage.atomic import atomic_path

    for handler in logger.handlers:
        handler.setLevel(logging.ERROR)
    device = pick_device(options.device)
    figures = hardware(device, _peers(options.only))
    workers = min(8, figures["cores"]) if options.workers is None else options.workers
    more = options.quick, options.rounds, options.ultralytics and options.ultralytics.absolute()
    setup = Setup(options.data.resolve(), scratch, device, workers, *more)
    figures |= {"peer_workers": workers, "quick": options.quick}
    print(", ".join(f"{name}: {value}" for name, value in figures.items()), end="\n\n")
    print("| Key | Median ratio (range) | Target | selfsup | Peer | Unit | Also |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for key in options.only:
        start = time.monotonic()
        result = getattr(importlib.import_module(f"stages.{STAGES[key][0]}"), key)(setup)
        figures |= {**result.figures(key), f"{key}_seconds": time.monotonic() - start}
        print(table_row(key, result), flush=True)
        if options.json:
            with atomic_path(options.json) as path:
                path.write_text(json.dumps(figures, indent=2) + "\n")


def main() -> None:
    options = parse()
    from selfsup.errors import SelfsupError

    try:
        with tempfile.TemporaryDirectory(prefix="selfsup-speed-") as scratch:
            measure(options, Path(scratch))
    except SelfsupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
