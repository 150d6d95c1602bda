"""Training batches of random crops of images and their masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.console import logger
from selfsup.data import geometry
from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.pictures import first_readable
from selfsup.data.dataset import MASKS
from selfsup.data.opening import images_to_learn
from selfsup.data.settings import DataSettings
from selfsup.data.targets.legend import IGNORED
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS

_SHORTEST_EPOCH = 128  # crops
_SMALLEST_HALF = 128  # the least side of a half-size crop, in pixels
_KEPT_MB = 512  # of decoded images in each process that loads, unless data.cache_mb is lower
_DETAIL = 0.95  # the IoU that every class must keep when masks are shrunk and enlarged again


@DATASETS.register_module()
class SegmentationDataset(BatchSet):
    """Square crops of the training split. An epoch covers each image about once.

    Args:
        scale: What images are resized by, in training and in inference: a factor, or `fit` to
            shrink each to `data.image_size`. None: `fit` if the masks lose nothing by it, else 1.
        small_crops: The share of the run, from its start, whose crops have half the side.
        zoom: Range of a further random factor, for every other crop.
        flip: Probability of a left-right flip.
        turns: Also rotate by multiples of 90 degrees, for aerial and microscope images.
        jitter: Largest relative change of brightness, and of contrast.
    """

    unit = "crops"

    def __init__(
        self,
        *,
        data: DataSettings,
        scale: float | str | None = None,
        small_crops: float = 0.0,
        zoom: Sequence[float] = (0.7, 1.4),
        flip: float = 0.5,
        turns: bool = False,
        jitter: float = 0.2,
    ) -> None:
        if not isinstance(zoom, Sequence) or len(zoom) != 2 or not 0 < zoom[0] <= zoom[1]:
            raise SelfsupError(f"zoom must be a range such as (0.7, 1.4), not {zoom!r}.")
        if not all(0 <= share <= 1 for share in (small_crops, flip, jitter)):
            raise SelfsupError("small_crops, flip and jitter go from 0 to 1.")
        if data.image_size is None:
            raise SelfsupError("A segmenter needs --image-size, the side of its window.")
        self.image_size, self.small_crops = data.image_size, small_crops
        self.zoom, self.flip, self.turns, self.jitter = np.log(zoom), flip, turns, jitter
        images, self.held_out = images_to_learn(data, MASKS)
        self.images, self.masks = images.in_format(data.pixels), images.masks
        self.masks.require_polygons()
        if len(images.classes) < 2:
            raise SelfsupError(
                f"The masks of {self.masks.name} have only one class, so there is nothing to "
                "learn. If data.ignore_index hides another, set it to None."
            )
        sizes = self.masks.sizes()
        if scale is None:
            scale = 1.0 if data.tile or not self._can_shrink(sizes) else geometry.FIT
        self.scale = geometry.checked_scale(scale)
        seen = np.array([geometry.scaled(size, self._factor(size)) for size in sizes])
        self.side = min(self.image_size, geometry.round_up(int(np.median(seen.min(1))), 32))
        crops = np.maximum(1, np.rint(seen.prod(1) / self.side**2)).astype(int)
        crops *= math.ceil(_SHORTEST_EPOCH / crops.sum())
        self._owners = np.repeat(np.arange(len(images)), crops)
        self._kept: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        megabytes = _KEPT_MB if data.cache_mb is None else min(_KEPT_MB, data.cache_mb)
        self._free_bytes = 2**20 * megabytes
        how = f"shrunk to {self.image_size} px" if self.scale == geometry.FIT else f"at {scale:g}x"
        logger.info(
            f"Training on {len(images):,} images with masks of {len(images.classes)} classes, "
            f"{how} (train_dataloader.dataset.scale), in crops of up to {self.side} px."
        )

    def _factor(self, size: geometry.Size) -> float:
        return geometry.factor(self.scale, size, self.image_size)

    def _can_shrink(self, sizes: Sequence[geometry.Size]) -> bool:
        """Whether images exceed the window, and masks hold no detail that shrinking would lose."""
        if np.median(np.max(sizes, 1)) <= self.image_size:
            return False
        shared, either = np.zeros((2, len(self.images.classes)))
        for mask in self.masks.sample(16):
            small = geometry.scaled(mask.shape, self.image_size / max(mask.shape))
            again = geometry.resize_mask(geometry.resize_mask(mask, small), mask.shape)
            counted = (mask != IGNORED) & (again != IGNORED)
            shared += np.bincount(mask[counted & (mask == again)], minlength=len(shared))
            either += sum(np.bincount(m[counted], minlength=len(shared)) for m in (mask, again))
        return bool((shared >= _DETAIL * (either - shared)).all())

    def __len__(self) -> int:
        return len(self._owners)

    def model_arguments(self) -> dict[str, Any]:
        pixels = np.zeros(len(self.images.classes))
        for mask in self.masks.sample(64):
            pixels += np.bincount(mask[mask != IGNORED], minlength=len(pixels))
        return {
            "classes": list(self.images.classes),
            "shares": (pixels / max(pixels.sum(), 1)).round(4).tolist(),
            "scale": self.scale,
            "ignore_index": self.masks.settings.ignore_index,
        }

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        side = self.side
        if moment.progress < self.small_crops:
            side = min(side, max(side // 64 * 32, _SMALLEST_HALF))
        skipped: list[tuple[str, str]] = []
        crops = []
        for index in indices:
            generator = np.random.default_rng([moment.seed, moment.epoch, index])
            pair = first_readable(self._load, self._owners[index], len(self.images), skipped)
            crops.append(self._crop(*pair, side, generator))
        pictures, masks = (torch.from_numpy(np.stack(column)) for column in zip(*crops))
        batch = {"inputs": pictures.permute(0, 3, 1, 2), "labels": masks}
        return {**batch, "skipped": skipped} if skipped else batch

    def _load(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """A picture and its mask, at the model's scale."""
        if row in self._kept:
            return self._kept[row]
        picture, mask = self.images.load(row), self.masks.mask(row)
        size = geometry.scaled(mask.shape, self._factor(mask.shape))
        pair = geometry.resize_sharply(picture, size), geometry.resize_mask(mask, size)
        if (needed := pair[0].nbytes + pair[1].nbytes) <= self._free_bytes:
            self._kept[row], self._free_bytes = pair, self._free_bytes - needed
        return pair

    def _crop(
        self, picture: np.ndarray, mask: np.ndarray, side: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        # Half the crops keep their pixels, since resizing roughens a mask's edges.
        zoom = np.exp(generator.uniform(*self.zoom)) if generator.random() < 0.5 else 1.0
        height, width = (min(length, max(1, round(side / zoom))) for length in mask.shape)
        top, left = (_start(*pair, generator) for pair in zip(mask.shape, (height, width)))
        region = np.s_[top : top + height, left : left + width]
        rows, columns = (min(side, length) for length in geometry.scaled((height, width), zoom))
        picture = geometry.resize_sharply(picture[region], (rows, columns))
        picture = geometry.pad_by_mirroring(self._jittered(picture, generator), (side, side))
        whole = np.full((side, side), IGNORED, np.int16)
        whole[:rows, :columns] = geometry.resize_mask(mask[region], (rows, columns))
        step = -1 if generator.random() < self.flip else 1
        quarters = int(generator.integers(4)) if self.turns else 0
        return np.rot90(picture[:, ::step], quarters), np.rot90(whole[:, ::step], quarters)

    def _jittered(self, picture: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        if not self.jitter:
            return picture
        brightness, contrast = generator.uniform(1 - self.jitter, 1 + self.jitter, 2).tolist()
        values = picture.astype(np.float32)
        offset = float(values.mean()) * brightness * (1 - contrast)
        values = values * (brightness * contrast) + (offset + 0.5)
        return values.clip(0, np.iinfo(picture.dtype).max).astype(picture.dtype)


def _start(length: int, part: int, generator: np.random.Generator) -> int:
    """Where a crop starts. It is drawn past both ends and clipped, so that edges are seen too."""
    drawn = generator.integers(-(part // 4), length - part + part // 4 + 1)
    return int(np.clip(drawn, 0, length - part))
