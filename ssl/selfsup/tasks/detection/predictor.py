"""Pictures in, detections in their own pixels out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from selfsup.data.detection import geometry
from selfsup.data.targets.detections import Detections, in_original_pixels
from selfsup.errors import SelfsupError
from selfsup.ops.device import device_of
from selfsup.tasks.detection.detector import Detector
from selfsup.tasks.loaded import LoadedModel


class BoxPredictor(Protocol):
    """A detector in any runtime. Labels index `classes`."""

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def category_ids(self) -> Sequence[int]: ...

    def __call__(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """One result for each (H, W, C) picture, in the model's pixel format."""


class LoadedPredictor:
    """A `BoxPredictor` over a model in any runtime."""

    def __init__(self, model: LoadedModel) -> None:
        if not model.classes:
            raise SelfsupError(f'List the "classes" of {model.name} in {model.name}.json.')
        self._model = model
        self.classes, self.category_ids = model.classes, model.description.category_ids

    def __call__(self, images: Sequence[np.ndarray]) -> list[Detections]:
        return [Detections(**found) for found in self._model.run(images)]


class TorchPredictor:
    """Runs a `Detector` that is in eval mode, on the device where it lies."""

    def __init__(self, model: Detector, image_size: int | None = None) -> None:
        self.model = model
        self.classes, self.category_ids = model.classes, model.category_ids
        self.image_size = image_size or model.preprocessing.image_size

    def __call__(self, images: Sequence[np.ndarray]) -> list[Detections]:
        sizes = [(image.shape[1], image.shape[0]) for image in images]
        resized = [
            np.array(geometry.resize(image, geometry.fitted_size(size, self.image_size)))
            for image, size in zip(images, sizes)
        ]
        return self.run([torch.from_numpy(array).permute(2, 0, 1) for array in resized], sizes)

    @torch.no_grad()
    def run(self, resized: Sequence[Tensor], sizes: Sequence[tuple[int, int]]) -> list[Detections]:
        """Detect in (C, h, w) pictures that were resized from these (width, height)."""
        # Padding shifts GroupNorm and attention, so only equal shapes share a batch. A picture's
        # result then does not depend on its neighbours or on the number of processes.
        groups: dict[torch.Size, list[int]] = defaultdict(list)
        for index, picture in enumerate(resized):
            groups[picture.shape].append(index)
        results = {}
        for shape, indices in groups.items():
            batch = torch.stack([resized[i].permute(1, 2, 0) for i in indices]).permute(0, 3, 1, 2)
            found = self.model(batch.to(device_of(self.model)), mode="predict")
            for index, item in zip(indices, found):
                arrays = {name: value.cpu().numpy() for name, value in item.items()}
                restored = in_original_pixels(arrays, (shape[2], shape[1]), sizes[index])
                results[index] = Detections(**restored)
        return [results[index] for index in range(len(resized))]
