"""The fast pipeline: passes decoded images and their random parameters to the compiled kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from selfsup.data.views import draws
from selfsup.data.views.view import View
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, PixelFormat

_SPARE = 48  # how many levels the kernel's vectors may reach past the last pixel
_CACHE_LINE, _HUGE_PAGE = 64, 2**21


def prepare(top: int = 255) -> Callable[..., int]:
    """Compile the kernel, or load it. Called before workers start, so that they inherit it."""
    from selfsup.data.views import kernel  # numba is slow to import

    return kernel.compiled(top)


def _empty_levels(length: int, pixels: PixelFormat) -> Tensor:
    if torch.utils.data.get_worker_info() is None:
        # numpy asks for huge pages. Aligning a new batch to them avoids most of its page faults.
        spare = _HUGE_PAGE if length >= _HUGE_PAGE else 0
        levels = np.empty(length + 2 * spare, pixels.level_type)
        start = spare and -levels.ctypes.data % spare // levels.itemsize
        return torch.from_numpy(levels[start : start + length])
    # In a worker, allocate in shared memory as torch's collation does, which saves a copy.
    empty = torch.from_numpy(np.empty(0, pixels.level_type))
    return torch.empty_like(empty).set_(torch.UntypedStorage._new_shared(length * empty.itemsize))


class FastViews:
    """Makes one batch of views. With `crop_only`, it leaves colours and blur to the device."""

    def __init__(
        self, views: Sequence[View], keys: np.ndarray, pixels: PixelFormat, crop_only: bool
    ) -> None:
        self._views, self._count, self._done = views, keys.shape[1], 0
        self._channels, self._crop_only = pixels.channels, crop_only
        self.draws = draws.Draws(views, keys, 0 if pixels.is_colour else pixels.channels)
        self._renderer = Renderer(pixels)
        lengths = (self._count * pixels.channels * view.side**2 + _SPARE for view in views)
        self._levels = [_empty_levels(length, pixels) for length in lengths]
        self._arrays = [flat.numpy() for flat in self._levels]

    def next_side(self, width: int, height: int) -> int:
        """The shortest side at which no crop of the next image has fewer pixels than its view."""
        sample = slice(self._done, self._done + 1)
        rows = self.draws.rows(sample, np.array([height]), np.array([width]))
        crops = rows[:, 0, [draws.HEIGHT, draws.WIDTH]].min(axis=1)
        share = max(view.side / crop for view, crop in zip(self._views, crops.tolist()))
        return math.ceil(min(width, height) * share)

    def add(self, images: Sequence[np.ndarray] | np.ndarray) -> None:
        if isinstance(images, np.ndarray):
            groups = [images]
            sizes = np.tile(images.shape[1:3], (len(images), 1))
        else:
            groups = [image[None] for image in images]
            sizes = np.array([image.shape[:2] for image in images])
        rows = self.draws.rows(slice(self._done, self._done + len(images)), *sizes.T)
        if self._crop_only:
            rows = rows.copy()
            rows[..., draws.GRAY : draws.AMOUNTS] = rows[..., draws.COLUMNS :] = 0
            rows[..., draws.ORDER : draws.COLUMNS] = draws.SKIP
        start = 0
        for group in groups:
            for view, own_rows, out in zip(self._views, rows, self._arrays):
                target = out[(self._done + start) * self._channels * view.side**2 :]
                self._renderer.draw(group, own_rows[start : start + len(group)], view, target)
            start += len(group)
        self._done += start

    def tensors(self) -> list[Tensor]:
        """One (N, C, H, W) channels-last tensor of levels for each view."""
        return [
            flat[:-_SPARE].view(self._count, view.side, view.side, -1).permute(0, 3, 1, 2)
            for view, flat in zip(self._views, self._levels)
        ]


class Renderer:
    """Calls the kernel with buffers that are large enough. It is not thread-safe."""

    def __init__(self, pixels: PixelFormat = RGB) -> None:
        from selfsup.data.views import kernel

        self._kernel, self._channels = kernel, pixels.channels
        self._routine = kernel.compiled(pixels.top)
        self._scratch = np.empty(0, np.float32)
        self._corner = np.empty(0, pixels.level_type)

    def draw(self, images: np.ndarray, rows: np.ndarray, view: View, out: np.ndarray) -> None:
        """Write a view of each of the (n, H, W, C) images to the flat `out`."""
        kind = self._corner.dtype
        if images.shape[3:] != (self._channels,) or images.dtype != kind or not images.size:
            raise SelfsupError(
                f"Images must be (height, width, {self._channels}) arrays of {kind}, but the data "
                f"source gave {images.shape[1:]} of {images.dtype}."
            )
        _, height, width, channels = images.shape
        size = view.side
        pitch = self._kernel.table_pitch(max(height, width), size, view.blur_sigma[1])
        floats = self._kernel.scratch_size(width, size, channels, pitch)
        if len(self._scratch) < floats:
            # Zeros, because unused lanes are computed too, and denormal numbers are slow.
            scratch = np.zeros(floats + _CACHE_LINE, np.float32)
            self._scratch = scratch[-scratch.ctypes.data % _CACHE_LINE // scratch.itemsize :]
        if len(self._corner) < height * width * channels + _SPARE:
            self._corner = np.empty(height * width * channels + _SPARE, kind)
        cubic = view.interpolation == "bicubic"
        pixels = np.ascontiguousarray(images)
        self._routine(pixels, rows, out, size, cubic, self._scratch, pitch, self._corner)
