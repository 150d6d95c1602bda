"""From a pool, a few labels and a time budget to the best model that we can make of them."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.api.arguments import data_keys
from selfsup.api.encoder import open_encoder
from selfsup.api.export import write_backbone
from selfsup.api.train import train
from selfsup.console import logger
from selfsup.data.dataset import BOXES, LABELS, MASKS
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings, absolute
from selfsup.errors import SelfsupError, suggest
from selfsup.ops.device import training_device
from selfsup.search.backbone_plan import find_backbone, find_classifier
from selfsup.search.judges import Commands
from selfsup.search.model_plan import find_model
from selfsup.search.searcher import Searcher, open_search
from selfsup.storage.auto import Search
from selfsup.weights.load import weights_name

_PLANS = {
    "backbone": find_backbone,
    "classification": find_classifier,
    "detection": find_model,
    "segmentation": find_model,
}
_USUAL_TASKS = {LABELS: "backbone", BOXES: "detection", MASKS: "segmentation"}


def auto(
    data: str | Path,
    val_data: str | Path,
    *,
    minutes: float,
    work_dir: str | Path,
    task: str | None = None,
    weights: str | Path | Sequence[str | Path] = (),
    teacher: str | Path | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    seed: int = 0,
    resume: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    began: float | None = None,
) -> Search:
    """Try a few recipes briefly, spend the rest of `minutes` on the leader, and keep the best.

    Args:
        task: What to deliver: a 'backbone', or the model for 'classification', 'detection' or
            'segmentation'. By default the boxes or masks of `val_data` decide, and class labels
            give a backbone.
        cfg_options: Keys of a config's `data` section, such as `data.channels`.
    """
    began = began or time.time()
    if type(minutes) not in (int, float) or not 0 < minutes < math.inf:
        raise SelfsupError(f"--minutes must be a number above 0, not {minutes!r}.")
    if task is None:
        settings = DataSettings.from_config(data_keys(cfg_options))
        task = _USUAL_TASKS[open_dataset(os.fspath(val_data), settings, None).targets]
    if task not in _PLANS:
        raise SelfsupError(f"Unknown task '{task}'. {suggest(task, _PLANS)}")
    given = [weights] if isinstance(weights, str | os.PathLike) else weights
    request = {
        "data": absolute(os.fspath(data)),
        "val_data": absolute(os.fspath(val_data)),
        "task": task,
        "weights": [absolute(weights_name(each)) for each in given],
        "teacher": teacher and absolute(weights_name(teacher)),
        "backbone": backbone,
        "image_size": image_size,
        "seed": seed,
        "data_keys": json.loads(json.dumps(data_keys(cfg_options))),  # as auto.json stores them
    }
    place = training_device(device)
    train_here = partial(train, workers=workers, device=device)
    open_here = partial(open_encoder, device=str(place))
    commands = Commands(train_here, open_here, write_backbone, place, workers)
    with open_search(Path(work_dir).expanduser().resolve(), request, resume, place) as search:
        searcher = Searcher(search, commands, minutes, began)
        if searcher.begin():
            searcher.finish(*_PLANS[task](searcher))
    logger.info(f"Report: {search.work_dir / 'report.html'}\n{search.reason}")
    return search
