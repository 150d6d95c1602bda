"""A model's pass over images of the pool, and the cache of a teacher's."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.data.batches.annotated import AnnotatedBatches, PseudoLabels
from selfsup.data.fingerprints import digest
from selfsup.data.identity import image_keys
from selfsup.data.store.cache_folder import make_room_for
from selfsup.data.store.stored import entry_path, read_entry, write_entry
from selfsup.data.targets.detections import Detections
from selfsup.ops import ranks
from selfsup.ops.precision import quick_precision
from selfsup.tasks.detection.drawing import draw
from selfsup.tasks.inference import Predictor, infer
from selfsup.tasks.segmentation.drawing import overlay
from selfsup.tasks.sheets import thumbnail

_CACHE_VERSION = "pseudo-labels 1"
_EXAMPLES, _SIDE = 6, 320
_CHUNK = 256  # images in one entry of the cache
_LEAST_CHUNK = 16  # a shorter rest joins the chunk before it, since all of it may be unreadable


def label(
    predictor: Predictor, dataset: AnnotatedBatches, rows: np.ndarray, workers: int
) -> PseudoLabels:
    """The results for these images of the pool. All processes call it."""
    assert dataset.pool is not None
    with quick_precision(predictor.model.device).for_validation():
        own = infer(
            predictor,
            dataset.pool.subset(rows),
            skip_unreadable=True,
            keep=lambda each: (int(rows[each.number]), dataset.pack(each.result)),
            workers=workers,
            together=True,
        )
        return list(chain.from_iterable(ranks.from_all(list(own))))


def label_once(
    predictor: Predictor, dataset: AnnotatedBatches, rows: np.ndarray, workers: int
) -> PseudoLabels:
    """`label`, kept in the cache under the model's weights and the images' pixels."""
    assert dataset.pool is not None
    teacher, weights = predictor.model.module, hashlib.sha256()
    for tensor in teacher.state_dict().values():
        weights.update(tensor.float().cpu().numpy().tobytes())
    settings = predictor.model.description, getattr(dataset, "scale", None), dataset.image_size
    labels: list[tuple[int, bytes]] = []
    for chunk in np.split(rows, range(_CHUNK, len(rows) - _LEAST_CHUNK, _CHUNK)):
        images = image_keys(dataset.pool.subset(chunk)).tolist()
        key = digest([_CACHE_VERSION, weights.hexdigest(), settings, chunk.tolist(), images])
        if (arrays := ranks.from_first(partial(read_entry, key))) is None:
            found = label(predictor, dataset, chunk, workers)
            ranks.from_first(partial(_write, key, found))
        else:
            found = from_arrays(arrays)
        labels += found
    return labels


def examples(model: Any, dataset: AnnotatedBatches) -> list[tuple[str, Tensor]]:
    """The names of a few pool images, and their pictures with the pseudo-labels drawn in."""
    assert dataset.pool is not None
    drawn = []
    for number, (row, _) in enumerate(dataset.pseudo_labels[:_EXAMPLES]):
        levels, result = dataset.pseudo_labelled(number)
        picture = dataset.pool.pixels.picture(levels)
        if isinstance(result, Detections):
            picture = np.asarray(draw(picture, result, model.classes, model.category_ids))
        else:
            picture = overlay(picture, result, model.classes, _SIDE)
        drawn.append((Path(dataset.pool.path(row)).name, torch.tensor(thumbnail(picture, _SIDE))))
    return drawn


def as_arrays(labels: PseudoLabels) -> dict[str, np.ndarray]:
    return {
        "rows": np.array([row for row, _ in labels], np.int64),
        "ends": np.cumsum([len(packed) for _, packed in labels], dtype=np.int64),
        "packed": np.frombuffer(bytearray().join(packed for _, packed in labels), np.uint8),
    }


def from_arrays(arrays: Mapping[str, Any]) -> PseudoLabels:
    rows, ends, packed = (np.asarray(arrays[name]) for name in ("rows", "ends", "packed"))
    return list(zip(rows.tolist(), map(bytes, np.split(packed, ends))))


def _write(key: str, labels: PseudoLabels) -> None:
    arrays = as_arrays(labels)
    if make_room_for({entry_path(key): arrays["packed"].nbytes}):
        write_entry(key, arrays)
