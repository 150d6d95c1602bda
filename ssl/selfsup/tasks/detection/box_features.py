"""Backbone features pooled inside the labelled boxes of a detection set."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from selfsup.data.batches.pictures import verify
from selfsup.data.dataset import BOXES
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator, Features
from selfsup.evaluation.outcomes import Measured
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.tasks.collect import collect
from selfsup.tasks.detection.predictor import ResizedPictures
from selfsup.tasks.passes import Pass


class BoxPass(Pass):
    """The training split's boxes are the bank, and the validation split's are the queries."""

    evaluator = "BoxKNN"

    def __init__(self, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any) -> None:
        super().__init__(evaluators, data, **options)
        self.bank, self.queries = self.bank_and_queries(BOXES)
        self.classes = tuple(dict.fromkeys(self.bank.classes + self.queries.classes))
        for images in (self.bank, self.queries):
            images.boxes.require_boxes("pool features in")
            verify(images, data.skip_unreadable_val)

    def run(self, model: Any) -> dict[str, float]:
        scores = Measured()
        passes: dict[tuple[int, ...], Features | None] = {}
        for evaluator in self.evaluators:
            defaults = (("image_size", 320), ("level", -1), ("max_images", 5000))
            options = tuple(getattr(evaluator, key, default) for key, default in defaults)
            if options not in passes:
                passes[options] = self.features(model, *options)
            with ranks.together():
                if (features := passes[options]) is not None:
                    scores |= evaluator(features)
        return scores

    def features(self, model: Any, image_size: int, level: int, max_images: int) -> Features | None:
        """One row for each box, on the first process."""
        if not hasattr(model, "backbone"):
            raise SelfsupError(
                "BoxKNN needs feature maps, and an ONNX model gives only pooled features. Pass "
                "the weights it was exported from."
            )
        count = len(model.backbone.strides)
        if not -count <= level < count:
            raise SelfsupError(f"level is {level}, but the backbone has {count} feature maps.")
        bank, queries = (
            self._pool(model, self.sample(_with_boxes(images), max_images), image_size, level)
            for images in (self.bank, self.queries)
        )
        if bank is None or queries is None:
            return None
        (asked, truth, pictures), (known, labels, _) = queries, bank
        device, groups = str(device_of(model)), pictures.numpy()
        return Features(
            asked, truth, known, labels, self.classes, device=device, query_groups=groups
        )

    def _pool(
        self, model: Any, images: ImageSet, image_size: int, level: int
    ) -> tuple[Tensor, ...] | None:
        """Each box's features, label and image number."""
        shared = np.array([self.classes.index(name) for name in images.classes])
        strides = model.backbone.strides

        def pool(resized: Tensor, index: int) -> tuple[np.ndarray, ...]:
            image, (height, width) = images.boxes.images[index], resized.shape[:2]
            picture = resized.permute(2, 0, 1).to(device_of(model))
            padding = (0, -width % max(strides), 0, -height % max(strides))
            maps = model.backbone.feature_maps(F.pad(model.normalize(picture[None]), padding))
            scale = np.tile(np.divide((width, height), image.size), 2)
            boxes = torch.from_numpy(image.boxes[image.counted] * scale).float().to(picture.device)
            rows = roi_align(maps[level].float(), [boxes], 1, 1 / strides[level], aligned=True)
            labels = shared[image.labels[image.counted]]
            return rows.flatten(1).cpu().numpy(), labels, np.full(len(labels), index)

        pictures = images.in_format(model.preprocessing.pixels)
        pooled = collect(
            ResizedPictures(pictures, self.data.skip_unreadable_val, image_size),
            lambda batch: list(map(pool, batch["inputs"], batch["index"])),
            device=device_of(model),
            batch_size=self.batch_size or 8,
            workers=self.workers,
        )
        if pooled is None:
            return None
        return tuple(torch.from_numpy(np.concatenate(column)) for column in zip(*pooled))


def _with_boxes(images: ImageSet) -> ImageSet:
    return images.subset(np.flatnonzero(images.boxes.has_objects()))
