"""Which label-free scores predict kNN accuracy, when adapting and when training from scratch?

    python benchmarks/label_free.py eurosat=DIR/eurosat/pool_labels.csv cifar10=DIR/cifar10/train

Each set is any labelled source. Short runs, sound and unsound, are scored as they go. The truth is
leave-one-out kNN on 80 images a class that were not trained on. The same --work-dir resumes.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import stats

import selfsup
from selfsup.data.opening import open_images
from selfsup.evaluation.names import LABEL_FREE, LESS_IS_BETTER
from selfsup.evaluation.outcomes import compare
from selfsup.evaluation.significance import restored, stored
from selfsup.storage.atomic import write_json

TRUTH = "knn_loo_top1"
RATE = "optim_wrapper.optimizer.lr"
NO_VIEWS = dict(type="View", count=2, scale=(0.95, 1.0), jitter_prob=0, gray_prob=0, blur_prob=0)
REGIMES = {
    "adapting": dict(weights="timm:resnet18.a1_in1k", image_size=64, iters=40, batch_size=48),
    "from scratch": dict(backbone="convnet", image_size=32, iters=120, batch_size=64),
}
RUNS = {
    "adapting": {
        "simclr": ("simclr", {}),
        "byol": ("byol", {}),
        "vicreg, harsh views": ("vicreg", {"views": "photo", "adapt.keep_start": 0}),
        "simclr, high rate": ("simclr", {RATE: 2e-2, "adapt.keep_start": 0}),
        "simclr, all layers": ("simclr", {"adapt": False, "amp.enable": "auto"}),
    },
    "from scratch": {
        "simclr": ("simclr", {}),
        "byol": ("byol", {}),
        "vicreg": ("vicreg", {}),
        "simclr, high rate": ("simclr", {RATE: 0.5}),
        "simclr, no views": ("simclr", {"train_dataloader.dataset.views": [NO_VIEWS]}),
    },
}


def write_subsets(source, folder):
    """`pool`: 200 images a class, without labels. `scored`: 80 others, 2 of them as the bank."""
    images = open_images(source)
    for label in np.unique(images.labels):
        own = np.random.default_rng(0).permutation(np.flatnonzero(images.labels == label))
        parts = [f"scored/train/{label}"] * 2 + [f"scored/val/{label}"] * 78 + ["pool"] * 200
        for part, index in zip(parts, own.tolist()):
            (folder / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images.load(index)).save(folder / part / f"{index}.png")


def train_runs(folder, regime):
    """The start, and each run half-way and at its end."""
    settings, found = REGIMES[regime], {}
    for number, (name, (recipe, options)) in enumerate(RUNS[regime].items()):
        run = folder / f"{regime.split()[-1]}_{number}"
        saving = dict(type="CheckpointHook", by_epoch=False, interval=settings["iters"] // 2)
        options = {
            "custom_hooks": [],
            "report": False,
            "default_hooks.checkpoint": saving,
            **options,
        }
        shared = dict(data=folder / "pool", workers=0, resume=True, **settings)
        selfsup.train(recipe, work_dir=run, cfg_options=options, **shared)
        found.setdefault("start", run / "initial.pth")
        found |= {f"{name}: {path.stem}": path for path in sorted(run.glob("*_[0-9]*.pth"))}
    return found


def score(weights, folder, regime, teacher):
    file = folder / f"{regime}.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := [name for name in weights if name not in known]:
        evaluators = ["LeaveOneOut", "RankMe", "Spread", "Uniformity", "LiDAR", "ViewMatch"]
        evaluators += [dict(type="TeacherAgreement", teacher=teacher, image_size=56), alignment]
        options = dict(evaluators=evaluators, image_size=REGIMES[regime]["image_size"], workers=0)
        rows = selfsup.probe([weights[name] for name in missing], folder / "scored", **options)
        for name, row in zip(missing, rows):
            known[name] = [{key: row[key] for key in (TRUTH, *LABEL_FREE)}, stored(row, [TRUTH])]
        write_json(file, known)
    return {name: restored(*each) for name, each in known.items()}


def alignment(data):
    """As the evaluator, on the views that LiDAR has paid for."""
    views = data.many_views / data.many_views.norm(dim=2, keepdim=True).clamp_min(1e-12)
    return {"alignment": (views - views.roll(1, 0)).square().sum(2).mean()}


alignment.needs = {"many_views"}


def summarise(regime, sets):
    """A checkpoint is worse or better than its start if the paired 95% interval says so."""
    pairs = [(row, rows["start"]) for rows in sets.values() for row in list(rows.values())[1:]]
    gains = [compare(row.outcomes[TRUTH], start.outcomes[TRUTH]) for row, start in pairs]
    worse = [pair for pair, gain in zip(pairs, gains) if gain.high < 0]
    better = [pair for pair, gain in zip(pairs, gains) if gain.low > 0]
    noise = statistics.median(gain.error * gain.units**0.5 for gain in gains)
    print(f"\n{regime}: {len(pairs)} checkpoints, {len(better)} better and {len(worse)} worse.")
    print(f"A gain's standard error is about {noise:.0f} / sqrt(labelled images).\n")
    head = ["Score", *sets, "Rose, of the better", "Rose, of the worse", "kNN lost by its pick"]
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for key in LABEL_FREE:
        sign, cells, lost = -1 if key in LESS_IS_BETTER else 1, [], []
        for rows in sets.values():
            values, truth = np.array([[sign * row[key], row[TRUTH]] for row in rows.values()]).T
            cells.append(f"{stats.spearmanr(values, truth).statistic:+.2f}")
            lost.append(f"{truth.max() - truth[values.argmax()]:.1f}")
        for part in (better, worse):
            cells.append(f"{sum(sign * (a[key] - b[key]) > 0 for a, b in part)} of {len(part)}")
        print(f"| `{key}` | {' | '.join(cells)} | {', '.join(lost)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="NAME=PATH")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/label_free"))
    parser.add_argument("--teacher", default="hf:facebook/dinov2-small")
    parser.add_argument("--adapted", type=Path, help="further adapted weights, as DIR/NAME/*.pth")
    options = parser.parse_args()
    results = {regime: {} for regime in REGIMES}
    for name, source in (text.split("=", 1) for text in options.sets):
        folder = options.work_dir / name
        if not folder.exists():
            write_subsets(source, folder)
        for regime in REGIMES:
            weights = train_runs(folder, regime)
            if options.adapted and regime == "adapting":
                weights |= {p.name: p for p in sorted((options.adapted / name).glob("*.pth"))}
            results[regime][name] = score(weights, folder, regime, options.teacher)
    for regime, sets in results.items():
        summarise(regime, sets)


if __name__ == "__main__":
    main()
