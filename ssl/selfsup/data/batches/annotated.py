"""What batches with boxes and with masks share: their augmentation, and a pool's pseudo-labels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from selfsup.data.batches.base import BatchSet
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError

PseudoLabels = Sequence[tuple[int, bytes]]  # each image's place in the pool, and what `pack` gave
Self = TypeVar("Self", bound="AnnotatedBatches")

ROUND_IMAGES = 16_384  # the most that are labelled at once, so that memory is bounded
_LONGEST_EPOCH = 4096  # a pool lengthens an epoch to this many samples at most
_KEPT_MB = 512  # of decoded images in each process that loads, unless data.cache_mb is lower


@dataclass(frozen=True)
class Augmentation:
    """The changes that do not depend on the kind of target.

    Attributes:
        flip: Probability of a left-right flip.
        turns: Also rotate by multiples of 90 degrees, for aerial and microscope images.
        jitter: Largest relative change of brightness, and of contrast.
        colour: Largest relative change of saturation. Each band's gain changes a quarter as much.
        mix: Probability that a sample is put together from several images.
    """

    flip: float = 0.0
    turns: bool = False
    jitter: float = 0.0
    colour: float = 0.0
    mix: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in (self.flip, self.jitter, self.colour, self.mix)):
            raise SelfsupError("flip, jitter, colour and mix go from 0 to 1.")

    def strong(self) -> Augmentation:
        """For pool images. A student learns little from the view that the labels were made on."""
        jitter, colour = max(self.jitter, min(3 * self.jitter, 0.6)), min(2 * self.colour, 1)
        return replace(self, mix=max(self.mix, 0.3), jitter=jitter, colour=colour)

    def recoloured(self, picture: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        if not (self.jitter or self.colour):
            return picture
        brightness, contrast = generator.uniform(1 - self.jitter, 1 + self.jitter, 2).tolist()
        values = picture.astype(np.float32)
        if self.colour:
            saturation, *gains = generator.uniform(-self.colour, self.colour, 1 + values.shape[2])
            mixing = (1 + saturation) * np.eye(len(gains)) - saturation / len(gains)
            values = values @ (mixing * (1 + np.array(gains) / 4)).astype(np.float32)
        offset = float(values.mean()) * brightness * (1 - contrast)
        values = values * (brightness * contrast) + (offset + 0.5)
        return values.clip(0, np.iinfo(picture.dtype).max).astype(picture.dtype)


class KeptArrays:
    """Keeps what `make` gave for a key, until `megabytes` are full. Few images are drawn often."""

    def __init__(self, megabytes: float | None, most: float = _KEPT_MB) -> None:
        self._free_bytes = 2**20 * (most if megabytes is None else min(most, megabytes))
        self._kept: dict[Hashable, tuple[np.ndarray, ...]] = {}

    def get(self, key: Hashable, make: Callable[[], tuple[np.ndarray, ...]]) -> Any:
        if key in self._kept:
            return self._kept[key]
        arrays = make()
        if (needed := sum(array.nbytes for array in arrays)) <= self._free_bytes:
            self._kept[key], self._free_bytes = arrays, self._free_bytes - needed
        return arrays


class AnnotatedBatches(BatchSet):
    """Samples of annotated `images` and, once it has pseudo-labels, of the `pool` too.

    Attributes:
        own_length: The samples in an epoch without a pool.
        taught: Whether the pseudo-labels are a teacher's, and not the model's own.
    """

    images: ImageSet
    image_size: int
    own_length: int
    augmentation: Augmentation
    pool: ImageSet | None = None
    pseudo_labels: PseudoLabels = ()
    taught = False

    def __len__(self) -> int:
        return max(self.own_length, min(len(self.pool or ()), _LONGEST_EPOCH))

    def pack(self, result: Any) -> bytes:
        """A model's result for one image of the pool, in few bytes."""
        raise NotImplementedError

    def use_pseudo_labels(self, labels: PseudoLabels) -> None:
        self.pseudo_labels = labels

    def pseudo_labelled(self, number: int) -> tuple[np.ndarray, Any]:
        """An image that has a pseudo-label, and what is learned of it, as a model's result."""
        raise NotImplementedError

    def labels_only(self: Self) -> Self:
        other = copy.copy(self)
        other.pool, other.pseudo_labels = None, ()
        return other

    def from_pool(self, index: int) -> bool:
        """Whether a sample is of the pool: half are, or three in four if a teacher labelled it."""
        return bool(self.pseudo_labels) and index % (4 if self.taught else 2) > 0


def crop_start(length: int, part: int, generator: np.random.Generator) -> int:
    """Where a crop starts. It is drawn past both ends and clipped, so that edges are seen too."""
    drawn = generator.integers(-(part // 4), length - part + part // 4 + 1)
    return int(np.clip(drawn, 0, length - part))
