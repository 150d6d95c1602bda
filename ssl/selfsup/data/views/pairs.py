"""Two augmented views of held-out images, for scores that compare them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.training import load_training_images
from selfsup.data.images import ImageSet
from selfsup.data.views.maker import ViewMaker

_IMAGES_AT_ONCE = 8


class ViewPairs(BatchSet):
    """SimCLR's two views with a fixed seed, so that scores compare across epochs and recipes."""

    def __init__(self, images: ImageSet, image_size: int) -> None:
        self._images, self._maker = images, ViewMaker(None, image_size, pixels=images.pixels)

    def __len__(self) -> int:
        return len(self._images)

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        # Unreadable files are replaced silently, because the pass without views reports them.
        views, side = self._maker.begin(indices, Moment()), self._maker.source_side()
        for start in range(0, len(indices), _IMAGES_AT_ONCE):
            part = indices[start : start + _IMAGES_AT_ONCE]
            views.add(load_training_images(self._images, part, side)[0])
        return {"inputs": views.tensors()}
