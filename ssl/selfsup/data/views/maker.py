"""Builds a config's list of views, and sends each to the pipeline that makes it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.data.batches.base import Moment
from selfsup.data.views import device
from selfsup.data.views.draws import view_keys
from selfsup.data.views.fast import FastViews, prepare
from selfsup.data.views.mmcv_pipelines import build_transform, is_pipeline, views_of
from selfsup.data.views.progressive import Progressive
from selfsup.data.views.reference import Transform, TransformedViews, reference_transform
from selfsup.data.views.view import View, is_number
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.pixel_format import RGB, PixelFormat

PIPELINES = ("fast", "device", "reference")


class ViewMaker:
    """Makes the views of decoded images. `views` has one entry for each view of an image."""

    def __init__(
        self,
        views: Sequence[Any] | None,
        image_size: int,
        pipeline: str | Sequence[Any] = "fast",
        progressive: Mapping[str, Any] | float | None = None,
        pixels: PixelFormat = RGB,
    ) -> None:
        if isinstance(pipeline, list | tuple):  # as mmcv's configs use the key
            views, pipeline = [pipeline], "fast"
        if not isinstance(pipeline, str) or pipeline not in PIPELINES:
            raise SelfsupError(
                f"Unknown pipeline '{pipeline}'. {suggest(str(pipeline), PIPELINES)}"
            )
        configs = [View(count=2)] if views is None else views
        if not isinstance(configs, list | tuple):
            raise SelfsupError(f"views must be a list such as [dict(type='View')], not {views!r}.")
        configs = [configs] if is_pipeline(configs) else configs
        self.views = [view for config in configs for view in _expand(config, image_size, pixels)]
        if not self.views:
            raise SelfsupError("views is empty. Give at least one, such as dict(type='View').")
        self.pipeline, self.pixels = pipeline, pixels
        self.progressive = Progressive.from_config(progressive)
        if pipeline != "reference" and any(isinstance(view, View) for view in self.views):
            prepare(pixels.top)

    def source_side(self) -> int | None:
        """The shorter side that images need. None: their full size, for a user's transform."""
        sides = [view.source_side() for view in self.views if isinstance(view, View)]
        return max(sides) if len(sides) == len(self.views) else None

    def largest_side(self) -> int:
        """The size of the largest `View`."""
        return max((view.side for view in self.views if isinstance(view, View)), default=0)

    def smallest_side(self) -> int:
        """The size of the smallest `View`, at the start of the run. 0 if there is none."""
        factor = self.progressive.factor(0.0)
        return min((v.shrink(factor).side for v in self.views if isinstance(v, View)), default=0)

    def begin(self, indices: Sequence[int] | np.ndarray, moment: Moment) -> PendingViews:
        """Start a batch of these samples."""
        factor = self.progressive.factor(moment.progress)
        views = [view.shrink(factor) if isinstance(view, View) else view for view in self.views]
        if self.pipeline == "reference":
            views = [
                reference_transform(v, self.pixels) if isinstance(v, View) else v for v in views
            ]
        keys = view_keys(moment.seed, moment.epoch, indices, len(views))
        return PendingViews(views, keys, self.pixels, crop_only=self.pipeline == "device")

    def finish(self, views: Sequence[Tensor], plans: Sequence[device.Plan]) -> list[Tensor]:
        """Run the device pipeline's remaining steps, on the tensors' device."""
        pairs = zip(views, plans)
        return [device.finish(view, plan, self.pixels) if plan else view for view, plan in pairs]


class PendingViews:
    """A batch that is being made. `add` takes its images in order, a few at a time."""

    def __init__(
        self, views: Sequence[Any], keys: np.ndarray, pixels: PixelFormat, crop_only: bool
    ) -> None:
        self._views, self._pixels, self._crop_only = views, pixels, crop_only
        is_view = np.array([isinstance(view, View) for view in views])
        compiled, others = (list(itertools.compress(views, own)) for own in (is_view, ~is_view))
        self._fast = FastViews(compiled, keys[is_view], pixels, crop_only) if compiled else None
        self._others = TransformedViews(others, keys[~is_view], pixels) if others else None

    def next_side(self, width: int, height: int) -> int:
        """The shorter side at which to decode the next image, given its full size."""
        if self._others or not self._fast:  # their crops are not known in advance
            return min(width, height)
        return self._fast.next_side(width, height)

    def add(self, images: Sequence[np.ndarray] | np.ndarray) -> None:
        for part in (self._fast, self._others):
            if part:
                part.add(images)

    def tensors(self) -> list[Tensor]:
        """One (N, C, H, W) channels-last tensor of levels for each view, in the config's order."""
        compiled, others = (part.tensors() if part else [] for part in (self._fast, self._others))
        return [(compiled if isinstance(view, View) else others).pop(0) for view in self._views]

    def plans(self) -> list[device.Plan]:
        """What `ViewMaker.finish` has left to do for each view."""
        if not (self._crop_only and self._fast):
            return [{} for _ in self._views]
        rows = iter(self._fast.draws.parameters)
        return [
            device.make_plan(view, next(rows), self._pixels) if isinstance(view, View) else {}
            for view in self._views
        ]


def _expand(config: Any, image_size: int, pixels: PixelFormat) -> list[View | Transform]:
    if isinstance(config, list | tuple):
        return [
            view for each in views_of(config, pixels) for view in _expand(each, image_size, pixels)
        ]
    count = 1
    if isinstance(config, Mapping):
        config = {"type": "View", **config}
        count = config.pop("count", 1)
        if not is_number(count, 0, whole=True):
            raise SelfsupError(f"A view's count must be a whole number, not {count!r}.")
    view = build_transform(config) if isinstance(config, Mapping | str) else config
    if isinstance(view, View):
        return [view.resolve(image_size)] * (count * view.count)
    if not callable(view):
        raise SelfsupError(f"A view must be a View or a transform of one image, not {view!r}.")
    return [view] * count
