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
from selfsup.console import forget_warnings, logger, quoted
from selfsup.data.dataset import LABELS
from selfsup.data.opening import with_open_source
from selfsup.data.settings import DataSettings
from selfsup.deploy.loading import load_deployed, open_for
from selfsup.deploy.onnx_model import OnnxModel
from selfsup.errors import SelfsupError
from selfsup.ops.device import pick_device
from selfsup.ops.precision import Precision, quick_precision
from selfsup.storage.features import is_features_file
from selfsup.storage.file_kinds import is_onnx
from selfsup.tasks.base import task_of
from selfsup.tasks.classification.pool_features import PoolFeatures
from selfsup.tasks.classification.selection import choose
from selfsup.tasks.classification.worklist import check_worklist, write_worklist
from selfsup.tasks.uncertainty import uncertainty_weights
from selfsup.weights.load import weights_name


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
            A detector or a segmenter prefers the images that it is unsure of.
        labelled: What is labelled already, or picked to be.
        out: A .txt file for the paths. Beside it go a contact sheet and, for classes, a .csv.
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
    loading: dict[str, Any] = {"batch_size": batch_size, "workers": workers}
    name, weigh = weights_name(weights) if isinstance(weights, str | os.PathLike) else "", None
    if _finds_boxes_or_masks(os.path.expanduser(name)):
        model = open_for(name, replace(settings, source=images), device, image_size)
        weigh = partial(uncertainty_weights, model, **loading)
        if model.module is None:  # an export gives no features
            opener = partial(_colour_and_texture, device=device)
    source = PoolFeatures(weights, images, settings, opener, **loading)
    # Features that `embed` stored are in fp32, and new ones must be comparable with them.
    stored = is_features_file(weights) or is_features_file(images)
    with (Precision() if stored else quick_precision(pick_device(device))).for_validation():
        picks = choose(source, count, labelled, settings, weigh)
    if out is None:
        return picks.paths()
    paths = write_worklist(picks, Path(out), settings, table=weigh is None)
    if weigh is not None:
        command = f"selfsup predict {quoted(name)} {quoted(out)}"
        logger.info(f"For pre-labels to correct, run: {command} --out DIR --format coco")
    return paths


def _colour_and_texture(weights: Weights, data: DataSettings, device: str | None = None) -> Any:
    """An untrained encoder in place of `weights`. It tells images apart, if not their objects."""
    return open_encoder("random:convnet", data, device)


def _finds_boxes_or_masks(path: str) -> bool:
    if is_features_file(path) or not os.path.exists(path):
        return False
    return task_of(OnnxModel(path) if is_onnx(path) else load_deployed(path)).targets != LABELS


def _plain(source: Any) -> Any:
    return os.fspath(source) if isinstance(source, os.PathLike) else source
