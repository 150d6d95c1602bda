"""Which images to label."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.api.arguments import Source, StrPath, data_keys
from selfsup.api.encoder import Weights, check_loading, open_encoder
from selfsup.console import forget_warnings
from selfsup.data.opening import with_open_source
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.features import is_features_file
from selfsup.tasks.classification.pool_features import PoolFeatures
from selfsup.tasks.classification.selection import choose
from selfsup.tasks.classification.worklist import check_worklist, write_worklist


def select(
    weights: Weights,
    images: Source | None = None,
    count: int = 100,
    *,
    labelled: Source | None = None,
    out: StrPath | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """The paths of the `count` images that are most worth labelling, best first.

    Args:
        weights, images: Either may be an .npz file from `embed`. As `weights` it needs no `images`.
        labelled: What is labelled already, or picked to be.
        out: A .txt file for the paths. A .csv to fill in and a contact sheet go beside it.
    """
    forget_warnings()
    check_loading(batch_size, workers)
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise SelfsupError(f"--count must be a whole number above 0, not {count!r}.")
    images, labelled = _plain(images), _plain(labelled)
    if out is not None:
        check_worklist(Path(out), [images, labelled])
    settings = DataSettings.from_config({"image_size": image_size} | data_keys(cfg_options))
    if images is not None and not is_features_file(images):
        images = with_open_source(replace(settings, source=images)).source
    opener = partial(open_encoder, device=device)
    source = PoolFeatures(weights, images, settings, opener, batch_size=batch_size, workers=workers)
    picks = choose(source, count, labelled, settings)
    if out is not None:
        return write_worklist(picks, Path(out), settings)
    return list(map(picks.path, range(len(picks))))


def _plain(source: Any) -> Any:
    return os.fspath(source) if isinstance(source, os.PathLike) else source
