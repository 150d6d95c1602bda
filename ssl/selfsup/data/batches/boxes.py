"""Training batches of images with their boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.console import logger
from selfsup.data import geometry
from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.pictures import first_readable, verify
from selfsup.data.dataset import BOXES
from selfsup.data.formats import with_format
from selfsup.data.opening import images_to_learn
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes
from selfsup.data.targets.boxes import LabelledImage, require_polygons
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from selfsup.storage.preprocessing import Preprocessing

_RUN = 64  # images of one orientation in a row; a multiple of the usual total batch sizes


@DATASETS.register_module()
class DetectionDataset(BatchSet):
    """The training split of a COCO, VOC or YOLO set, flipped and rescaled at random.

    Args:
        scales: Range of the longer side, as shares of `data.image_size`.
        flip, vertical_flip: Probabilities.
        masks: Also give instance masks, for Mask R-CNN.
        difficult: Train on VOC's `difficult` boxes too. Crowd boxes are never trained on.
    """

    def __init__(
        self,
        *,
        data: DataSettings,
        scales: Sequence[float] = (0.8, 1.0),
        flip: float = 0.5,
        vertical_flip: float = 0.0,
        masks: bool = False,
        difficult: bool = True,
    ) -> None:
        if not isinstance(scales, Sequence) or len(scales) != 2 or not 0 < scales[0] <= scales[1]:
            raise SelfsupError(f"scales must be a range such as (0.8, 1.0), not {scales!r}.")
        if not (0 <= flip <= 1 and 0 <= vertical_flip <= 1):
            raise SelfsupError("flip and vertical_flip are probabilities, from 0 to 1.")
        if data.image_size is None:
            raise SelfsupError("A detector needs --image-size, the longer side of its input.")
        self.image_size = data.image_size
        self.scales, self.flips = (scales[0], scales[1]), (flip, vertical_flip)
        self.masks, self.difficult = masks, difficult
        images, self.held_out = images_to_learn(data, BOXES)
        self.boxes = boxes = images.boxes
        boxes.require_boxes("train on")
        if masks:
            require_polygons(boxes.images, boxes.name)
        verify(images)
        self.images = images.in_format(with_format(data, images).pixels)
        pixels = self.images.pixels
        self._padding = [pixels.top * x for x in Preprocessing().with_pixels(pixels).mean]
        dropped = f"; {boxes.dropped} degenerate boxes dropped" if boxes.dropped else ""
        logger.info(
            f"Training on {len(boxes):,} {boxes.format.upper()} images with "
            f"{boxes.class_counts().sum():,} boxes of {len(boxes.classes)} classes{dropped}."
        )

    def __len__(self) -> int:
        return len(self.images)

    def model_arguments(self) -> dict[str, Any]:
        return {"classes": list(self.boxes.classes), "category_ids": list(self.boxes.category_ids)}

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """Shuffled, in runs of one orientation: a mixed batch is padded to a square."""
        order = super().order(seed, epoch)
        upright = np.array([image.size[0] < image.size[1] for image in self.boxes.images])[order]
        groups = [order[upright], order[~upright]]
        runs = [g[start : start + _RUN] for g in groups for start in range(0, len(g), _RUN)]
        shuffled = np.random.default_rng([seed, epoch, 1]).permutation(len(runs))
        return np.concatenate(sorted((runs[i] for i in shuffled), key=lambda run: len(run) < _RUN))

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        skipped: list[tuple[str, str]] = []
        samples = [self._sample(int(index), moment, skipped) for index in indices]
        sizes = [picture.shape[:2] for picture, _ in samples]
        height, width = np.max(sizes, axis=0).tolist()
        # The detector pads further, to its size divisor, and fills all padding with its mean.
        stacked = np.stack([geometry.pad(p, (height, width), self._padding) for p, _ in samples])
        batch = {
            "inputs": torch.from_numpy(stacked).permute(0, 3, 1, 2),
            "labels": [target for _, target in samples],
            "sizes": sizes,
        }
        return {**batch, "skipped": skipped} if skipped else batch

    def _sample(
        self, index: int, moment: Moment, skipped: list[tuple[str, str]]
    ) -> tuple[np.ndarray, dict[str, torch.Tensor]]:
        generator = np.random.default_rng([moment.seed, moment.epoch, index])
        side = max(1, round(self.image_size * generator.uniform(*self.scales)))
        mirrored, upside_down = generator.random(2) < self.flips

        def load(row: int) -> tuple[LabelledImage, np.ndarray]:
            image = self.boxes.images[row]
            shorter = math.ceil(side * min(image.size) / max(*image.size, 1))
            return image, self.images.load(row, shorter or None)

        image, picture = first_readable(load, index, len(self), skipped)
        width, height = geometry.fitted_size(image.size, side)
        steps = np.s_[:: -1 if upside_down else 1, :: -1 if mirrored else 1]
        picture = geometry.resize(picture, (height, width))[steps]

        limits = np.array([width, height] * 2)
        boxes = (image.boxes * limits / (image.size * 2)).clip(0, limits).astype(np.float32)
        if mirrored:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if upside_down:
            boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
        wanted = ~image.crowd if self.difficult else image.counted
        rows = np.flatnonzero(wanted & (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1))
        target = {"boxes": boxes[rows], "labels": image.labels[rows]}
        if self.masks:
            target["masks"] = np.zeros((len(rows), height, width), np.uint8)
            for slot, row in enumerate(rows.tolist()):
                target["masks"][slot] = _mask(image, row, (width, height))[steps]
        return picture, {key: torch.from_numpy(value) for key, value in target.items()}


def _mask(image: LabelledImage, row: int, size: tuple[int, int]) -> np.ndarray:
    shape, scale = image.masks[row], np.divide(size, image.size)
    if isinstance(shape, dict):
        plane = np.ascontiguousarray(shapes.decode(shape))[..., None] * 255
        return geometry.resize(plane, size[::-1])[..., 0] > 127
    rings = shape and [(ring.reshape(-1, 2) * scale).ravel() for ring in shape]
    return shapes.decode(shapes.to_rle(rings, image.boxes[row] * np.tile(scale, 2), size))
