"""A backbone's patch features: scored against masks or boxes, and shown as colours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.data import geometry
from selfsup.data.batches.pictures import Pictures
from selfsup.data.dataset import MASKS
from selfsup.data.geometry import Windows, round_up
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import Measured
from selfsup.evaluation.overlap import count_pixels
from selfsup.evaluation.patch_knn import PatchKNN, draw_patches, patch_pixels
from selfsup.models.fuse import for_inference
from selfsup.models.model import Model
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.tasks.collect import collect
from selfsup.tasks.passes import Pass
from selfsup.tasks.segmentation.pipeline import likeliest
from selfsup.tasks.segmentation.scores import overlaps_of
from selfsup.tasks.segmentation.segmenter import chosen_levels
from selfsup.tasks.sheets import contact_sheet

_SHOWN_SIZE = 256


class Patches(NamedTuple):
    """One picture's `features` (rows * columns, D) on the CPU. `seen` is its size as resized."""

    features: Tensor
    grid: geometry.Size
    stride: int
    seen: geometry.Size

    def upsample(self, values: Tensor) -> np.ndarray:
        """Upsample `values` (patches, C) to planes (C, *seen)."""
        planes = values.T.reshape(1, -1, *self.grid)
        planes = F.interpolate(planes, scale_factor=self.stride, mode="bilinear")
        return planes[0, :, : self.seen[0], : self.seen[1]].numpy()


class PatchEncoder:
    """Pictures to patches. Each level is normalised, so that all weigh the same in a cosine."""

    def __init__(self, model: Model, image_size: int, levels: Sequence[int] | None = None) -> None:
        self._model, self._backbone = model, for_inference(model.result)
        strides = self._backbone.strides
        self._levels = chosen_levels(strides, levels)[-2 if levels is None else 0 :]
        self._image_size, self._stride = image_size, strides[self._levels[0]]

    @torch.no_grad()
    def __call__(self, picture: np.ndarray) -> Patches:
        size = picture.shape[0], picture.shape[1]
        seen = geometry.scaled(size, geometry.factor(geometry.FIT, size, self._image_size))
        height, width = (round_up(side, max(self._backbone.strides)) for side in seen)
        padded = geometry.pad_by_mirroring(geometry.resize_sharply(picture, seen), (height, width))
        images = torch.from_numpy(padded.copy())[None].permute(0, 3, 1, 2)
        maps = self._backbone.feature_maps(self._model.normalize(images.to(device_of(self._model))))
        whole = height // self._stride, width // self._stride
        parts = [F.interpolate(maps[n].float(), whole, mode="bilinear") for n in self._levels]
        rows, columns = (-(-side // self._stride) for side in seen)
        joined = torch.cat([F.normalize(part) for part in parts], 1)[0, :, :rows, :columns]
        return Patches(joined.flatten(1).T.cpu(), (rows, columns), self._stride, seen)


class PatchPass(Pass):
    """The training split's patches are the bank, and the validation split's are the queries."""

    evaluator = "PatchKNN"

    def __init__(self, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any) -> None:
        super().__init__(evaluators, data, **options)
        if len(self.evaluators) > 1 or not isinstance(self.evaluators[0], PatchKNN):
            raise SelfsupError("Give each PatchKNN a ValidateHook of its own, with its own name.")
        self.knn = self.evaluators[0]
        with ranks.together():
            bank, queries = self.bank_and_queries(MASKS)
            classes = tuple(dict.fromkeys(bank.classes + queries.classes))
            bank = self.sample(bank, min(self.knn.max_images, self.knn.bank_size))
            self.bank, self.queries = (
                images.with_targets(images.masks.in_classes(classes))
                for images in (bank, self.sample(queries, self.knn.max_images))
            )

    def check(self, model: Any) -> None:
        if not isinstance(model, Model):
            raise SelfsupError(
                "PatchKNN needs a backbone's feature maps, which an ONNX model or another "
                "library's does not give. Pass the weights themselves."
            )
        chosen_levels(model.result.strides, self.knn.levels)

    def run(self, model: Any) -> dict[str, float]:
        self.check(model)
        device = str(device_of(model))
        drawn = self._visit(model, self.bank, self._bank_part, lenient=True)
        bank, shares = ranks.from_first(lambda: self._joined(drawn))

        def count(found: list[Patches], masks: list[np.ndarray], _: int) -> np.ndarray | None:
            queries = torch.cat([patches.features for patches in found])
            votes = self.knn.vote(queries, bank, shares, device)
            if votes.isnan().any():
                return None
            counts = [
                count_pixels(mask, likeliest(patches.upsample(own), mask.shape), shares.shape[1])
                for patches, own, mask in zip(found, votes.chunk(len(found)), masks)
            ]
            return np.sum(counts, 0)

        counts = self._visit(model, self.queries, count, self.data.skip_unreadable_val)
        with ranks.together():
            if counts is None:
                return Measured()
            failed = any(own is None for own in counts)
            return self.knn(None if failed else overlaps_of(counts, self.queries))

    def _visit(
        self, model: Model, images: ImageSet, function: Callable[..., Any], lenient: bool
    ) -> Any:
        """`function(patches, masks, index)` for the views of each image, on the first process."""
        encode = PatchEncoder(model, self.knn.image_size, self.knn.levels)
        most = max(1, self.knn.max_images // len(images))

        def one(picture: np.ndarray, mask: np.ndarray, index: int) -> Any:
            # Without data.tile, the one view is the whole image.
            side = self.data.tile
            views = [view for view, _ in Windows((side, side) if side else None, 0).cut(mask.shape)]
            order = np.random.default_rng([self.data.split_seed, index]).permutation(len(views))
            views = [views[number] for number in order[:most]]
            return function([encode(picture[v]) for v in views], [mask[v] for v in views], index)

        pictures = Pictures(images.in_format(model.preprocessing.pixels), lenient)
        return collect(
            pictures,
            lambda batch: list(map(one, batch["inputs"], batch["labels"], batch["index"])),
            device=device_of(model),
            batch_size=pictures.fitting_batch(8),
            workers=self.workers,
        )

    def _bank_part(
        self, found: list[Patches], masks: list[np.ndarray], index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """An image's part of the bank: features, and each class's share of their pixels."""
        _, grid, stride, seen = found[0]
        height, width = (stride * a / b for a, b in zip(masks[0].shape, seen))
        classes = len(self.bank.classes)
        pixels = np.concatenate([patch_pixels(m, grid, (height, width), classes) for m in masks])
        generator = np.random.default_rng([self.data.split_seed, index])
        rows = draw_patches(pixels, self.knn.bank_size // len(self.bank), generator)
        features = torch.cat([patches.features for patches in found]).numpy()
        return features[rows], pixels[rows] / pixels[rows].sum(1, keepdims=True)

    def _joined(self, drawn: list[tuple[np.ndarray, ...]]) -> tuple[Tensor, ...]:
        if not any(len(features) for features, _ in drawn):
            raise SelfsupError(
                f"{self.bank.masks.name} has no labelled pixel. Try `selfsup check`."
            )
        return tuple(torch.from_numpy(np.concatenate(column)).float() for column in zip(*drawn))


def patch_colours(
    model: Model, pictures: Sequence[np.ndarray], image_size: int = _SHOWN_SIZE
) -> list[np.ndarray]:
    """The first three principal components of all the pictures' patches, as RGB pictures."""
    found = list(map(PatchEncoder(model, image_size), pictures))
    features = torch.cat([patches.features for patches in found])
    if not features.isfinite().all():
        raise SelfsupError("some patch features are NaN or infinite.")
    features -= features.mean(0)
    values = features @ torch.linalg.svd(features, full_matrices=False).Vh[:3].T
    # A component's sign is arbitrary. Fixing its skew keeps colours alike before and after.
    values = F.pad(values * values.pow(3).sum(0).sign(), (0, 3 - values.shape[1]))
    low, high = values.quantile(torch.tensor([0.02, 0.98]), 0)
    colours = 255 * ((values - low) / (high - low).clamp_min(1e-12)).clamp(0, 1)
    parts = colours.split([len(patches.features) for patches in found])
    return [p.upsample(own).transpose(1, 2, 0).astype(np.uint8) for p, own in zip(found, parts)]


def patch_strips(models: Sequence[Model], images: ImageSet, count: int = 4) -> list[np.ndarray]:
    """For each of a few images, a strip: the picture, and then each model's `patch_colours`."""
    pixels = models[0].preprocessing.pixels
    chosen = np.random.default_rng(0).permutation(len(images))[:count]
    pictures = [images.in_format(pixels).load(index, _SHOWN_SIZE) for index in chosen.tolist()]
    columns = [patch_colours(model, pictures, _SHOWN_SIZE) for model in models]
    return [contact_sheet([row], 192) for row in zip(map(pixels.picture, pictures), *columns)]
