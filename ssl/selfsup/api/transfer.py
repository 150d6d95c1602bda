"""Did pretraining help? The same model fine-tuned on each backbone, and on a random start."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from selfsup.api.config import ConfigSource, check, load_config, set_option
from selfsup.api.evaluate import evaluate
from selfsup.api.train import train
from selfsup.console import logger
from selfsup.data.settings import DataSettings
from selfsup.engine.hooks.build import is_of_type
from selfsup.errors import SelfsupError, suggest
from selfsup.evaluation.outcomes import Measured
from selfsup.evaluation.significance import restored, stored
from selfsup.reports.transfer import Comparison, rows_of
from selfsup.storage import transfer_folder
from selfsup.tasks.base import task_of
from selfsup.tasks.carrying import shape_of, starting_head
from selfsup.weights.history import seen_by
from selfsup.weights.starts import find_starts

# With few labels, a recipe's epochs are too few steps to train the new head.
LEAST_ITERS = 300


def transfer(
    weights: str | Path | Sequence[str | Path],
    data: str | Path,
    *,
    val_data: str | Path | None = None,
    config: ConfigSource = "fcos",
    work_dir: str | Path = "work_dirs/transfer",
    seeds: int = 3,
    fractions: Sequence[float] = (1.0,),
    split: str | None = None,
    metric: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    **train_options: Any,
) -> Comparison:
    """Fine-tune `config` from each of `weights`, from what they began as, and from random ones.

    All starts get the same schedule, seeds and label subsets, and are scored with their last
    weights. Calling it again resumes; more weights, seeds or fractions may be added then.
    The runs are scored on `split` of `data`, else on `val_data`, else as in training.
    `train_options`, such as `epochs`, `image_size` and `device`, go to `train`.
    """
    if seeds < 1 or not fractions or not all(0 < share <= 1 for share in fractions):
        raise SelfsupError("Give at least one seed, and label fractions above 0 and up to 1.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SelfsupError("selfsup transfer runs in one process. Start it without torchrun.")
    folder, recipe = Path(work_dir), load_config(config)
    recipe |= transfer_folder.earlier_recipe(folder, recipe)
    for key, value in (cfg_options or {}).items():
        set_option(recipe, key, value)
    if val_data is not None:
        set_option(recipe, "data.val_source", str(val_data))
    check(recipe)
    task = task_of(recipe["model"])
    if not (metrics := task.transfer_metrics(recipe["model"]["type"])):
        raise SelfsupError(
            f"{config} trains a {task.kind}, which transfer cannot compare. Try --config fcos for "
            "boxes, segment for masks or finetune for classes."
        )
    if metric is not None and metric not in metrics:
        raise SelfsupError(f"Cannot compare by '{metric}'. {suggest(metric, metrics)}")
    starts = find_starts([weights] if isinstance(weights, str | os.PathLike) else weights)
    # Only the last weights are scored, so a test split chooses nothing.
    compared = [start.weights for start in starts if start.weights]
    compared += transfer_folder.earlier_runs(folder)
    fair = {"watch_test": True, "unseen_by": compared}
    keys = {**recipe["data"], **fair, "source": str(data), "seen": seen_by(*compared)}
    part = task.transfer_data(DataSettings.from_config(keys), split)

    schedule = {k: train_options.get(k) for k in ("image_size", "batch_size", "epochs", "iters")}
    identity = {"data": os.path.realpath(data), "recipe": recipe, **schedule}
    identity |= {"amp": bool(train_options.get("amp")), "training split": part.training_digest}
    length = schedule["epochs"] or schedule["iters"]
    stated = length or any(key.startswith("train_cfg") for key in cfg_options or ())
    if least := transfer_folder.claim(folder, identity, 0 if stated else LEAST_ITERS):
        recipe["train_cfg"].setdefault("min_iters", least)
    recipe["data"] |= fair
    hooks = [hook for hook in recipe["custom_hooks"] if not is_of_type(hook, "ValidateHook")]
    recipe.update(report=False, backbone=None, weights=None, custom_hooks=hooks)
    saving = {"type": "CheckpointHook", "interval": 0, "minutes": 2, "max_keep_ckpts": 1}
    recipe["default_hooks"]["checkpoint"] = saving

    fractions = sorted(set(map(float, fractions)))
    runs: dict[float, dict[str, list[Measured]]] = {fraction: {} for fraction in fractions}
    plan = list(product(range(seeds), fractions, starts))
    for number, (seed, fraction, start) in enumerate(plan, 1):
        run = folder / start.key / f"labels_{fraction:g}" / f"seed_{seed}"
        file = run / f"scores_{part.name}.json"
        saved = transfer_folder.read_scores(file, part.scored_digest)
        if saved is None:
            logger.info(
                f"Run {number}/{len(plan)}: {start.name}, {fraction:.0%} labels, seed {seed}"
            )
            own = copy.deepcopy(recipe)
            own["data"]["label_fraction"] = fraction
            if start.weights is None:  # train all layers: freezing random ones is unfair
                own["model"]["backbone"] = dict(start.spec)
                trained = next((one.weights for one in starts if one.baseline == start.key), None)
                if trained and (head := starting_head(own["model"], trained)):
                    own["model"] |= shape_of(head)  # the same kind of head, with random weights
            options: dict[str, Any] = {**train_options, "seed": seed, "resume": True}
            train(own, data=str(data), work_dir=run, weights=start.weights, **options)
            scoring = {"device": train_options.get("device"), **task.transfer_options}
            scoring["cfg_options"] = {"data.unseen_by": compared}
            scores = evaluate(run, part.source, split=part.split, **scoring)
            saved = dict(scores), stored(scores, metrics)
            transfer_folder.write_scores(file, part.scored_digest, *saved)
        offered = [key for key in metrics if key in saved[0]]
        metric = metric or next(iter(offered), metrics[0])
        if metric not in offered:
            raise SelfsupError(f"These labels give no '{metric}'. {suggest(metric, offered)}")
        # By seed and not appended, since two names may stand for one file.
        runs[fraction].setdefault(start.key, [])[seed:] = [restored(*saved)]

    assert metric is not None
    rows = [row for share in fractions for row in rows_of(starts, share, runs[share], metric)]
    comparison = Comparison(metric, part.name, rows, folder, task.full_score)
    comparison.write()
    return comparison
