"""The training set of every pretraining method and of the linear protocol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.training import load_training_images
from selfsup.data.dataset import LABELS
from selfsup.data.formats import with_format
from selfsup.data.images import ImageSet
from selfsup.data.opening import images_to_learn, open_splits, resolve_settings
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import cached
from selfsup.data.views.maker import PendingViews, ViewMaker
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS

# Images are decoded a few at a time, so that they are still in the CPU's cache when their views
# are made, and so that a batch of large photographs is never in memory at once.
_PIXELS_AT_ONCE = 1_000_000
_MAPPED_AT_ONCE = 16
_SMALL_SIDE, _LARGE_SIDE = 128, 512


def _is_view(config: Any) -> bool:
    return isinstance(config, Mapping) and config.get("type", "View") == "View"


@DATASETS.register_module()
class ViewDataset(BatchSet):
    """Batches whose `inputs` hold one (N, C, H, W) channels-last tensor of levels for each view.

    Args:
        data: Where the images are.
        views: `View` configs, registered transforms of one image, or lists of mmcv steps.
            Default: SimCLR's two.
        pipeline: 'fast'; 'device' to change colours and blur on the training device; 'reference'
            for torchvision's own transforms; or a whole mmcv pipeline, in place of `views`.
        labelled: Train on the labelled images, and give their `labels`.
        progressive: Start with smaller views: the arguments of `Progressive`, or its `start`.
        min_side: The shorter side down to which images may be shrunk when decoded or cached.
            None: only as far as even the smallest crop loses no detail.
        indexed: Also give `indices`, the index of each image, or of its replacement if unreadable.
    """

    def __init__(
        self,
        *,
        data: DataSettings,
        views: Sequence[Any] | None = None,
        pipeline: str | Sequence[Any] = "fast",
        labelled: bool = False,
        progressive: Mapping[str, Any] | float | None = None,
        min_side: int | None = None,
        indexed: bool = False,
    ) -> None:
        if min_side is not None and not is_number(min_side, 1, whole=True):
            raise SelfsupError(f"min_side must be a number of pixels or None, not {min_side!r}.")
        data = resolve_settings(data)
        self.labelled, self.indexed = labelled, indexed
        assert data.image_size is not None
        images = self.open(data)
        images = images.in_format(with_format(data, images).pixels)
        if self.trains_a_head and data.crop_ratio is None and isinstance(views, list | tuple):
            views = [{"stretch": True, **view} if _is_view(view) else view for view in views]
        self.maker = ViewMaker(views, data.image_size, pipeline, progressive, images.pixels)
        self.min_side = min_side or self.maker.source_side()
        self.images = cached(images, self.min_side, data)
        side, decodes = images.typical_side(), self.images is images
        # A JPEG decodes faster at a half, a quarter or an eighth of its size. For large images
        # it pays to read each header first and see how far that image's own crops allow this.
        large = side >= max(_LARGE_SIDE, 2 * self.maker.largest_side())
        self._scales_each = decodes and large and images.pixels.is_rgb
        if not decodes:
            side = min(side, self.min_side or side)
        self._stacks = side <= _SMALL_SIDE  # larger images are faster one by one than copied
        self._at_once = 1 if self._scales_each else max(1, _PIXELS_AT_ONCE // side**2)
        if getattr(self.images, "shard", None) is not None:  # nothing is decoded
            self._at_once = max(self._at_once, _MAPPED_AT_ONCE)

    @property
    def trains_a_head(self) -> bool:
        """If so, views are stretched as whole images will be, and reach an oblong one's ends."""
        return self.labelled

    def open(self, data: DataSettings) -> ImageSet:
        """The images that are trained on."""
        if not self.labelled:
            splits = open_splits(data)
            self.seen = splits.record()
            return splits.train
        images, self.seen = images_to_learn(data, LABELS)
        return images

    def __len__(self) -> int:
        return len(self.images)

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        views = self.maker.begin(indices, moment)
        used: list[Any] = []
        skipped: list[Any] = []
        for start in range(0, len(indices), self._at_once):
            part = indices[start : start + self._at_once]
            side = self._side_for(part[0], views) if self._scales_each else self.min_side
            images, loaded, unreadable = load_training_images(self.images, part, side, self._stacks)
            views.add(images)
            used.append(loaded)
            skipped.extend(unreadable)
        batch: dict[str, Any] = {"inputs": views.tensors()}
        if self.maker.pipeline == "device":
            batch["plans"] = views.plans()
        if self.labelled:
            assert self.images.labels is not None
            batch["labels"] = torch.from_numpy(self.images.labels[np.concatenate(used)])
        if self.indexed:
            batch["indices"] = torch.from_numpy(np.concatenate(used))
        if skipped:
            batch["skipped"] = skipped
        return batch

    def finish(self, batch: dict[str, Any]) -> dict[str, Any]:
        if "plans" not in batch:
            return batch
        rest = {key: value for key, value in batch.items() if key != "plans"}
        return {**rest, "inputs": self.maker.finish(batch["inputs"], batch["plans"])}

    def _side_for(self, index: int, views: PendingViews) -> int | None:
        try:
            side = views.next_side(*self.images.size(index))
        except UnreadableImage:  # loading it will report it
            return self.min_side
        return min(side, self.min_side or side)

    def model_arguments(self) -> dict[str, Any]:
        if not self.labelled or self.images.labels is None:
            return {}
        return {"classes": list(self.images.classes), "multi_label": self.images.labels.ndim == 2}
