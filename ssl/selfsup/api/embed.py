"""Features of images, as arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from selfsup.api.arguments import Source, StrPath, data_keys
from selfsup.api.encoder import Weights, check_loading, open_encoder
from selfsup.console import logger
from selfsup.data.dataset import Dataset
from selfsup.data.identity import among, image_keys, keys_of
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images, with_open_source
from selfsup.data.settings import DataSettings
from selfsup.data.splits import held_out_parts
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import all_finite
from selfsup.storage.features import FORMAT_VERSION
from selfsup.storage.outputs import check_output, output_file
from selfsup.tasks.features.embedding import NOT_FINITE, forward_all
from selfsup.weights.history import seen_by


def embed(
    weights: Weights,
    images: Source | torch_data.Dataset[Any],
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
    It also has the model's record, `seen`, each image's `keys`, and which are `held_out`.
    """
    check_loading(batch_size, workers)
    if out is not None:
        if Path(out).suffix.lower() != ".npz":
            raise SelfsupError(f"The features go into a file named like features.npz, not {out}.")
        check_output(out, "features", [weights, images])
    keys = {"image_size": image_size, **data_keys(cfg_options), "source": images}
    settings = with_open_source(DataSettings.from_config(keys))
    found = open_images(settings.source, settings)
    encoder = open_encoder(weights, settings, device)
    rows, indices = forward_all(
        encoder,
        found,
        settings,
        batch_size=batch_size,
        workers=workers,
        skip_unreadable=skip_unreadable or settings.skip_unreadable_val,
        together=False,
    )
    if not all_finite(rows):
        logger.warning(NOT_FINITE)
    features, kept = rows.numpy(), indices.tolist()
    paths = [found.path(index) for index in kept]
    if out is not None:
        arrays: dict[str, Any] = {"features": features, "paths": np.array(paths)}
        arrays |= {key: rows[kept] for key, rows in _identities(found, settings).items()}
        arrays["seen"] = np.array(json.dumps(seen_by(weights).to_dict()).encode())
        if found.labels is not None:
            arrays.update(labels=found.labels[kept], classes=np.array(found.classes))
        with output_file(out, "features") as draft, draft.open("wb") as file:
            np.savez(file, **arrays, format_version=FORMAT_VERSION)
    return features, paths


def _identities(images: ImageSet, settings: DataSettings) -> dict[str, np.ndarray]:
    """Each image's key, and whether it belongs with a val or test split of its set."""
    held = held_out_parts(settings.source) if isinstance(settings.source, Dataset) else {}
    return {"keys": image_keys(images), "held_out": among(images, keys_of(*held.values()))}
