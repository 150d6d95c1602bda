"""A trained model that is ready for pictures, in torch or in any other runtime."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from selfsup.console import progress, warn_once
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.ops.device import device_of
from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.description import Description
from selfsup.tasks.pipeline import Result
from selfsup.tasks.ports import INPUT, Port, Signature

if TYPE_CHECKING:
    from selfsup.tasks.base import Task

T = TypeVar("T")
_BATCH_PIXELS = 50_000_000  # large pictures go one at a time, whatever the batch size


class LoadedModel:
    """Takes batches of any size, whatever batch size its graph is fixed to.

    Attributes:
        name: What the user called it, for messages.
        module: The torch model, or None in another runtime.
        data: How the images that it is given are found and read.
    """

    module: Any = None

    def __init__(
        self,
        name: str,
        task: Task,
        signature: Signature,
        description: Description,
        image_size: int | None,
    ) -> None:
        self.name, self.task = name, task
        self.pipeline = task.pipeline(description)(signature, description, image_size)
        self.description = self.pipeline.description
        self.preprocessing, self.classes = self.pipeline.preprocessing, description.classes
        self._step = signature.batch_size or 32
        self.data = DataSettings(pixels=self.preprocessing.pixels)

    def use(self, preprocessing: Preprocessing) -> None:
        """Prepare pictures in another way, for the same input."""
        self.description = dataclasses.replace(self.description, preprocessing=preprocessing)
        self.pipeline.description = self.description
        self.preprocessing = self.pipeline.preprocessing = preprocessing
        self.data = dataclasses.replace(self.data, pixels=preprocessing.pixels)

    def execute(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """The graph's outputs for what `pipeline.feed` made."""
        raise NotImplementedError

    def run(self, pictures: Sequence[np.ndarray]) -> list[Result]:
        """The pipeline's result for each picture (H, W, C), of any size."""
        results: dict[int, Result] = {}
        sizes = [(picture.shape[0], picture.shape[1]) for picture in pictures]
        for chunk in self.pipeline.groups(sizes, self._step):
            inputs, frames = self.pipeline.prepare([pictures[index] for index in chunk])
            results.update(zip(chunk, self.pipeline.finish(self.execute(inputs), frames)))
        return [results[index] for index in range(len(pictures))]

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """The graph's outputs for images (N, C, H, W) that are resized, but not normalised."""
        parts: dict[str, list[np.ndarray]] = {}
        for chunk in images.cpu().permute(0, 2, 3, 1).split(self._step):
            for name, rows in self.execute(self.pipeline.feed(chunk.numpy())).items():
                parts.setdefault(name, []).append(np.asarray(rows[: len(chunk)]))
        return {name: torch.from_numpy(np.concatenate(rows)) for name, rows in parts.items()}

    def __call__(self, images: Tensor) -> Tensor:
        """Pooled features (N, D) of images as `outputs` takes them."""
        return self.task.features(self, images)

    def open(self, images: Any) -> ImageSet:
        """Every image of a file, a folder, a list or any other source."""
        return open_images(os.fspath(images) if isinstance(images, Path) else images, self.data)

    def read(
        self, images: ImageSet, skip_unreadable: bool = True
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each picture of `images` with its index, decoded as this model's were in training."""
        images = images.in_format(self.preprocessing.pixels)
        for index in progress(range(len(images)), "predicting", len(images)):
            try:
                yield index, images.load(index)
            except UnreadableImage as error:
                if not skip_unreadable:
                    raise
                warn_once(f"Skipping unreadable image {error.path}: {error.reason}")


class TorchModel(LoadedModel):
    """A model in eval mode, on the device where it lies."""

    def __init__(
        self, task: Task, model: Any, image_size: int | None = None, name: str = "The model"
    ) -> None:
        self.module, self._graph = model, task.graph(model).eval()
        description = task.describe(model)
        super().__init__(name, task, free_signature(description), description, image_size)

    @torch.no_grad()
    def execute(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        images = torch.from_numpy(inputs[INPUT])
        arguments = self._graph.eager_arguments(images)
        images = images.to(device_of(self.module), memory_format=torch.channels_last)
        return as_arrays(self._graph.eager(images, **arguments))


def free_signature(description: Description) -> Signature:
    """The input of a torch model, which takes any batch and any size."""
    return Signature((Port(INPUT, (None, description.preprocessing.channels, None, None)),), ())


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs of `Graph.eager` as a runtime gives them."""

    def array(values: Tensor) -> np.ndarray:
        return (values.float() if values.is_floating_point() else values).cpu().numpy()

    return {
        name: array(rows) if isinstance(rows, Tensor) else list(map(array, rows))
        for name, rows in outputs.items()
    }


def in_batches(
    function: Callable[[list[np.ndarray]], Sequence[T]],
    pictures: Iterable[tuple[int, np.ndarray]],
    batch_size: int,
) -> Iterator[tuple[int, np.ndarray, T]]:
    """Each (index, picture) with its result. The next batch is decoded during this one's pass."""
    if batch_size < 1:
        raise SelfsupError(f"The batch size must be positive, not {batch_size}.")
    remaining = iter(pictures)

    def take() -> list[tuple[int, np.ndarray]]:
        batch, pixels = [], 0
        for index, picture in remaining:
            batch.append((index, picture))
            pixels += picture.shape[0] * picture.shape[1]
            if len(batch) == batch_size or pixels > _BATCH_PIXELS:
                break
        return batch

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(take)
        while batch := upcoming.result():
            upcoming = reader.submit(take)
            for (index, picture), result in zip(batch, function([p for _, p in batch])):
                yield index, picture, result
