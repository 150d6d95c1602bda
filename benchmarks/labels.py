"""What a hundred labels give with `select` and `selftrain`. See docs/benchmarks.md.

python benchmarks/labels.py DATA OUT ROW... [--set cifar10] [--seeds 0 1 2] [--iters N]

DATA holds eurosat/ and cifar10/. The pool's true labels play the labeller, and no run is shown a
test image. With --dev, 2,000 pool images are set aside and scored instead: use that to tune.
"""

from __future__ import annotations

import argparse
import csv
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import selfsup
from selfsup.evaluation.linear import LinearProbe
from selfsup.tasks.classification.cover import Reduction, cover, uncertainty
from selfsup.tasks.classification.suspects import suspects

START, SIZE = "timm:resnet18.a1_in1k", 64
POOL, TEST = 8000, 2000


def by_folder(root: Path, count: int | None = None) -> dict[str, str]:
    files = sorted(root.glob("*/*.jpg"))
    order = np.sort(np.random.default_rng(0).permutation(len(files))[:count])
    return {str(files[index]): files[index].parent.name for index in order}


class Study:
    """A set's pool, its given labels and its test images, each as {path: label}."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, root = options, options.data.resolve() / options.set
        self.out = options.out.resolve() / (options.set + ("-dev" if options.dev else ""))
        self.out.mkdir(parents=True, exist_ok=True)
        if options.set == "eurosat":
            with (root / "pool_labels.csv").open() as file:
                self.pool = {str(root / row["file"]): row["label"] for row in csv.DictReader(file)}
            self.train, self.val = (by_folder(root / "labelled" / n) for n in ("train", "val"))
        else:
            self.pool = by_folder(root / "train", POOL)
            others = [
                pair for pair in by_folder(root / "train").items() if pair[0] not in self.pool
            ]
            classes = [others[start : start + 20] for start in firsts(others)]
            self.train, self.val = (dict(p for c in classes for p in c[n::2]) for n in (0, 1))
        self.test = by_folder(root / "test", TEST)
        if options.dev:
            pairs = [*self.pool.items()]
            self.test = {pairs[i][0]: pairs[i][1] for i in range(0, POOL, POOL // TEST)}
            self.pool = {path: name for path, name in pairs if path not in self.test}
        self.classes = sorted(set(self.pool.values()))

    def listed(self, name: str, paths: list[str] | dict[str, str]) -> Path:
        (self.out / f"{name}.txt").write_text("".join(f"{path}\n" for path in paths))
        return self.out / f"{name}.txt"

    def table(self, name: str, **splits: dict[str, str]) -> Path:
        """One split has no column, so it is what a labeller hands back."""
        rows = [
            (path, label, split) for split, own in splits.items() for path, label in own.items()
        ]
        with (self.out / f"{name}.csv").open("w", newline="") as file:
            width = 2 if len(splits) == 1 else 3
            csv.writer(file).writerows(row[:width] for row in [("path", "label", "split"), *rows])
        return self.out / f"{name}.csv"

    def features(self, part: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The start's features and the labels of `pool` or `test`."""
        images, file = getattr(self, part), self.out / f"{part}.npz"
        if not file.exists():
            selfsup.embed(START, self.listed(part, images), file, image_size=SIZE)
        with np.load(file) as stored:
            labels = [self.classes.index(images[path]) for path in stored["paths"]]
            return torch.from_numpy(stored["features"]), torch.tensor(labels)

    def probe(self, rows: list[int]) -> float:
        """The test accuracy of the linear probe on these rows of the pool."""
        (features, labels), (queries, truth) = self.features("pool"), self.features("test")
        head = LinearProbe().fit(features[rows], labels[rows], len(self.classes))
        return 100 * float((head(queries).argmax(1) == truth).double().mean())

    def fit(self, recipe: str, name: str, minutes: float, **arguments: object) -> selfsup.Run:
        options, folder = self.options, self.out / f"{name}-{time.time_ns()}"
        length = {"iters": options.iters} if options.iters else {"minutes": minutes}
        views = "overhead" if options.set == "eurosat" else None
        return selfsup.train(recipe, work_dir=folder, views=views, **length, **arguments)

    def adapted(self, seed: int) -> object:
        if self.options.adapted:
            return self.options.adapted[seed % len(self.options.adapted)]
        pool = self.listed("pool", self.pool)
        return self.fit("distill", "adapt", 5, data=pool, weights=START, seed=seed)

    def selftrain(
        self, weights: object, minutes: float, seed: int, labels: Path, pool=None, test=None
    ) -> dict[str, float]:
        """The test scores of the probe that the run starts as, and of what it delivers."""
        data, scored = self.listed("unlabelled", pool or self.pool), test or self.test
        arguments = {"data": data, "val_data": labels, "weights": weights, "image_size": SIZE}
        stated = {"cfg_options": self.options.cfg_options, "seed": seed}
        began = time.process_time()
        run = self.fit("selftrain", "selftrain", minutes, **arguments, **stated)
        seconds = time.process_time() - began
        head = self.out / "probe.pth"
        selfsup.probe(weights, labels, evaluators=["KNN"], image_size=SIZE, save=head)
        found = {"iters": run.history[-1]["iter"], "cpu_seconds": seconds}
        for name, model in (("probe", head), ("selftrain", run)):
            scores = selfsup.evaluate(model, self.table("test", all=scored))
            found |= {name: scores["top1"], f"{name}_balanced": scores["balanced_accuracy"]}
        return found | {"fell_back": run.scores["probe_kept"]}

    def given(self) -> Path:
        return self.table("given", train=self.train, val=self.val)


def firsts(pairs: list[tuple[str, str]]) -> list[int]:
    return np.unique([label for _, label in pairs], return_index=True)[1].tolist()


def picks(study: Study, seed: int) -> dict[str, float]:
    """Selected against random labels. Seed 0 selects from the pool, and others from 90% of it."""
    study.features("pool")
    paths, rng = list(study.pool), np.random.default_rng(seed)
    offered = np.sort(rng.permutation(len(paths))[: len(paths) * 9 // 10 if seed else None])
    listed = study.listed("offered", [paths[row] for row in offered])
    rows = [paths.index(path) for path in selfsup.select(study.out / "pool.npz", listed, 300)]
    found = {}
    for count in (30, 100, 300):
        draws = [rng.permutation(len(paths))[:count].tolist() for _ in range(5)]
        found[f"random_{count}"] = statistics.mean(map(study.probe, draws))
        found[f"selected_{count}"] = study.probe(rows[:count])
    return found


def going_on(study: Study, seed: int) -> dict[str, float]:
    """Doubling the labels by the cover alone, and by the cover of what a probe is unsure of."""
    features, labels = study.features("pool")
    offered = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels))[:4000])
    points, found = Reduction(features)(features[offered]), {}
    order = [row for row, _ in zip(cover(points, points[:0]), range(400))]
    for count in (20, 50, 100, 200):
        known, answers = points[order[:count]], labels[offered[order[:count]]].numpy()
        unsure = cover(points, known, uncertainty(points, known, answers, labels_a_class=0))
        more = [row for row, _ in zip(unsure, range(count))]
        found[f"cover_{count}"] = study.probe(offered[order[: 2 * count]].tolist())
        found[f"unsure_{count}"] = study.probe(offered[order[:count] + more].tolist())
    return found


def wrong_labels(study: Study, seed: int) -> dict[str, float]:
    """2,000 labels, of which 5% are changed to another class."""
    features, truth = study.features("pool")
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(truth))[:2000]
    labels = truth[rows]
    untouched = suspects(features[rows], labels, 10)
    labels[:100] = (labels[:100] + torch.from_numpy(rng.integers(1, 10, 100))) % 10
    listed = [row for row, *_ in suspects(features[rows], labels, 10)]
    hits = sum(row < 100 for row in listed)
    return {"found": hits, "listed": len(listed), "listed_untouched": len(untouched)}


def start(study: Study, seed: int) -> dict[str, float]:
    return study.selftrain(START, 3, seed, study.given())


def adapted(study: Study, seed: int) -> dict[str, float]:
    return study.selftrain(study.adapted(seed), 3, seed, study.given())


def selected(study: Study, seed: int) -> dict[str, float]:
    weights = study.adapted(seed)
    chosen = selfsup.select(weights, study.listed("pool", study.pool), 100, image_size=SIZE)
    labels = study.table("picks", all={path: study.pool[path] for path in chosen})
    return study.selftrain(weights, 3, seed, labels)


def unequal(study: Study, seed: int) -> dict[str, float]:
    """The pool and the test images thin out to a twentieth from the first class to the last."""
    rng = np.random.default_rng(seed)
    shares = dict(zip(rng.permutation(study.classes), np.geomspace(1, 0.05, 10)))
    pool, test = (
        {path: name for path, name in part.items() if rng.random() < shares[name]}
        for part in (study.pool, study.test)
    )
    return study.selftrain(START, 3, seed, study.given(), pool, test)


def strangers(study: Study, seed: int) -> dict[str, float]:
    """Four of the pool's ten classes have no label and are not scored."""
    known = set(np.random.default_rng(seed).permutation(study.classes)[:6])
    train, val, test = (
        {path: name for path, name in part.items() if name in known}
        for part in (study.train, study.val, study.test)
    )
    return study.selftrain(START, 3, seed, study.table("six", train=train, val=val), test=test)


def million(study: Study, seed: int) -> dict[str, float]:
    """The command's time and memory for 10,000 of a million made-up features of width 512."""
    rng, image, file = np.random.default_rng(seed), study.out / "a.png", study.out / "million.npz"
    Image.new("RGB", (8, 8)).save(image)
    features = rng.standard_normal((1_000_000, 512), np.float32)
    for block in features.reshape(1000, 1000, 512):
        block += rng.standard_normal(512, np.float32)
    np.savez(file, features=features, paths=np.full(len(features), str(image)))
    del features, block
    command = ["select", file, "--count", "10000", "--out", study.out / "million.txt"]
    subprocess.run([sys.executable, "-m", "selfsup", *command], check=True)
    file.unlink()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"cpu_seconds": used.ru_utime + used.ru_stime, "peak_gb": used.ru_maxrss / 1e6}


ROWS = (picks, going_on, wrong_labels, start, adapted, selected, unequal, strangers, million)


def main() -> None:
    rows = {row.__name__: row for row in ROWS}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("out", type=Path)
    add("rows", nargs="+", choices=rows)
    add("--set", choices=("eurosat", "cifar10"), default="eurosat")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--iters", type=int, help="a fixed length for each run, in place of its minutes")
    add("--adapted", nargs="+", metavar="WEIGHTS", help="adapted already, one for each seed")
    add("--dev", action="store_true")
    add("--cfg-options", type=json.loads, default={}, metavar="JSON", help="for selftrain")
    options = parser.parse_args()
    study = Study(options)
    for name in options.rows:
        results = []
        for seed in options.seeds:
            results.append(rows[name](study, seed))
            with (study.out / "results.jsonl").open("a") as file:
                print(json.dumps({"row": name, "seed": seed, **results[-1]}), file=file)
        means = {key: statistics.mean(float(each[key]) for each in results) for key in results[0]}
        print(f"{name}: " + "  ".join(f"{key} {value:.1f}" for key, value in means.items()))


if __name__ == "__main__":
    main()
