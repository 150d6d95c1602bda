"""Features of images, as arrays."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from selfsup.api.arguments import Source, StrPath, data_keys
from selfsup.api.encoder import Weights, check_loading, open_encoder
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.opening import open_images, with_open_source
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path
from selfsup.storage.features import FORMAT_VERSION
from selfsup.tasks.features.embedding import features_of


def embed(
    weights: Weights,
    images: Source | Dataset[Any],
    out: StrPath | None = None,
    *,
    image_size: int | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    skip_unreadable: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
) -> tuple[np.ndarray, list[str]]:
    """Pooled, unnormalised (N, D) float32 features of every image in `images`, and their paths.

    `out` is an .npz file for `features` and `paths` and, if known, `labels` and `classes`.
    """
    check_loading(batch_size, workers)
    if out is not None and (Path(out).suffix.lower() != ".npz" or Path(out).is_dir()):
        raise SelfsupError(f"The features go into a file named like features.npz, not {out}.")
    source: Any = os.fspath(images) if isinstance(images, os.PathLike) else images
    # Each image is read once, so a cache would only cost time.
    own = {
        "source": source,
        "cache_mb": 0,
        **({"skip_unreadable_val": True} if skip_unreadable else {}),
    }
    settings = DataSettings.from_config({"image_size": image_size} | data_keys(cfg_options) | own)
    settings = with_open_source(settings)
    found = open_images(settings.source, settings)
    encoder = open_encoder(weights, settings, device)
    dataset = EvaluationSet(found, encoder.preprocessing, settings)
    with contextlib.ExitStack() as stack:
        file = None  # opened before the work, so that a bad path shows at once
        if out is not None:
            file = stack.enter_context(stack.enter_context(atomic_path(Path(out))).open("wb"))
        features, kept = features_of(encoder, dataset, batch_size, workers)
        paths = [found.path(index) for index in kept]
        if file is not None:
            arrays: dict[str, Any] = {"features": features, "paths": np.array(paths)}
            if found.labels is not None:
                arrays.update(labels=found.labels[kept], classes=np.array(found.classes))
            np.savez(file, **arrays, format_version=FORMAT_VERSION)
    return features, paths
