"""How much sooner `detect` and `segment` reach the test score that a peer has after ten minutes.

Our side trains whole schedules, and its time includes starting up and saving. A peer's does not.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from segmentation import IMAGENET, QUIET, score_unet, train_unet

import selfsup
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.data.targets.detections import Detections
from selfsup.ops.precision import has_bfloat16, quick_precision
from selfsup.tasks.detection.scores import metrics_for, score_detections
from selfsup.weights.load import load_backbone
from stages.race import Result, Setup

RATIOS = (1, 1.5, 2, 3, 4, 6, 8, 12)  # the peer's time over ours
FRUITS_SIZE = 192


def _peer_seconds(setup: Setup) -> float:
    return 20 if setup.quick else 600


def _race(
    setup: Setup, peer: str, goal: float, first: float, run: Callable[[float], tuple[float, float]]
) -> Result:
    """Shorten our budget while it reaches `goal`, or lengthen it until it does.

    `run` takes seconds, and gives those that it took and its score. If none does, the ratio is 0.
    """
    allowed, place = _peer_seconds(setup), RATIOS.index(first)
    tried: dict[int, tuple[float, float]] = {}
    while place in range(len(RATIOS)) and place not in tried and not (tried and setup.quick):
        tried[place] = seconds, score = run(allowed / RATIOS[place])
        print(f"selfsup: {score:.2f} after {seconds:.0f} s. {peer}: {goal:.2f}", flush=True)
        place += 1 if score >= goal else -1
    reached = [each for each in tried.values() if each[1] >= goal]
    seconds, score = min(reached) if reached else max(tried.values())
    extras = {"score": score, "peer_score": goal, "training_seconds": seconds}
    return Result(peer, "runs/h", [3600 / seconds if reached else 0.0], [3600 / allowed], extras)


def _ours(
    setup: Setup, recipe: str, name: str, key: str, unit: float, **more: int
) -> Callable[[float], tuple[float, float]]:
    def run(seconds: float) -> tuple[float, float]:
        folder, data = setup.scratch / f"{recipe}_{seconds:.0f}", setup.data / name
        given = {"data": data, "weights": IMAGENET, "device": str(setup.device), **more}
        began = setup.clock()
        selfsup.train(recipe, work_dir=folder, minutes=seconds / 60, cfg_options=QUIET, **given)
        return setup.clock() - began, unit * selfsup.evaluate(folder, data, split="test")[key]

    return run


def time_to_mIoU(setup: Setup) -> Result:
    data, precision = str(setup.data / "nuclei"), quick_precision(setup.device)
    unet, _ = train_unet(data, _peer_seconds(setup), time.perf_counter, 0, precision)
    goal = score_unet(unet.cpu(), data, "test")
    return _race(setup, "U-Net", goal, 3, _ours(setup, "segment", "nuclei", "mIoU", 1))


def time_to_mAP(setup: Setup) -> Result:
    goal = ultralytics_score(setup, _peer_seconds(setup), "test")
    ours = _ours(setup, "detect", "fruits", "bbox_mAP", 100, image_size=FRUITS_SIZE)
    return _race(setup, "Ultralytics", goal, 2, ours)


def ultralytics_score(setup: Setup, seconds: float, split: str, **settings: object) -> float:
    """Its boxes are scored as ours are. It gets a copy of the set, since it writes into it."""
    folder = setup.scratch / "ultralytics"
    data = shutil.copytree(setup.data / "fruits", folder / "fruits")
    images = open_dataset(data, DataSettings(), "boxes").splits[split]
    torch.save(load_backbone(IMAGENET).state_dict(), folder / "resnet18.pth")
    in_bfloat16 = setup.device.type == "cuda" and has_bfloat16(setup.device)  # it refuses a CPU's
    given = {"data": str(data / "data.yaml"), "imgsz": FRUITS_SIZE, "time": seconds / 3600}
    given |= {"device": str(setup.device), "amp": "bf16" if in_bfloat16 else False}
    job = {
        "folder": str(folder),
        "backbone": str(folder / "resnet18.pth"),
        "images": [images.path(index) for index in range(len(images))],
        "threads": torch.get_num_threads(),
        "settings": given | settings,
    }
    (folder / "job.json").write_text(json.dumps(job))
    script = Path(__file__).parents[1] / "ultralytics_peer.py"
    offline = {"YOLO_OFFLINE": "1", "YOLO_VERBOSE": "0", "YOLO_CONFIG_DIR": str(folder)}
    command = [str(setup.ultralytics), script, folder / "job.json"]
    subprocess.run(command, env=os.environ | offline, cwd=folder, check=True)
    rows = (np.reshape(own, (-1, 6)) for own in json.loads((folder / "found.json").read_text()))
    found = [Detections(own[:, :4], own[:, 4], own[:, 5].astype(int)) for own in rows]
    metrics = metrics_for(None, images.boxes, None)
    return 100 * score_detections(images.boxes, found, metrics)["bbox_mAP"]
