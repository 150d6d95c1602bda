"""Batches of detection images, for training and for validation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.console import logger, warn_once
from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.detection import geometry, pixels
from selfsup.data.detection.splits import DetectionSplits, label_subset
from selfsup.data.formats import with_format
from selfsup.data.images import FileSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.boxes import Boxes, LabelledImage
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from selfsup.storage.pixel_format import RGB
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
        self.image_size, self.max_pixels = data.image_size, data.max_pixels
        self.scales, self.flips = (scales[0], scales[1]), (flip, vertical_flip)
        self.masks, self.difficult = masks, difficult
        splits = DetectionSplits(data.source, data)
        found, validation = splits.training(), None if data.val_source else splits.validation()
        self._held_out = validation.paths if validation and validation.split == "holdout" else None
        self.images = found = label_subset(found, data.label_fraction, data.split_seed)
        found.require_boxes("train on")
        if masks:
            self._require_masks()
        pixels.verify(found)
        self.pixels = (
            with_format(data, FileSet(found.paths, max_pixels=data.max_pixels)).pixels or RGB
        )
        self._padding = [self.pixels.top * x for x in Preprocessing().with_pixels(self.pixels).mean]
        for note in found.notes:
            logger.info(note)
        dropped = f"; {found.dropped} degenerate boxes dropped" if found.dropped else ""
        logger.info(
            f"Training on {len(found):,} {found.format.upper()} images with "
            f"{found.class_counts().sum():,} boxes of {len(found.classes)} classes{dropped}."
        )

    def _require_masks(self) -> None:
        if not self.images.has_masks:
            raise SelfsupError(
                f"{self.images.name} has boxes but no masks. Label polygons, or train faster_rcnn."
            )
        if bare := sum(mask is None for image in self.images.images for mask in image.masks):
            warn_once(f"{bare} objects have no mask, so their whole box is taken as one.")

    def __len__(self) -> int:
        return len(self.images)

    def model_arguments(self) -> dict[str, Any]:
        found = self.images
        return {"classes": list(found.classes), "category_ids": list(found.category_ids)}

    def held_out(self) -> Sequence[str] | None:
        return self._held_out

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """Shuffled, in runs of one orientation: a mixed batch is padded to a square."""
        order = super().order(seed, epoch)
        upright = np.array([image.size[0] < image.size[1] for image in self.images.images])[order]
        groups = [order[upright], order[~upright]]
        runs = [g[start : start + _RUN] for g in groups for start in range(0, len(g), _RUN)]
        shuffled = np.random.default_rng([seed, epoch, 1]).permutation(len(runs))
        return np.concatenate(sorted((runs[i] for i in shuffled), key=lambda run: len(run) < _RUN))

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        skipped: list[tuple[str, str]] = []
        samples = [self._sample(int(index), moment, skipped) for index in indices]
        sizes = [picture.shape[:2] for picture, _ in samples]
        height, width = np.max(sizes, axis=0).tolist()
        # The detector pads on to its own divisor, and refills the padding with its own mean.
        stacked = np.stack([geometry.pad(p, height, width, self._padding) for p, _ in samples])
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
        mirrored, upended = generator.random(2) < self.flips
        for step in range(len(self)):
            image = self.images.images[(index + step) % len(self)]
            try:
                picture = pixels.load(image, side, self.max_pixels, self.pixels)
                break
            except UnreadableImage as error:
                if step == len(self) - 1:
                    raise
                skipped.append((str(error.path), error.reason))
        width, height = geometry.fitted_size(image.size, side)
        steps = np.s_[:: -1 if upended else 1, :: -1 if mirrored else 1]
        picture = geometry.resize(picture, (width, height))[steps]

        limits = np.array([width, height] * 2)
        boxes = (image.boxes * limits / (image.size * 2)).clip(0, limits).astype(np.float32)
        if mirrored:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if upended:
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
        return geometry.resize(np.ascontiguousarray(masks.decode(shape)) * 255, size) > 127
    rings = shape and [(ring.reshape(-1, 2) * scale).ravel() for ring in shape]
    return masks.decode(masks.to_rle(rings, image.boxes[row] * np.tile(scale, 2), size))


class DetectionPictures(BatchSet):
    """A split's pictures as a detector sees them at test time. Sizes differ, so it gives a list.

    `skipped` images are left out only if the settings allow it; `index` names those that remain.
    """

    def __init__(self, images: Boxes, image_size: int, settings: DataSettings) -> None:
        self.images, self.image_size, self.settings = images, image_size, settings

    def __len__(self) -> int:
        return len(self.images)

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        batch: dict[str, Any] = {"inputs": [], "index": [], "skipped": []}
        for index in map(int, indices):
            image = self.images.images[index]
            picture = pixels.load_to_score(image, self.settings, batch["skipped"])
            if picture is not None:
                size = geometry.fitted_size(image.size, self.image_size)
                picture = np.array(geometry.resize(picture, size))
                batch["inputs"].append(torch.from_numpy(picture).permute(2, 0, 1))
                batch["index"].append(index)
        return batch
