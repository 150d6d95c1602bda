"""Run a trained model on images, and write what it finds."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.api.arguments import data_keys
from selfsup.data.given import GivenImages, is_one_picture
from selfsup.data.settings import DataSettings
from selfsup.deploy.loading import open_for
from selfsup.tasks.base import task_of
from selfsup.tasks.results import Predictions
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.weights.history import history_of
from selfsup.weights.load import weights_name


def predict(
    weights: str | Path,
    images: Any,
    out: str | Path,
    *,
    image_size: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Predictions:
    """Write the labels, boxes or masks of `images` into the folder `out`.

    Args:
        weights: A run, its folder, a checkpoint or an ONNX file.
        images: A path, a Pillow image or an array, a list of them, or any source of data.
        cfg_options: Keys of a config's `data` section, such as `{"data.channels": [2, 1, 0]}`.
        options: `batch_size`, and those of the model's task. A detector has `split`,
            `threshold`, `format`, `pictures`, `slicing` and `max_detections`, and a classifier
            `split`, `threshold`, `top_k` and `multi_label`.
    """
    weights = weights_name(weights)
    if is_one_picture(images):
        images = GivenImages([images], DataSettings.max_pixels)
    # A classifier of tiles gets tiles. Other models get whole images, however they were trained.
    stated = {"tile": history_of(weights).tile, **data_keys(cfg_options)}
    data = ScoredSplit(images, None, weights, stated).settings
    model = open_for(weights, data, device, image_size)
    task = task_of(model)
    return task.predict(model, images, Path(out), **task.options(task.predict, **options))
