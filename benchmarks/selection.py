"""Selected against random images, for a detector and a segmenter. See docs/benchmarks.md.

    python benchmarks/selection.py DATA OUT [--sets bccd nuclei] [--seeds 0 1 2]

For each seed, a first model learns from ten random training images. Ten more are then chosen from
a pool, by `select` with that model or at random. A new model learns from each twenty, with the same
seed and number of steps, and is scored on the test split. The sets' annotations play the labeller.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
from rows import show_rows

import selfsup

START = "timm:resnet18.a1_in1k"
# The recipe, its image size, steps and further keys, and the score with its full mark.
SETS = {
    "bccd": ("detect", 160, 60, {}, "bbox_mAP", 1),
    "nuclei": ("segment", 128, 80, {"train_dataloader.dataset.scale": "fit"}, "mIoU", 100),
}
ONLY_TRAINING = {
    "data.holdout": 0,
    "custom_hooks": [],
    "report": False,
    "default_hooks.checkpoint.interval": 1000,
}


def training_files(root):
    """Each training image with its annotation."""
    if root.name == "nuclei":
        masks = {path.stem: path for path in (root / "train/masks").iterdir()}
        return {path: masks[path.stem] for path in sorted((root / "train/images").iterdir())}
    stems = (root / "ImageSets/Main/train.txt").read_text().split()
    return {root / f"JPEGImages/{stem}.jpg": root / f"Annotations/{stem}.xml" for stem in stems}


def labelled_set(folder, root, files):
    """A copy of these images and their annotations, as a labeller would hand it back."""
    for path in (*files, *files.values()):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name)
    if (root / "classes.txt").exists():
        shutil.copy(root / "classes.txt", folder)
    return folder


def compare(name, seed, options):
    recipe, size, steps, keys, metric, full = SETS[name]
    root, out = options.data.resolve() / name, options.out / f"{name}-{seed}"
    files, count = training_files(root), options.count
    shuffled = [list(files)[index] for index in np.random.default_rng(seed).permutation(len(files))]
    first, pool = shuffled[:count], shuffled[count : count + options.pool]
    row = {"set": name, "seed": seed}

    def learn(arm, images):
        data = labelled_set(out / f"{arm}-set", root, {path: files[path] for path in images})
        began = time.process_time()
        run = selfsup.train(
            recipe,
            data=data,
            weights=START,
            image_size=size,
            iters=options.iters or steps,
            batch_size=4,
            seed=seed,
            workers=0,
            work_dir=out / arm,
            cfg_options=ONLY_TRAINING | keys,
            verbose=False,
        )
        row["cpu_seconds_a_run"] = round(time.process_time() - began)
        return run

    def score(run):
        return 100 / full * selfsup.evaluate(run, root, split="test")[metric]

    model = learn("first", first)
    picks = selfsup.select(model, sorted(pool), count, labelled=out / "first-set", workers=0)
    row["random"] = score(learn("random", first + pool[:count]))
    row["selected"] = score(learn("selected", first + list(map(Path, picks))))
    return row | {"difference": row["selected"] - row["random"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds bccd/ and nuclei/")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--count", type=int, default=10, help="images in each round")
    parser.add_argument("--pool", type=int, default=100, help="images to choose from")
    parser.add_argument("--iters", type=int, help="steps of each run")
    options = parser.parse_args()
    rows = []
    for name in options.sets:
        for seed in options.seeds:
            rows.append(compare(name, seed, options))
            print(json.dumps(rows[-1]), flush=True)
    show_rows(rows, options.out / "results.json")


if __name__ == "__main__":
    main()
