"""How unsure a detector or a segmenter is of each image of a pool."""

from __future__ import annotations

import torch
from torch import Tensor

from selfsup.data.images import ImageSet
from selfsup.tasks.base import task_of
from selfsup.tasks.inference import infer
from selfsup.tasks.loaded import LoadedModel

_LEAST_WEIGHT = 0.1  # an image in which the model sees nothing may be one that it fails on


def uncertainty_weights(
    model: LoadedModel, images: ImageSet, *, batch_size: int | None, workers: int | None
) -> Tensor:
    """A weight for each image, which is about 1 for one of average uncertainty."""
    task, found = task_of(model), torch.zeros(len(images))
    predictor = task.predictor(model, batch_size=batch_size)
    answerer = task.answerer(predictor)
    for each in infer(predictor, images.with_targets(None), skip_unreadable=True, workers=workers):
        found[each.number] = answerer.uncertainty(each.result)
    return (found / found.mean()).nan_to_num() + _LEAST_WEIGHT
