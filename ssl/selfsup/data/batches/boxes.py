"""Training batches of images with their boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from selfsup.console import logger
from selfsup.data import geometry
from selfsup.data.batches import pseudo_boxes
from selfsup.data.batches.annotated import AnnotatedBatches, Augmentation, KeptArrays, PseudoLabels
from selfsup.data.batches.base import Moment
from selfsup.data.batches.box_views import BoxView, mosaic
from selfsup.data.batches.pictures import first_readable, verify
from selfsup.data.dataset import BOXES
from selfsup.data.formats import with_format
from selfsup.data.opening import images_to_learn
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes
from selfsup.data.targets.boxes import require_polygons
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from selfsup.storage.preprocessing import Preprocessing

_RUN = 64  # images of one orientation in a row; a multiple of the usual total batch sizes
_LEAST_WEIGHT = 0.5  # of a doubtful pseudo-box that is still learned
_SMALLEST_CROP = 128
_CROP_ROOM = 1.9  # a crop's side over that of the large boxes
_SHORTEST_EPOCH = 128  # crops
_AVERAGE_BELOW = 0.55  # a milder shrinking is bilinear, which is several times as fast
_KEPT_MB = 128  # a pool fills it


@DATASETS.register_module()
class DetectionDataset(AnnotatedBatches):
    """The training split of a COCO, VOC or YOLO set, flipped and rescaled at random.

    Args:
        scales: Range of the longer side, as shares of `data.image_size`.
        flip, vertical_flip: Probabilities.
        turns, jitter, colour, mix: See `Augmentation`. A mixed sample is a mosaic of four images.
        recolour: Whether `jitter` and `colour` apply. None: only to 8-bit RGB, since other
            values are often measurements, whose small differences they would drown.
        crops: Train on squares of about twice the large objects' size, and so take more steps in
            the same time. An epoch then covers each image about once.
        balance: The share of samples that show an object of a class drawn evenly from all.
        soft: Also give doubtful pseudo-labels, for a model that heeds their `weights`.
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
        turns: bool = False,
        jitter: float = 0.0,
        colour: float = 0.0,
        mix: float = 0.0,
        recolour: bool | None = None,
        crops: bool = False,
        balance: float = 0.0,
        soft: bool = False,
        masks: bool = False,
        difficult: bool = True,
    ) -> None:
        if not isinstance(scales, Sequence) or len(scales) != 2 or not 0 < scales[0] <= scales[1]:
            raise SelfsupError(f"scales must be a range such as (0.8, 1.0), not {scales!r}.")
        if not (0 <= flip <= 1 and 0 <= vertical_flip <= 1 and 0 <= balance <= 1):
            raise SelfsupError("flip, vertical_flip and balance are probabilities, from 0 to 1.")
        if data.image_size is None:
            raise SelfsupError("A detector needs --image-size, the longer side of its input.")
        self.image_size = data.image_size
        self.scales, self.vertical_flip = (scales[0], scales[1]), vertical_flip
        self.augmentation, self.balance = Augmentation(flip, turns, jitter, colour, mix), balance
        self.masks, self.difficult, self.soft = masks, difficult, soft
        self._extras = (("masks", masks), ("weights", soft))
        images, self.seen = images_to_learn(data, BOXES)
        self.boxes = boxes = images.boxes
        boxes.require_boxes("train on")
        if masks:
            require_polygons(boxes.images, boxes.name)
        verify(images)
        self.images = images.in_format(with_format(data, images).pixels)
        pixels = self.images.pixels
        if not (pixels.is_rgb if recolour is None else recolour):
            self.augmentation = replace(self.augmentation, jitter=0, colour=0)
        self._padding = [pixels.top * x for x in Preprocessing().with_pixels(pixels).mean]
        self._rows = _rows_by_class([image.labels[image.counted] for image in boxes.images])
        self.own_length, self.crop_side = len(images), self._crop_side() if crops else None
        self._kept = KeptArrays(data.cache_mb, _KEPT_MB)
        if self.crop_side:
            sizes = [
                geometry.fitted_size(i.size, self.image_size) for i in boxes.images if i.size[0]
            ]
            covering = np.maximum(1, np.prod(sizes, 1) / self.crop_side**2).sum()
            self.own_length, self.unit = max(_SHORTEST_EPOCH, len(images), round(covering)), "crops"
        dropped = f"; {boxes.dropped} degenerate boxes dropped" if boxes.dropped else ""
        logger.info(
            f"Training on {len(boxes):,} {boxes.format.upper()} images with "
            f"{boxes.class_counts().sum():,} boxes of {len(boxes.classes)} classes{dropped}."
        )

    def _crop_side(self) -> int:
        images = [image for image in self.boxes.images if image.size[0]]
        labels = np.concatenate([image.labels for image in images])
        sides = np.concatenate(
            [(i.boxes[:, 2:] - i.boxes[:, :2]).max(1) / max(i.size) for i in images]
        )
        large = max(np.quantile(sides[labels == label], 0.9) for label in np.unique(labels))
        side = max(_SMALLEST_CROP, 32 * round(_CROP_ROOM * large * self.image_size / 32))
        return min(side, self.image_size)

    def model_arguments(self) -> dict[str, Any]:
        return {"classes": list(self.boxes.classes), "category_ids": list(self.boxes.category_ids)}

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """Shuffled, in runs of one orientation: a mixed batch is padded to a square."""
        order = super().order(seed, epoch)
        upright = np.array([image.size[0] < image.size[1] for image in self.boxes.images])
        upright = upright[order % len(upright)]
        groups = [order[upright], order[~upright]]
        runs = [g[start : start + _RUN] for g in groups for start in range(0, len(g), _RUN)]
        shuffled = np.random.default_rng([seed, epoch, 1]).permutation(len(runs))
        return np.concatenate(sorted((runs[i] for i in shuffled), key=lambda run: len(run) < _RUN))

    def pack(self, result: Detections) -> bytes:
        return pseudo_boxes.pack(result)

    def use_pseudo_labels(self, labels: PseudoLabels) -> None:
        super().use_pseudo_labels(labels)
        found = [pseudo_boxes.unpack(packed) for _, packed in labels]
        self._found = pseudo_boxes.surest(found, self.boxes, _LEAST_WEIGHT if self.soft else 1)
        self._pool_rows = _rows_by_class([own.labels[own.scores == 1] for own in self._found])

    def pseudo_labelled(self, number: int) -> tuple[np.ndarray, Detections]:
        assert self.pool is not None
        return self.pool.load(self.pseudo_labels[number][0]), self._found[number]

    def unaugmented(self) -> DetectionDataset:
        """Each annotated image whole, at full size."""
        other = self.labels_only()
        other.scales, other.vertical_flip, other.balance, other.crop_side = (1, 1), 0, 0, None
        other.augmentation, other.own_length = Augmentation(), len(self.images)
        return other

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        skipped: list[tuple[str, str]] = []
        views = [self._sample(int(index), moment, skipped) for index in indices]
        sizes = [view.size for view in views]
        size = (self.crop_side,) * 2 if self.crop_side else np.max(sizes, axis=0).tolist()
        # The detector pads further, to its size divisor, and fills all padding with its mean.
        stacked = np.stack([geometry.pad(view.picture, size, self._padding) for view in views])
        keys = ["boxes", "labels", *(key for key, on in self._extras if on)]
        batch = {
            "inputs": torch.from_numpy(stacked).permute(0, 3, 1, 2),
            "labels": [{k: torch.from_numpy(getattr(v, k).copy()) for k in keys} for v in views],
            "sizes": sizes,
        }
        return {**batch, "skipped": skipped} if skipped else batch

    def _sample(self, index: int, moment: Moment, skipped: list[tuple[str, str]]) -> BoxView:
        generator = np.random.default_rng([moment.seed, moment.epoch, index])
        pooled = self.from_pool(index)
        changes = self.augmentation.strong() if pooled else self.augmentation
        count = len(self.pseudo_labels if pooled else self.images)
        by_class = self._pool_rows if pooled else self._rows

        def drawn(row: int | None = None) -> tuple[BoxView, int | None]:
            label = None
            if self.balance and by_class and generator.random() < self.balance:
                label = int(generator.choice(list(by_class)))
                row = by_class[label][generator.integers(len(by_class[label]))]
            first = int(generator.integers(count) if row is None else row)
            side = max(1, round(self.image_size * generator.uniform(*self.scales)))
            view = first_readable(lambda n: self._view(n, side, pooled), first, count, skipped)
            return self._turned(view, generator), label

        def part(size: geometry.Size, view: BoxView, label: int | None) -> BoxView:
            view = view if view.size == size else view.cropped(size, label, generator)
            return view.showing(changes.recoloured(view.picture, generator))

        view, label = drawn(None if self.pseudo_labels else index % count)
        height, width = size = (self.crop_side, self.crop_side) if self.crop_side else view.size
        if generator.random() >= changes.mix or min(size) < 4:
            return part(size, view, label)
        y, x = (generator.uniform(0.3, 0.7, 2) * size).astype(int).tolist()
        parts = [((0, 0), part((y, x), view, label))]
        for top, left in ((0, x), (y, 0), (y, x)):
            room = (height - y if top else y, width - x if left else x)
            parts.append(((top, left), part(room, *drawn())))
        return mosaic(size, parts, self._padding)

    def _turned(self, view: BoxView, generator: np.random.Generator) -> BoxView:
        turns = 0.5 * self.augmentation.turns
        chances = (self.augmentation.flip, max(self.vertical_flip, turns), turns)
        mirrored, upside_down, transposed = generator.random(3) < chances
        for axis in np.flatnonzero([upside_down, mirrored]).tolist():
            view = view.flipped(axis)
        return view.transposed() if transposed else view

    def _view(self, row: int, side: int, pooled: bool) -> BoxView:
        """A whole image with its boxes, resized so that its longer side is `side`."""
        if pooled:
            found, (picture, shape) = self._found[row], self._picture(self.pseudo_labels[row][0])
            size, wanted = (int(shape[1]), int(shape[0])), np.ones(len(found), bool)
            corners, labels, outlines = found.boxes, found.labels, found.masks
            weights = found.scores
        else:
            image = self.boxes.images[row]
            size, wanted = image.size, ~image.crowd if self.difficult else image.counted
            corners, labels, outlines = image.boxes, image.labels, image.masks
            weights = np.ones(len(labels))
            if self.crop_side:
                picture, _ = self._picture(row, own=True)
            else:
                picture = self.images.load(row, math.ceil(side * min(size) / max(*size, 1)) or None)
        width, height = fitted = geometry.fitted_size(size, side)
        boxes = (corners * np.tile(np.divide(fitted, size), 2)).clip(0, fitted * 2)
        rows = np.flatnonzero(wanted & (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1)).tolist()
        masks = None
        if self.masks:
            planes = [_mask(outlines[n], corners[n], size, fitted) for n in rows if outlines]
            masks = np.array(planes, np.uint8).reshape(-1, height, width)
        boxes, weights = (each[rows].astype(np.float32) for each in (boxes, weights))
        picture = geometry.resize(picture, (height, width), _AVERAGE_BELOW if self.crop_side else 1)
        return BoxView(picture, boxes, labels[rows], weights, masks)

    def _picture(self, row: int, own: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """An image of the pool, or an annotated one, as large as views need it, and its shape."""
        images: Any = self.images if own else self.pool

        def read() -> tuple[np.ndarray, np.ndarray]:
            picture = images.load(row)
            factor = min(1, self.image_size * self.scales[1] / max(shape := picture.shape[:2]))
            smaller = geometry.resize(picture, geometry.scaled(shape, factor), _AVERAGE_BELOW)
            return smaller, np.array(shape)

        return self._kept.get((own, row), read)


def _rows_by_class(labels: Sequence[np.ndarray]) -> dict[int, list[int]]:
    """For each class that occurs among the images' `labels`, the images that have it."""
    rows: dict[int, list[int]] = {}
    for row, own in enumerate(labels):
        for label in np.unique(own).tolist():
            rows.setdefault(label, []).append(row)
    return rows


def _mask(shape: Any, box: np.ndarray, before: geometry.Size, size: geometry.Size) -> np.ndarray:
    """An object's mask in an image that is resized from `before` to `size`, (width, height)."""
    scale = np.divide(size, before)
    if isinstance(shape, dict):
        plane = np.ascontiguousarray(shapes.decode(shape))[..., None] * 255
        return geometry.resize(plane, size[::-1])[..., 0] > 127
    rings = shape and [(ring.reshape(-1, 2) * scale).ravel() for ring in shape]
    return shapes.decode(shapes.to_rle(rings, box * np.tile(scale, 2), size))
