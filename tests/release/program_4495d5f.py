"""A user's program, written against release 4495d5f. Do not modernise this file.

`python program_4495d5f.py STAGE...` works in the current folder, which holds the data sets and
that release's `docs/`. A stage runs each of its steps, and writes what they return, or why they
failed, to `STAGE.pt`.
"""

import csv
import json
import os
import re
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mmengine.hooks import Hook
from PIL import Image

import selfsup
from selfsup.cli.main import main

CONVNET = {"type": "convnet", "widths": [8, 16, 16, 16]}
TINY = {"report": False, "model.backbone": CONVNET}
SMALL_DETECTOR = {"model.strides": (8, 16), "model.score_threshold": 0.0, "model.max_detections": 5}
CPU = dict(workers=0, device="cpu")


def command(line):
    assert not main(line.split()), line


def train(work_dir, config, options=None, **arguments):
    arguments = dict(data="classes", batch_size=4, iters=2, **CPU) | arguments
    options = ({"report": False} if "weights" in arguments else TINY) | (options or {})
    return selfsup.train(config, work_dir=f"runs/{work_dir}", cfg_options=options, **arguments)


def numbers(scores):
    return {key: value for key, value in scores.items() if isinstance(value, float)}


# Runs that are paused. None of their sets has a validation split, so each draws a hold-out.


class Count(Hook):
    steps = 0

    def after_train_iter(self, runner, **_):
        self.steps += 1

    def after_run(self, runner):
        Path(runner.work_dir, "steps.txt").write_text(str(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


HOLD_OUT = {"data.holdout": 0.25, "data.split_seed": 2}
SHARE = {**HOLD_OUT, "data.label_fraction": 0.6}
PAUSED = {
    "pretraining": dict(config="simclr", options=HOLD_OUT, hooks=[dict(type="Count")]),
    "bands": dict(config="simclr", data="bands", options={"data.channels": [4, 0, 2, 1]}),
    "classifier": dict(config="finetune", weights="start.pth", options=SHARE),
    "selftrain": dict(config="selftrain", weights="start.pth", data="pool", val_data="few.csv"),
    "detector": dict(config="fcos", data="coco", image_size=32, options=SHARE | SMALL_DETECTOR),
    "masks": dict(config="segment", data="masks", options=SHARE),
    "patients": dict(config="segment", data="masks_patients", options=HOLD_OUT),
}


def train_to_the_pause(name, **more):
    arguments = PAUSED[name]
    options = {**arguments.get("options", {}), "train_cfg.stop_at_iter": 2}
    return train(f"{name}_paused", **arguments | dict(options=options, iters=4) | more)


def store_runs():
    selfsup.export(train("start", "simclr"), "start.pth")
    for name in PAUSED:
        train_to_the_pause(name)
    return {name: numbers(train(name, **PAUSED[name], iters=4).scores) for name in PAUSED}


def resume_run(name):
    return numbers(train_to_the_pause(name, resume=True).scores)


# Products.


def store_products():
    quick = {"model.channels": 12, "optim_wrapper.optimizer.lr": 0.03, **HOLD_OUT}
    run = train("segmenter", "segment", quick, data="masks", iters=24)
    assert run.scores["mIoU"] > 40  # all background would hide a change in the masks
    for name in ("segmenter", "selftrain", "bands"):
        selfsup.export(f"runs/{name}", f"{name}.onnx")
    selfsup.export("runs/bands", "bands.pth")
    selfsup.predict("runs/segmenter", "masks_other/images", "segmented")
    selfsup.probe("start.pth", "classes", save="probe.pth", **CPU)
    selfsup.probe("start.pth", "flags.csv", save="tags_probe.pth", **CPU)
    selfsup.probe("runs/bands", "bands", save="bands_probe.pth", **CPU)
    selfsup.pack("bands", "bands.pack")
    assert json.loads(Path("bands.pack/pack.json").read_text())["version"] == 2
    distill("distilled")


def distill(work_dir):
    same_images = {"data.holdout": 0}  # each release draws its own hold-out
    train(work_dir, "distill", same_images, teacher="start.pth", iters=None, epochs=1)


def features(weights, images):
    return selfsup.embed(weights, images, workers=0)[0]


def scores(weights, data, **options):
    return numbers(selfsup.evaluate(weights, data, **options))


def segment(weights):
    """Into the folder that the release wrote, which `predict` knows by its legend.json."""
    selfsup.predict(weights, "masks_other/images", "segmented")
    masks = {path.name: np.array(Image.open(path)) for path in Path("segmented/masks").iterdir()}
    return {"legend": json.loads(Path("segmented/legend.json").read_text()), "masks": masks}


def classify(weights, images):
    with open(selfsup.predict(weights, images, "classified", threshold=0.0).path) as file:
        return {(row["path"], row["label"]): float(row["score"]) for row in csv.DictReader(file)}


def detect_held_out():
    selfsup.evaluate("runs/detector", "coco", save_predictions="detections.json")
    return json.loads(Path("detections.json").read_text())


def reopen(name):
    run = selfsup.Run.open(f"runs/{name}")
    assert selfsup.report(run).is_file()
    return {"scores": run.scores, "outcome": str(run.verdict.outcome)}


# Comparisons.

TRANSFERS = {
    "labels": dict(data="classes", config="finetune"),
    "boxes": dict(data="coco", config="fcos", image_size=32, cfg_options=SMALL_DETECTOR),
    "masks": dict(data="masks_train_val", config="segment"),
    "polygons": dict(data="coco", val_data="coco_other", config="segment"),
}


def transfer(name, seeds=1):
    common = dict(work_dir=f"transfers/{name}", seeds=seeds, iters=2, batch_size=4, **CPU)
    rows = selfsup.transfer("start.pth", **common, **TRANSFERS[name]).rows
    return [{"mean": row.mean, "runs": list(map(numbers, row.runs))} for row in rows]


def search(name, **more):
    weights = dict(weights="start.pth", teacher="start.pth")
    arguments = dict(minutes=100, work_dir=f"searches/{name}", **weights, **CPU, **more)
    found = selfsup.auto("flat", "classes", **arguments)
    candidates = {each.name: numbers(each.scores) for each in found.candidates if not each.error}
    return {"winner": found.winner, "candidates": candidates}


def store_searches():
    """Only the release runs this, so it may reach into it.

    Every run takes two steps whatever the clock says. The finished search is won by its final
    run, and the other is stopped in the middle of that run.
    """

    def train_until_stopped(cfg_options, **arguments):
        if not arguments["work_dir"].name.startswith("final"):
            return selfsup.train(cfg_options=cfg_options, **arguments)
        selfsup.train(cfg_options=cfg_options | {"train_cfg.stop_at_iter": 1}, **arguments)
        raise KeyboardInterrupt

    with mock.patch("selfsup.engine.budget.Budget.fit", return_value=2):
        with mock.patch("selfsup.api.auto_choice.decide", lambda _, runs: (runs[0], "It won.")):
            search("finished")
        with mock.patch("selfsup.api.auto.train", train_until_stopped), suppress(KeyboardInterrupt):
            search("paused")
    assert Path("searches/paused/final_simclr/iter_1.pth").exists()


def reopen_search():
    assert selfsup.report("searches/finished").is_file()
    return search("finished", resume=True)


# The manual's examples, read from the release's own pages.


def example(page, words):
    """The one Python block of a page that has these words."""
    blocks = re.findall(r"^```python\n(.*?)^```", Path("docs", page).read_text(), re.M | re.S)
    (block,) = (block for block in blocks if words in block)
    return block


def run_example(page, words, **names):
    exec(compile(example(page, words), page, "exec"), names)
    return names


def save_example(file, page, words):
    Path(file).write_text(example(page, words))


def python_api():
    run_example("extending.md", 'selfsup.export(run, "digits.pth")')


def plain_torch():
    names = run_example("extending.md", "TensorDataset", selfsup=selfsup)
    assert isinstance(names["trained"], torch.nn.Sequential)


def own_types():
    save_example("my_types.py", "extending.md", "class Match")
    save_example("mine.py", "extending.md", "custom_imports")
    command("train mine.py --data classes --epochs 1 --batch-size 4 --workers 0")
    command("probe work_dirs/mine --data classes --import my_types.py")
    assert {"mean_norm", "knn_top1"} <= selfsup.Run.open("work_dirs/mine").scores.keys()


def own_task():
    run_example("extending.md", "class Brightness", selfsup=selfsup, torch=torch)
    config = dict(recipe="simclr", model=dict(_delete_=True, type="Meter", backbone=CONVNET))
    run = train("meter", config, data="flat")
    in_torch, in_onnx = (scores(each, "flat") for each in (run, selfsup.export(run, "meter.onnx")))
    assert abs(in_torch["brightest"] - in_onnx["brightest"]) < 1e-4


def own_method():
    from selfsup.methods import Method

    assert issubclass(run_example("methods.md", "class TinyMoCo")["TinyMoCo"], Method)
    model = dict(_delete_=True, type="TinyMoCo", backbone=CONVNET)
    train("tiny_moco", dict(recipe="simclr", model=model))


def own_evaluator():
    from selfsup.evaluation.outcomes import accuracy

    def first_class(data):
        assert data.classes and data.bank.shape[0] == len(data.bank_labels) and data.device
        return {"first_class": accuracy(data.query_labels == 0, data.query_groups)}

    save_example("margin.py", "evaluators.md", "class Margin")
    command("probe start.pth --data classes --import margin.py --evaluators Margin(limit=500)")
    found = selfsup.probe("start.pth", "classes", evaluators=["Margin", first_class])
    assert {"margin", "first_class", "first_class_low"} <= found.keys()
    Path("flowers").symlink_to("classes")
    run_example("evaluators.md", "lambda f", selfsup=selfsup, run="start.pth")


def own_detection_metric():
    save_example("metrics.py", "detection.md", "def count_error")
    flags = "--import metrics.py --metric count_error --json count.json"
    command(f"evaluate runs/detector --data coco_other {flags}")
    # This detector is sure of no box, and the set has 10 in 8 images.
    assert json.loads(Path("count.json").read_text())["count_error"] == 10 / 8


def own_source():
    np.save("scans.npy", np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8))
    save_example("scans.py", "data.md", "class Scans")
    flags = "--backbone convnet --iters 2 --batch-size 4 --workers 0 --work-dir runs/scans"
    command(f"train simclr --import scans.py --data Scans {flags} --cfg-options report=False")


def own_transform():
    run_example("views.md", "class Strong")
    views = {"train_dataloader.dataset.views": [dict(type="Strong", size=16, count=2)]}
    train("strong", "simclr", views)


def config_example(name, page, words, recipe, **arguments):
    Path(f"{name}.py").write_text(f"recipe = {recipe!r}\n{example(page, words)}")
    train(name, f"{name}.py", **arguments)


def hook_example(name, page, words, recipe, **arguments):
    train(name, dict(recipe=recipe, custom_hooks=[eval(example(page, words))]), **arguments)


def public_names():
    """Those in the two tables under "The public API"."""
    tables = Path("docs/extending.md").read_text().split("## The public API")[1].split("\n## ")[0]
    cells = "".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    names = re.findall(r"`(\w+)[`(]", cells)
    assert len(names) == 32, names
    for name in (*names, "Scores", "Predictions", "SelfsupError", "SelfsupWarning"):
        getattr(selfsup, name)


def each(step, names, *arguments):
    """A step for each of `names`."""
    return {f"{step.__name__} {name}": partial(step, name, *arguments) for name in names}


def named(*steps):
    return {step.__name__: step for step in steps}


SEGMENTERS = ["runs/segmenter", "runs/segmenter/best.pth", "segmenter.onnx"]
CLASSIFIERS = ["runs/selftrain", "selftrain.onnx", "probe.pth", "tags_probe.pth"]
STAGES = {
    "store": {
        **named(store_runs, store_products, store_searches),
        **each(transfer, TRANSFERS),
    },
    "observe": {
        **each(features, ["runs/segmenter", "runs/selftrain", "probe.pth"], "flat"),
        **each(features, ["searches/finished", "searches/finished/winner.pth"], "flat"),
        **each(features, ["runs/bands", "bands.pth", "bands.onnx"], "bands"),
        "features of bands.pack": partial(features, "runs/bands", "bands.pack"),
        "probe of bands.pack": lambda: numbers(selfsup.probe("runs/bands", "bands.pack", **CPU)),
        **each(scores, SEGMENTERS[:2], "masks"),
        **each(scores, ["segmenter.onnx"], "masks_train_val"),
        **each(scores, ["runs/selftrain"], "few.csv"),
        **each(scores, ["runs/classifier", "selftrain.onnx", "probe.pth"], "classes"),
        **each(scores, ["tags_probe.pth"], "flags.csv"),
        **each(scores, ["bands_probe.pth"], "bands"),
        **each(segment, SEGMENTERS),
        **each(classify, CLASSIFIERS, "flat"),
        **each(classify, ["bands_probe.pth"], "bands"),
        **each(reopen, ["segmenter", "selftrain", "bands"]),
        **named(detect_held_out, reopen_search),
    },
    "resume": {
        **each(resume_run, PAUSED),
        **each(transfer, TRANSFERS),
        "transfer with another seed": partial(transfer, "labels", seeds=2),
        "search": partial(search, "paused", resume=True),
        "distill": partial(distill, "distilled_again"),
    },
    "manual": {
        **named(public_names, python_api, plain_torch, own_types, own_task, own_method),
        **named(own_evaluator, own_detection_metric, own_source, own_transform),
        "multi-crop": partial(config_example, "crops", "views.md", '"ViewDataset"', "swav"),
        "mmcv": partial(config_example, "pipeline", "views.md", "MultiView", "simclr"),
        "evaluators": partial(config_example, "knn", "evaluators.md", "k=[20, 200]", "simclr"),
        "BoxKNN": partial(config_example, "box", "detection.md", "BoxKNN", "simclr", data="coco"),
        "EMA": partial(hook_example, "ema", "detection.md", "EMAHook", "simclr"),
        "OpenSelfSup": partial(hook_example, "open", "validation.md", "eval_param", "finetune"),
    },
}


def outcome(step):
    try:
        return {"result": step()}
    except (Exception, SystemExit):
        return {"failure": traceback.format_exc()}


if __name__ == "__main__":
    selfsup.HOOKS.register_module()(Count)  # here, since the tests import this file's tables
    os.environ["SELFSUP_CACHE"] = os.path.abspath("cache")
    # That release ignores SELFSUP_BFLOAT16=0, and both sides must compute in the same precision.
    torch.cpu._is_avx512_bf16_supported = lambda: False
    for stage in sys.argv[1:]:
        torch.save({name: outcome(step) for name, step in STAGES[stage].items()}, f"{stage}.pt")
