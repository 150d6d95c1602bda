"""Does adapting improve the weights that a run starts from? See docs/benchmarks.md.

python benchmarks/adapt.py DATA OUT ROW... [--seeds 0 1 2] [--minutes M | --iters N]

DATA holds eurosat/ and cifar10/, for `crops` fruits/, and for `third` fashion/{train,test}/CLASS/.
A score is kNN on the test images with 10 labelled images a class as the bank. Runs are never shown
test images.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import selfsup
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.storage.recipes import recipes

RESNET, DINOV2 = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"
VIT_ONLY = ("mae", "ibot", "dinov2", "ijepa")
METHODS = [
    name
    for name, path in recipes().items()
    if "_base_/pretrain.py" in path.read_text() and "_" not in name and name not in VIT_ONLY
]
TEST_IMAGES = 200  # of each class


class Images:
    """A set's pool, its few labels, and those labels with test images to be scored on."""

    def __init__(self, data: Path, out: Path, name: str) -> None:
        root = crops(data / "fruits", out / name) if name == "crops" else data / name
        euro = name == "eurosat"
        self.name, self.pool = name, root / ("pool" if euro else "train")
        self.labelled = root / "labelled" if euro else out / f"{name}-labelled"
        self.scoring = out / f"{name}-scoring"
        if not self.scoring.exists():
            if not euro:
                link(self.pool, self.labelled / "train", slice(0, 10))
                link(self.pool, self.labelled / "val", slice(10, 20))
            link(self.labelled / "train", self.scoring / "train", slice(None))
            link(root / "test", self.scoring / "val", slice(TEST_IMAGES))

    def score(self, weights: str | Path, size: int) -> float:
        found = selfsup.probe(weights, self.scoring, evaluators=["KNN"], image_size=size, workers=0)
        return found["knn_top1"]


def crops(boxes: Path, folder: Path) -> Path:
    """Class folders of each image's largest box, if both its sides have 48 px or more."""
    splits = {} if folder.exists() else open_dataset(boxes, DataSettings(), "boxes").splits
    for split, images in splits.items():
        for index, truth in enumerate(images.boxes.images):
            sides = (truth.boxes[:, 2:] - truth.boxes[:, :2]).min(1)
            if sides.max(initial=0) >= 48:
                own = folder / split / images.classes[truth.labels[sides.argmax()]]
                own.mkdir(parents=True, exist_ok=True)
                box = tuple(truth.boxes[sides.argmax()].tolist())
                part = Image.fromarray(images.load(index)).crop(box)
                part.save(own / f"{index}.jpg", quality=95)
    return folder


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def link(source: Path, target: Path, part: slice) -> None:
    for folder in sorted(path for path in source.iterdir() if path.is_dir()):
        (target / folder.name).mkdir(parents=True, exist_ok=True)
        for file in sorted(folder.iterdir())[part]:
            (target / folder.name / file.name).symlink_to(file.resolve())


class Table:
    """Runs whole commands, and keeps each result in OUT/results.json so that none is redone."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.file = options, options.out / "results.json"
        options.out.mkdir(parents=True, exist_ok=True)
        self.results = json.loads(self.file.read_text()) if self.file.exists() else {}

    def once(self, name: str, measure) -> dict:
        if name not in self.results:
            self.results[name] = measure(self.options.out / name)
            self.file.write_text(json.dumps(self.results, indent=1))
        return self.results[name]

    def row(self, name, words, minutes, weights=RESNET, size=64, seeds=None, pool=None) -> None:
        images = Images(self.options.data, self.options.out, name)
        iters, minutes = self.options.iters, self.options.minutes or minutes
        length = {"iters": iters} if iters else {"minutes": minutes}
        label = "-".join([name, *(word for word in words if word not in ("train", "--views"))])
        label += f"-on-{pool.name}" if pool else "" if weights == RESNET else "-from-dinov2"
        start = self.once(f"{name}-{size}-start", lambda _: {"knn": images.score(weights, size)})

        def measure(folder: Path, seed: int) -> dict:
            flags = {"data": pool or images.pool, "val-data": images.labelled, "weights": weights}
            flags |= {"image-size": size, **length, "seed": seed, "work-dir": folder}
            command = [*words, *(f"--{key}={value}" for key, value in flags.items())]
            if iters:  # only the last weights count, and no time is being filled
                command += ["--val-interval=0", "--cfg-options", "report=False"]
            cache = self.options.out / "cache" if iters else f"{folder}.cache"
            environment = {**os.environ, "SELFSUP_CACHE": str(cache)}
            began, used = time.time(), cpu_seconds()
            with open(f"{folder}.log", "w") as log:
                program = [sys.executable, "-m", "selfsup", *command]
                subprocess.run(program, env=environment, stdout=log, stderr=log, check=True)
            seconds, summary = time.time() - began, folder / "run.json"
            steps = json.loads(summary.read_text())["iter"] if summary.exists() else None
            cost = {"seconds": seconds, "cpu": cpu_seconds() - used, "steps": steps}
            return {"knn": images.score(folder, size), **cost}

        runs = [
            self.once(f"{label}-{seed}", lambda folder, seed=seed: measure(folder, seed))
            for seed in seeds or self.options.seeds
        ]
        mean = statistics.mean(run["knn"] for run in runs)
        each = (f"{key} {[round(run[key] or 0, 1) for run in runs]}" for key in runs[0])
        print(f"| {label} | {start['knn']:.1f} | {mean:.1f} | {' | '.join(each)} |", flush=True)


def noise(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2000, 64, 64, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return folder


def main() -> None:
    rows = ["simclr", "distill", "every", "third", "dinov2", "auto", "auto_cifar", "auto_noise"]
    rows.append("crops")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="+", choices=rows)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, help="in place of each row's own")
    parser.add_argument("--iters", type=int, help="for a busy machine; runs then share a cache")
    parser.add_argument("--sets", nargs="+", default=["eurosat", "cifar10"], help="for `every`")
    parser.add_argument(
        "--methods", nargs="+", default=METHODS, help="for `every`, `third`, `crops`"
    )
    options = parser.parse_args()
    table = Table(options)
    for row in options.rows:
        if row in ("simclr", "distill"):
            table.row("eurosat", ["train", row, "--views", "overhead"], 5)
        elif row in ("every", "third"):
            for method in options.methods:
                for name in options.sets if row == "every" else ("fashion",):
                    table.row(name, ["train", method], 2, seeds=[0])
        elif row == "crops":
            for method in options.methods if options.methods != METHODS else ("distill", "simclr"):
                table.row("crops", ["train", method], 5, size=224)
        elif row == "dinov2":
            table.row("eurosat", ["train", "simclr", "--views", "overhead"], 10, DINOV2, 56)
        else:
            pool = noise(options.out / "noise") if row == "auto_noise" else None
            table.row("cifar10" if row == "auto_cifar" else "eurosat", ["auto"], 15, pool=pool)


if __name__ == "__main__":
    main()
