"""Pictures in, `Detections` in each picture's own pixels out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.data import geometry
from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.pictures import Pictures
from selfsup.data.images import ImageSet
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.tasks.detection.slicing import Detect, SlicedPredictor, Slicing
from selfsup.tasks.inference import Predictor
from selfsup.tasks.loaded import LoadedModel, TorchModel, as_arrays


class BoxPredictor(Predictor):
    """Runs a detector in any runtime, on whole pictures or on slices of them."""

    def __init__(
        self, model: LoadedModel, slicing: Slicing | None = None, batch_size: int | None = None
    ) -> None:
        super().__init__(model, batch_size, default_batch_size=4)
        if not model.classes:
            raise SelfsupError(f'List the "classes" of {model.name} in {model.name}.json.')
        self._detect: Detect = SlicedPredictor(self._whole, slicing) if slicing else self._whole

    def _whole(self, pictures: Sequence[np.ndarray]) -> list[Detections]:
        return [Detections(**found) for found in self.model.run(pictures)]

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Detections]:
        return self._detect(pictures)


class ResizedPictures(Pictures):
    """Pictures as (H, W, C) tensors whose longer side is `side`, with their original `sizes`."""

    def __init__(self, images: ImageSet, skip_unreadable: bool, side: int) -> None:
        super().__init__(images, skip_unreadable)
        self.side = side

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        batch = super().batch(indices, moment)
        sizes = [picture.shape[:2] for picture in batch["inputs"]]
        resized = [
            torch.tensor(geometry.resize(picture, geometry.fitted_size(size, self.side)))
            for picture, size in zip(batch["inputs"], sizes)
        ]
        return batch | {"inputs": resized, "sizes": sizes}


class ValidationPredictor(BoxPredictor):
    """For a torch detector: the loader's workers resize, and the device normalises.

    A GPU would otherwise wait for the training process to do both.
    """

    model: TorchModel

    def batches(self, images: ImageSet, skip_unreadable: bool) -> tuple[BatchSet, int]:
        side = self.model.preprocessing.image_size
        return ResizedPictures(images, skip_unreadable, side), self.batch_size

    @torch.no_grad()
    def run(self, batch: dict[str, Any]) -> list[Detections]:
        model, pictures, sizes = self.model, batch["inputs"], batch["sizes"]
        results: dict[int, dict[str, Any]] = {}
        for rows in model.pipeline.groups(sizes, self.batch_size):
            images = torch.stack([pictures[row] for row in rows]).permute(0, 3, 1, 2)
            outputs = as_arrays(model.graph.eager(images.to(model.device)))
            frames = [(sizes[row], tuple(images.shape[2:])) for row in rows]
            results.update(zip(rows, model.pipeline.finish(outputs, frames)))
        return [Detections(**results[row]) for row in range(len(pictures))]
