"""A user's program, written against the first release. Do not modernise this file.

`python program.py STEP...` works in the current folder, which holds `images/` and `boxes/`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import own_types
import torch

import selfsup
from selfsup.cli.main import main

CONVNET = {"type": "convnet", "widths": [8, 16, 16, 16]}
VIT = {"type": "vit_tiny", "dim": 16, "depth": 2, "heads": 2, "patch_size": 4}
OWN = dict(
    recipe="simclr",
    model=dict(_delete_=True, type="Match", backbone=dict(type="Patches")),
    train_dataloader=dict(dataset=dict(views=[dict(type="Crop", size=16, count=2)])),
    custom_hooks=[dict(type="ValidateHook", evaluators=["KNN", "mean_norm"]), dict(type="Count")],
)
MOMENTUM = dict(recipe="simclr", model=dict(_delete_=True, type="TinyMoCo", backbone=CONVNET))
PAUSED = {
    "scratch": dict(config="mocov2"),
    "from_weights": dict(config="byol", weights="convnet"),
    "from_teacher": dict(config="distill", weights="convnet", teacher="vit"),
}
WEIGHTS = ["convnet", "convnet/best.pth", "convnet/initial.pth", "vit", "distilled", "classifier"]
WEIGHTS += ["detector", "own", "momentum", "native.pth", "backbone.onnx"]


def command(line):
    assert not main(line.split()), line


def train(work_dir, config, backbone=CONVNET, options=None, **arguments):
    options = {"report": False, **({"model.backbone": backbone} if backbone else {})} | (
        options or {}
    )
    arguments = dict(data="images", batch_size=8, iters=6, workers=0, device="cpu") | arguments
    return selfsup.train(config, work_dir=work_dir, cfg_options=options, **arguments)


def store():
    run = train("convnet", "simclr")
    assert run.scores["knn_top1"] == run.history[-1]["val/knn_top1"]
    train("vit", "mae", VIT)
    train("distilled", "distill", teacher="vit")
    train("classifier", "linear", None, weights=run)
    train("detector", "fcos", data="boxes", image_size=64, batch_size=2)
    train("own", OWN, None)
    assert own_types.Count.steps == 6
    train("momentum", MOMENTUM, None)
    selfsup.export(run, "native.pth")
    selfsup.export(run, "backbone.onnx")
    command("export detector detector.onnx --format onnx")
    command("pack images images.pack")
    selfsup.embed(run, "images", "embeddings.npz")


def pause():
    for name, arguments in PAUSED.items():
        train(f"{name}_whole", **arguments)
        train(f"{name}_paused", options={"train_cfg.stop_at_iter": 3}, **arguments)


def resume():
    for name, arguments in PAUSED.items():
        train(f"{name}_paused", options={"train_cfg.stop_at_iter": 3}, resume=True, **arguments)


def observe():
    """Write what the stored things give to observed.pt."""
    seen = {}
    for weights in WEIGHTS:
        seen[f"features of {weights}"] = selfsup.embed(weights, "images/val", workers=0)[0]
    for data in ("images", "images.pack"):
        seen[f"probe of {data}"] = selfsup.probe("convnet", data, evaluators=["KNN", "RankMe"])
    seen["packed features"] = selfsup.embed("convnet", "images.pack", workers=0)[0]
    seen["embeddings"] = np.load("embeddings.npz")["features"]
    seen["module"] = selfsup.load_backbone("vit")(torch.ones(1, 3, 16, 16)).detach()
    for weights, data in (
        ("detector", "boxes"),
        ("detector.onnx", "boxes"),
        ("classifier", "images"),
    ):
        command(f"evaluate {weights} --data {data} --json scores.json")
        scores = json.loads(Path("scores.json").read_text())
        seen[f"scores of {weights}"] = {k: v for k, v in scores.items() if isinstance(v, float)}
    command("report convnet")
    torch.save(seen, "observed.pt")


if __name__ == "__main__":
    for step in sys.argv[1:]:
        globals()[step]()
