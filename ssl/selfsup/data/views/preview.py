"""A picture of a few training images and their views."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from selfsup.data.batches.base import Moment
from selfsup.data.batches.training import load_training_images
from selfsup.data.settings import DataSettings
from selfsup.data.views.dataset import ViewDataset
from selfsup.registry import DATASETS

_GAP = 4


def render_views(
    dataset: ViewDataset | Mapping[str, Any],
    data: DataSettings | None = None,
    *,
    count: int = 6,
    seed: int = 0,
    tile: int = 112,
) -> np.ndarray:
    """(H, W, 3) uint8 RGB: a row for each image, with the image first and then its views.

    `dataset` is a ViewDataset, or its config, which then needs `data` and fills no cache. The
    largest view is `tile` pixels wide, and the others keep their size relative to it.
    """
    if isinstance(dataset, Mapping):
        assert data is not None, "a data set's config needs the data settings"
        dataset = DATASETS.build(dataset, {"data": replace(data, cache_mb=0)})
    assert isinstance(dataset, ViewDataset)
    chosen = np.random.default_rng(seed).choice(len(dataset), min(count, len(dataset)), False)
    images, _, _ = load_training_images(dataset.images, chosen.tolist(), dataset.min_side)
    pending = dataset.maker.begin(chosen, Moment(seed=seed, progress=1.0))
    pending.add(images)
    shown = dataset.images.pixels.picture
    made = dataset.maker.finish(pending.tensors(), pending.plans())
    views = [shown(view.permute(0, 2, 3, 1).numpy()) for view in made]
    largest = max(max(view.shape[1:3]) for view in views)
    sides = [tile] + [max(1, tile * max(view.shape[1:3]) // largest) for view in views]
    width, height = sum(sides) + _GAP * len(views), (tile + _GAP) * len(chosen) - _GAP
    sheet = Image.new("RGB", (width, height), "white")
    left = 0
    columns: list[Any] = [list(map(shown, images)), *views]
    for column, side in zip(columns, sides):
        for row, pixels in enumerate(column):
            enlarged = max(pixels.shape[:2]) < side
            method = Image.Resampling.NEAREST if enlarged else Image.Resampling.BILINEAR
            picture = ImageOps.pad(Image.fromarray(pixels), (side, side), method, "white")
            sheet.paste(picture, (left, row * (tile + _GAP) + (tile - side) // 2))
        left += side + _GAP
    return np.array(sheet)
