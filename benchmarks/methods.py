"""Every pretraining method on CIFAR-10 for the same time, with the recipes' own settings.

    python benchmarks/methods.py DIR/cifar10 --jobs 2          about 40 minutes on two cores
    python benchmarks/methods.py DIR/cifar10 --tune --only byol --minutes 1

A short trial sets each method's number of steps. Run the command again after an interruption:
finished rows are kept. The distillation teacher is downloaded from huggingface.co.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import torch
from mmengine.config import DictAction
from mmengine.hooks import Hook

from selfsup.api.train import train
from selfsup.errors import SelfsupError
from selfsup.evaluation.collapse import collapse_warning
from selfsup.storage.atomic import write_json
from selfsup.storage.run_folder import read_summary

RECIPES = (
    *("simclr", "mocov2", "mocov3", "byol", "simsiam", "nnclr", "barlowtwins"),
    *("vicreg", "swav", "dino", "densecl", "lejepa", "distill", "diet"),
    *("mae", "ibot", "dinov2", "ijepa"),
)
COMMON = {"backbone": "convnet", "train_dataloader.batch_size": 128}
# A step of these costs several of the others', so they take smaller batches.
VIT = {
    "backbone": None,
    "model.backbone.dim": 96,
    "model.backbone.depth": 3,
    "train_dataloader.batch_size": 64,
}
SMALLER = {
    **VIT,
    "model.backbone.dim": 64,
    "model.backbone.depth": 2,
    "model.backbone.heads": 2,
    "model.backbone.patch_size": 8,
}
WITH_VIT = {
    "mae": {**VIT, "model.decoder_depth": 1},
    "ibot": {**SMALLER, "model.prototypes": 256},
    "dinov2": {**SMALLER, "model.prototypes": 256},
    "ijepa": {**SMALLER, "model.predictor_depth": 1},
}
EXCEPTIONS = {
    **WITH_VIT,
    "distill": {"model.teacher_size": 56, "train_dataloader.batch_size": 32},
}
SCORES = ("knn_top1", "linear_top1", "rankme")
VALIDATION = dict(
    type="ValidateHook",
    evaluators=["KNN", "LinearProbe", "RankMe", "Spread"],
    interval=0,
    save_best=False,
)


class Trial(Hook):
    """Ends a run after about `seconds`, having timed its steps."""

    WARM_UP = 2

    def __init__(self, seconds):
        self.seconds, self.times = seconds, []

    def after_train_iter(self, runner, **_):
        self.times.append(time.perf_counter())
        timed = self.times[self.WARM_UP :]
        if len(timed) > 2 and timed[-1] - timed[0] > self.seconds:
            runner.train_loop.stop_training = True

    def seconds_per_step(self):
        timed = self.times[self.WARM_UP :]
        return statistics.median(after - before for before, after in pairwise(timed))


def run(recipe, settings, folder, **options):
    changes = {**COMMON, **EXCEPTIONS.get(recipe, {}), "report": False, **options.pop("changes")}
    changes.update({"data.watch_test": True, **settings["cfg_options"]})
    data, seed = settings["data"], settings["seed"]
    return train(
        recipe, data=data, seed=seed, work_dir=folder, workers=0, cfg_options=changes, **options
    )


def count_steps(recipe, settings):
    budget = 60 * settings["minutes"]
    trial = Trial(min(5.0, budget / 10))
    with tempfile.TemporaryDirectory() as folder:
        run(recipe, settings, folder, iters=10**6, hooks=[trial], changes={"custom_hooks": []})
    return max(1, round(budget / trial.seconds_per_step()))


def measure(recipe, settings, folder):
    """One row of the table. Each stage leaves a file, and is passed over if that exists."""
    row_file, plan_file = folder / f"{recipe}.json", folder / f"{recipe}.plan.json"
    if row_file.exists():
        return json.loads(row_file.read_text())
    torch.set_num_threads(settings["threads"])
    with contextlib.redirect_stdout(sys.stderr):
        if not plan_file.exists():
            write_json(plan_file, {"steps": settings["steps"] or count_steps(recipe, settings)})
        steps = json.loads(plan_file.read_text())["steps"]
        changes = {"custom_hooks": [VALIDATION]}
        result = run(recipe, settings, folder / recipe, iters=steps, resume=True, changes=changes)
    config = json.loads((result.work_dir / "config.json").read_text())
    spent = read_summary(result.work_dir)["seconds"]
    seconds = spent["data"] + spent["training"]
    first = next(line for line in result.history if "val/knn_top1" in line)
    row = {
        "method": recipe,
        "steps": steps,
        "images": steps * config["train_dataloader"]["batch_size"],
        "seconds": seconds,
        **{f"initial_{key}": first[f"val/{key}"] for key in SCORES},
        **{key: result.scores[key] for key in SCORES},
        "collapsed": collapse_warning(result.scores) is not None,
    }
    row["images_per_second"] = row["images"] / seconds
    write_json(row_file, row)
    return row


def attempt(recipe, settings, folder):
    """A method that fails, for want of its teacher for example, does not end the others."""
    try:
        return measure(recipe, settings, folder)
    except SelfsupError as error:
        return {"method": recipe, "error": str(error)}


def rank_correlation(rows):
    """Spearman's, between final RankMe and kNN. None where it is not defined."""
    from scipy.stats import spearmanr

    ranks, scores = ([row[key] for row in rows] for key in ("rankme", "knn_top1"))
    if len(rows) < 3 or len(set(ranks)) == 1 or len(set(scores)) == 1:
        return None
    return float(spearmanr(ranks, scores).statistic)


def verdict(row):
    if row["knn_top1"] > row["initial_knn_top1"]:
        return "yes"
    if row["collapsed"]:
        return "no: the features collapsed"
    if row["linear_top1"] > row["initial_linear_top1"]:
        return "no: only the linear score rose"
    return f"no: nothing gained in {row['steps']:,} steps"


def table(rows):
    lines = [
        "| Method | kNN | Linear | RankMe | Images/s | Steps | Seconds | kNN beats epoch 0 |",
        "|---|---|---|---|---:|---:|---:|---|",
    ]
    for row in rows:
        if "error" in row:
            cells = [*[""] * 6, f"failed: {' '.join(row['error'].split())}"]
        else:
            cells = [f"{row[f'initial_{key}']:.1f} → {row[key]:.1f}" for key in SCORES]
            cells += [f"{row[key]:,.0f}" for key in ("images_per_second", "steps", "seconds")]
            cells.append(verdict(row))
        lines.append(f"| {' | '.join([row['method'], *cells])} |")
    return "\n".join(lines)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="a folder with train/ and test/ class folders")
    add("--minutes", type=float, default=5, help="training time of each method (default 5)")
    add("--steps", type=int, help="instead of --minutes, which a busy machine distorts")
    add("--only", nargs="+", choices=RECIPES, default=RECIPES, metavar="RECIPE")
    add("--tune", action="store_true", help="score on a tenth of train/, and never open test/")
    add("--jobs", type=int, default=1, help="methods that train at once")
    add("--threads", type=int, help="of each job (default: the cores, divided among the jobs)")
    add("--seed", type=int, default=0)
    add("--cfg-options", nargs="+", action=DictAction, default={}, metavar="KEY=VALUE")
    add("--work-dir", type=Path, help="default: work_dirs/methods, or work_dirs/methods_tune")
    add("--json", type=Path)
    options = parser.parse_args(arguments)
    if options.minutes <= 0 or options.jobs < 1 or (options.threads or 1) < 1:
        parser.error("--minutes, --jobs and --threads must be above 0")
    if not (options.data / "train").is_dir():
        parser.error(f"{options.data} has no train/ folder")
    return options


def main(arguments=None):
    options = parse(arguments)
    folder = options.work_dir or Path("work_dirs", "methods_tune" if options.tune else "methods")
    settings = {
        "data": str((options.data / "train" if options.tune else options.data).resolve()),
        "threads": options.threads or max(1, (os.cpu_count() or 1) // options.jobs),
        **{key: getattr(options, key) for key in ("minutes", "steps", "seed", "cfg_options")},
    }
    record = folder / "settings.json"
    if record.exists() and json.loads(record.read_text()) != json.loads(json.dumps(settings)):
        sys.exit(f"{record} holds other settings than these. Give another --work-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    write_json(record, settings)

    jobs = [(recipe, settings, folder) for recipe in dict.fromkeys(options.only)]
    if options.jobs == 1:
        rows = [attempt(*job) for job in jobs]
    else:
        os.environ["OMP_NUM_THREADS"] = str(settings["threads"])
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            rows = list(pool.map(attempt, *zip(*jobs)))

    finished = [row for row in rows if "error" not in row]
    # RankMe is bounded by the width of the features, and the ViT is narrower than the rest.
    alike = [row for row in finished if row["method"] not in WITH_VIT]
    correlations = {"all": rank_correlation(finished), "convnet": rank_correlation(alike)}
    split = "a tenth of train/" if options.tune else "the held-out split"
    print(
        f"Epoch 0 → last step, scored on {split}. Threads for each method: {settings['threads']}.\n"
    )
    print(table(rows))
    for name, group in (("all", finished), ("convnet", alike)):
        if (value := correlations[name]) is not None:
            print(f"\nSpearman of RankMe with kNN, {name} runs ({len(group)}): {value:.2f}")
    if options.json:
        write_json(options.json, {**settings, "rows": rows, "rankme_knn_spearman": correlations})
    return int(len(finished) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
