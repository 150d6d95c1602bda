"""A trained model that is ready for pictures, in torch or in any other runtime."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import progress, warn_once
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.ops.device import device_of
from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.description import Description
from selfsup.tasks.graph import Graph
from selfsup.tasks.pipeline import Pipeline, Result
from selfsup.tasks.ports import INPUT, Port, Signature


class LoadedModel:
    """A model with its pipeline. It takes any number of pictures, even if its graph does not.

    Attributes:
        name: What the user called it, for messages.
        module: The torch model, or None in another runtime.
        data: How the images that it is given are found and read.
    """

    module: Any = None
    device = torch.device("cpu")

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.name, self.pipeline, self.description = name, pipeline, pipeline.description
        self.preprocessing, self.classes = pipeline.preprocessing, pipeline.description.classes
        self._step = pipeline.signature.batch_size or 32
        self.data = DataSettings(pixels=self.preprocessing.pixels)

    def use(self, preprocessing: Preprocessing) -> None:
        """Change how pictures are prepared. The input's size must stay the same."""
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

    def open(self, images: Any) -> ImageSet:
        """Every image of a file, a folder, a list or any other source."""
        return open_images(images, self.data)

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
    """A torch model in eval mode, which runs on the device that it is on."""

    def __init__(self, name: str, pipeline: Pipeline, graph: Graph) -> None:
        super().__init__(name, pipeline)
        self.module, self.device, self.graph = graph.model, device_of(graph.model), graph.eval()

    @torch.no_grad()
    def execute(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        images = torch.from_numpy(inputs[INPUT])
        arguments = self.graph.eager_arguments(images)
        images = images.to(self.device, memory_format=torch.channels_last)
        return as_arrays(self.graph.eager(images, **arguments))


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
