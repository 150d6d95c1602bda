"""The steps before and after a runtime: pictures to inputs, and outputs to results.

`bench` measures a runtime's memory with only these loaded, so no pipeline may import torch.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.data import geometry
from selfsup.data.geometry import Size
from selfsup.data.pixels.resize import center_view, stretch
from selfsup.errors import SelfsupError
from selfsup.tasks.description import Description
from selfsup.tasks.ports import Port, Shape, Signature

Frame = tuple[Size, Size]  # a picture's size before and after resizing
Result = dict[str, Any]


class Pipeline:
    """For a model of unknown purpose: stretches pictures to its input, and gives no results.

    Attributes:
        canvas: The size of every input, or None where it follows the pictures.
    """

    def __init__(
        self, signature: Signature, description: Description, size: int | Size | None = None
    ) -> None:
        self.signature, self._port = signature, signature.image
        height, width = (size, size) if isinstance(size, int) else size or (None, None)
        preprocessing = description.preprocessing
        if height and width:
            preprocessing = dataclasses.replace(preprocessing, image_size=max(height, width))
        self.preprocessing = preprocessing
        self.description = dataclasses.replace(description, preprocessing=preprocessing)
        outer = [
            geometry.round_up(side or preprocessing.image_size, description.size_divisor)
            for side in (height, width)
        ]
        fixed = signature.size
        if size and any(side not in (None, asked) for side, asked in zip(fixed, outer)):
            raise SelfsupError(
                f"The model's input is fixed at {self._port}. Leave out --image-size, or export "
                "it with --dynamic-size."
            )
        self.usual_size: Size = (fixed[0] or outer[0], fixed[1] or outer[1])
        follows = self.follows_pictures(size) and fixed == (None, None)
        self.canvas = None if follows else self.usual_size
        self.last_shape: Shape = ()
        self._channels = signature.channels or preprocessing.channels
        if self._channels not in (1, preprocessing.channels):
            raise SelfsupError(
                f"The model takes {self._port}, but its description has {preprocessing.pixels}."
            )

    def follows_pictures(self, size: int | Size | None) -> bool:
        """Whether a graph that takes any size gets each picture in its own shape."""
        return False

    def resized_size(self, size: Size) -> Size:
        """What a picture of `size` is resized to, before any padding."""
        return self.usual_size

    def typical_part(self, image: np.ndarray) -> np.ndarray:
        """The part of an image that one forward pass sees, for calibrating int8."""
        return image

    def resize(self, image: np.ndarray) -> np.ndarray:
        height, width = self.resized_size((image.shape[0], image.shape[1]))
        return stretch(image, (width, height))

    def prepare(self, images: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[Any]]:
        """The inputs for pictures in `preprocessing.pixels`, and the frames that `finish` needs."""
        resized = [self.resize(image) for image in images]
        frames = [(old.shape[:2], new.shape[:2]) for old, new in zip(images, resized)]
        return self.feed(resized), frames

    def feed(self, pictures: Sequence[np.ndarray] | np.ndarray) -> dict[str, np.ndarray]:
        """Normalise resized pictures. Zeros fill the bottom, the right and any spare slots."""
        largest = np.max([picture.shape[:2] for picture in pictures], 0).tolist()
        outer = [geometry.round_up(side, self.description.size_divisor) for side in largest]
        size = [max(pair) for pair in zip(self.canvas or outer, outer)]
        count = self.signature.batch_size or len(pictures)
        batch = np.zeros((count, self.preprocessing.channels, *size), np.float32)
        for slot, picture in zip(batch, pictures):
            planes = np.ascontiguousarray(picture.transpose(2, 0, 1))
            if self._port.dtype.startswith("float"):  # an integer input normalises inside
                planes = self.preprocessing.normalize(planes[None])[0]
            slot[:, : picture.shape[0], : picture.shape[1]] = planes
        if self._channels < batch.shape[1]:
            batch = batch.mean(1, keepdims=True)
        if self.signature.channels_last:
            batch = batch.transpose(0, 2, 3, 1)
        inputs = {self._port.name: np.ascontiguousarray(batch, self._port.dtype)}
        self.last_shape = batch.shape
        for port in self.signature.inputs:
            if port is not self._port:
                inputs[port.name] = _filler(port, count, (size[0], size[1]), pictures)
        return inputs

    def finish(self, outputs: Mapping[str, Any], frames: Sequence[Any]) -> list[Result]:
        """One dict of plain values and arrays for each picture."""
        return [{} for _ in frames]

    def groups(self, sizes: Sequence[Size], limit: int) -> Iterator[list[int]]:
        """Batches of pictures with equal input sizes, since extra padding would change a result."""
        by_size = defaultdict(list)
        for index, size in enumerate(sizes):
            by_size[self.canvas or self.resized_size(size)].append(index)
        for indices in by_size.values():
            for start in range(0, len(indices), limit):
                yield indices[start : start + limit]

    def shapes(self, fewest: int, most: int) -> dict[str, tuple[Shape, Shape, Shape]]:
        """The smallest, usual and largest shape of each input, for this range of batch sizes."""
        low, high = (self.canvas, self.canvas) if self.canvas else self.size_range()

        def shape(port: Port, count: int, size: Size) -> Shape:
            count = self.signature.batch_size or count
            if port is not self._port:
                return _filler_shape(port, count, size)
            if self.signature.channels_last:
                return (count, *size, self._channels)
            return (count, self._channels, *size)

        return {
            p.name: (shape(p, fewest, low), shape(p, most, self.usual_size), shape(p, most, high))
            for p in self.signature.inputs
        }

    def size_range(self) -> tuple[Size, Size]:
        return (self.description.size_divisor,) * 2, self.usual_size


class CropPipeline(Pipeline):
    """Backbones and classifiers: the centre of the picture, as in validation."""

    def resize(self, image: np.ndarray) -> np.ndarray:
        if self.usual_size != (self.preprocessing.image_size,) * 2:
            return super().resize(image)
        return center_view(image, self.preprocessing, pillow=True)

    def finish(self, outputs: Mapping[str, Any], frames: Sequence[Any]) -> list[Result]:
        arrays = {name: np.asarray(values, np.float32) for name, values in outputs.items()}
        return [{name: rows[i] for name, rows in arrays.items()} for i in range(len(frames))]


def is_mask(port: Port) -> bool:
    return "mask" in port.name.lower() and len(port.shape) == 3


def _filler_shape(port: Port, count: int, size: Size) -> Shape:
    spare = size if len(port.shape) >= 3 else (1, 1)
    guess = ([count] + [1] * (len(port.shape) - 3) + list(spare))[: len(port.shape)]
    return tuple(fixed or free for fixed, free in zip(port.shape, guess))


def _filler(port: Port, count: int, size: Size, pictures: Any) -> np.ndarray:
    """A likely value for a further input: where the pixels are, the input's size, or ones."""
    values = np.ones(_filler_shape(port, count, size), port.dtype)
    if is_mask(port) and values.shape[1:] == size:
        for mask, picture in zip(values, pictures):
            mask[picture.shape[0] :] = mask[:, picture.shape[1] :] = 0
    elif values.shape[-1:] == (2,) and any(w in port.name.lower() for w in ("size", "shape")):
        values[:] = size
    return values
