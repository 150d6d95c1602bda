"""From a pool, a few labels and a time budget to the best backbone that we can make of them."""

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
from selfsup.api.export import export
from selfsup.api.probe import probe
from selfsup.api.train import train
from selfsup.console import logger
from selfsup.data.settings import absolute
from selfsup.errors import SelfsupError
from selfsup.search.searcher import Searcher, open_search
from selfsup.storage.auto import Search
from selfsup.weights.load import weights_name


def auto(
    data: str | Path,
    val_data: str | Path,
    *,
    minutes: float,
    work_dir: str | Path,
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

    The best of `weights` wins unless a run is credibly better on the labels of `val_data`.
    `cfg_options` holds keys of a config's `data` section, such as `data.channels`.
    """
    began = began or time.time()
    if type(minutes) not in (int, float) or not 0 < minutes < math.inf:
        raise SelfsupError(f"--minutes must be a number above 0, not {minutes!r}.")
    given = [weights] if isinstance(weights, str | os.PathLike) else weights
    request = {
        "data": absolute(os.fspath(data)),
        "val_data": absolute(os.fspath(val_data)),
        "weights": [absolute(weights_name(each)) for each in given],
        "teacher": teacher and absolute(weights_name(teacher)),
        "backbone": backbone,
        "image_size": image_size,
        "seed": seed,
        "data_keys": json.loads(json.dumps(data_keys(cfg_options))),  # as auto.json stores them
    }
    with open_search(Path(work_dir).expanduser().resolve(), request, resume, device) as search:
        if search.winner is None:
            train_here = partial(train, workers=workers, device=device)
            probe_here = partial(probe, workers=workers, device=device)
            Searcher(search, 60 * minutes, began, train_here, probe_here, export).run()
    logger.info(f"Report: {search.work_dir / 'report.html'}\n{search.reason}")
    return search
