"""Training batches of random crops of images and their masks."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.console import logger
from selfsup.data import geometry
from selfsup.data.batches.annotated import AnnotatedBatches, Augmentation, KeptArrays, crop_start
from selfsup.data.batches.base import Moment
from selfsup.data.batches.pictures import first_readable
from selfsup.data.dataset import MASKS
from selfsup.data.opening import images_to_learn
from selfsup.data.settings import DataSettings
from selfsup.data.targets.legend import IGNORED
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS

_SHORTEST_EPOCH = 128  # crops
_SMALLEST_HALF = 128  # the least side of a half-size crop, in pixels
_SURE = 0.9
_PROBED = 4096  # pixels
_DETAIL = 0.95  # the IoU that every class must keep when masks are shrunk and enlarged again


@DATASETS.register_module()
class SegmentationDataset(AnnotatedBatches):
    """Square crops of the training split. An epoch covers each image about once.

    Args:
        scale: What images are resized by, in training and in inference: a factor, or `fit` to
            shrink each to `data.image_size`. None: `fit` if the masks lose nothing by it, else 1.
        small_crops: The share of the run, from its start, whose crops have half the side.
        zoom: Range of a further random factor, for every other crop.
        flip, turns, jitter, colour, mix: See `Augmentation`. A mixed crop has a rectangle of
            another pasted in (CutMix).
        balance: The share of crops that are placed on a pixel of a class drawn evenly from those
            in the image. Without it, many batches show nothing of a rare class.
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
        colour: float = 0.0,
        mix: float = 0.0,
        balance: float = 0.0,
    ) -> None:
        if not isinstance(zoom, Sequence) or len(zoom) != 2 or not 0 < zoom[0] <= zoom[1]:
            raise SelfsupError(f"zoom must be a range such as (0.7, 1.4), not {zoom!r}.")
        if not (0 <= small_crops <= 1 and 0 <= balance <= 1):
            raise SelfsupError("small_crops and balance go from 0 to 1.")
        if data.image_size is None:
            raise SelfsupError("A segmenter needs --image-size, the side of its window.")
        self.image_size, self.small_crops, self.balance = data.image_size, small_crops, balance
        self.zoom, self.augmentation = np.log(zoom), Augmentation(flip, turns, jitter, colour, mix)
        images, self.seen = images_to_learn(data, MASKS)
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
        self.own_length = len(self._owners)
        self._kept = KeptArrays(data.cache_mb)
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

    def pack(self, result: tuple[np.ndarray, np.ndarray]) -> bytes:
        """Unsure pixels are ignored, but a class that is never sure keeps its surer half."""
        size = geometry.scaled(result[0].shape, self._factor(result[0].shape))
        mask, scores = (geometry.resize_mask(each, size) for each in result)
        mask = mask.astype(np.int16)
        for label in np.unique(mask[scores < _SURE]):
            own = mask == label
            mask[own & (scores < min(_SURE, np.median(scores[own])))] = IGNORED
        np.savez_compressed(packed := io.BytesIO(), mask=mask)
        return packed.getvalue()

    def pseudo_labelled(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.pool is not None
        row, packed = self.pseudo_labels[number]
        mask = np.load(io.BytesIO(packed))["mask"].astype(np.int16)
        return geometry.resize_sharply(self.pool.load(row), mask.shape), mask

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        side = self.side
        if moment.progress < self.small_crops:
            side = min(side, max(side // 64 * 32, _SMALLEST_HALF))
        skipped: list[tuple[str, str]] = []
        crops = [self._sample(int(index), side, moment, skipped) for index in indices]
        pictures, masks = (torch.from_numpy(np.stack(column)) for column in zip(*crops))
        batch = {"inputs": pictures.permute(0, 3, 1, 2), "labels": masks}
        return {**batch, "skipped": skipped} if skipped else batch

    def _sample(
        self, index: int, side: int, moment: Moment, skipped: list[tuple[str, str]]
    ) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng([moment.seed, moment.epoch, index])
        pooled = self.from_pool(index)
        changes = self.augmentation.strong() if pooled else self.augmentation
        load = self.pseudo_labelled if pooled else self._load
        count = len(self.pseudo_labels if pooled else self.images)

        def crop(row: Any) -> tuple[np.ndarray, np.ndarray]:
            pair = first_readable(load, int(row), count, skipped)
            return self._crop(*pair, side, self.zoom * (2 if pooled else 1), changes, generator)

        # The pool takes over some indices, so the annotated images are then drawn at random.
        place = generator.integers(self.own_length) if self.pseudo_labels else index
        own = crop(generator.integers(count) if pooled else self._owners[place % self.own_length])
        if generator.random() < changes.mix:
            sides = (generator.uniform(0.3, 0.8, 2) * side).astype(int)
            region = tuple(map(slice, starts := generator.integers(side - sides), starts + sides))
            for whole, other in zip(own, crop(generator.integers(count))):
                whole[region] = other[region]
        return own

    def _load(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """A picture and its mask, at the model's scale."""

        def read() -> tuple[np.ndarray, np.ndarray]:
            picture, mask = self.images.load(row), self.masks.mask(row)
            size = geometry.scaled(mask.shape, self._factor(mask.shape))
            return geometry.resize_sharply(picture, size), geometry.resize_mask(mask, size)

        return self._kept.get(row, read)

    def _crop(
        self,
        picture: np.ndarray,
        mask: np.ndarray,
        side: int,
        log_zooms: np.ndarray,
        changes: Augmentation,
        generator: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        # Half the crops keep their pixels, since resizing roughens a mask's edges.
        zoom = np.exp(generator.uniform(*log_zooms)) if generator.random() < 0.5 else 1.0
        height, width = (min(length, max(1, round(side / zoom))) for length in mask.shape)
        top, left = (crop_start(*pair, generator) for pair in zip(mask.shape, (height, width)))
        if self.balance and generator.random() < self.balance:
            start = _even_pixel(mask, generator) - generator.uniform(0.1, 0.9, 2) * (height, width)
            top, left = start.clip(0, np.subtract(mask.shape, (height, width))).astype(int)
        region = np.s_[top : top + height, left : left + width]
        rows, columns = (min(side, length) for length in geometry.scaled((height, width), zoom))
        picture = geometry.resize_sharply(picture[region], (rows, columns))
        picture = geometry.pad_by_mirroring(changes.recoloured(picture, generator), (side, side))
        whole = np.full((side, side), IGNORED, np.int16)
        whole[:rows, :columns] = geometry.resize_mask(mask[region], (rows, columns))
        step = -1 if generator.random() < changes.flip else 1
        quarters = int(generator.integers(4)) if changes.turns else 0
        picture, whole = (np.rot90(each[:, ::step], quarters).copy() for each in (picture, whole))
        return picture, whole


def _even_pixel(mask: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The row and column of a pixel. Each class among a few thousand pixels is equally likely."""
    places = generator.integers(mask.shape, size=(_PROBED, 2))
    labels = mask[places[:, 0], places[:, 1]]
    present = np.unique(labels[labels != IGNORED])
    return places[(labels == generator.choice(present)).argmax() if len(present) else 0]
