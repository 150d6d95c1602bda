"""The device pipeline: workers only crop, and the training device changes colours and blurs.

Both halves use the fast pipeline's parameters, so a sample's views differ from that pipeline's
only by the rounding of the crop. Every sample takes every step, with neutral amounts where its
own view has none, so nothing waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.data.views import draws
from selfsup.data.views.fast import FastViews
from selfsup.data.views.view import View
from selfsup.storage.pixel_format import PixelFormat

Plan = dict[str, Tensor]

_HUE_SLOT = 3


class Crops(FastViews):
    """A batch that is cropped, flipped and turned. `plans` says what is left to do."""

    def __init__(self, views: Sequence[View], keys: np.ndarray, pixels: PixelFormat) -> None:
        super().__init__(views, keys, pixels)
        self._colour = pixels.is_colour

    def _rows(self, samples: slice, sizes: np.ndarray) -> np.ndarray:
        rows = super()._rows(samples, sizes).copy()
        rows[..., draws.GRAY : draws.AMOUNTS] = rows[..., draws.COLUMNS :] = 0
        rows[..., draws.ORDER : draws.COLUMNS] = draws.SKIP
        return rows

    def plans(self) -> list[Plan]:
        pairs = zip(self._views, self._draws.parameters)
        return [_plan(view, rows, self._colour, self._channels) for view, rows in pairs]


def _plan(view: View, rows: np.ndarray, colour: bool, channels: int) -> Plan:
    """Small float32 tensors, a row for each sample. Steps that the view never takes are absent."""
    plan = {}
    if view.jitter_prob:
        plan.update(_jitter_plan(rows, colour, channels))
    if colour and view.gray_prob:
        plan["gray"] = rows[:, draws.GRAY]
    elif not colour and view.dropout:
        plan["kept"] = 1 - rows[:, -channels:]
    if view.blur_prob:
        reach = min(math.ceil(3 * view.blur_sigma[1]), view.side - 1)
        sigma, offsets = rows[:, [draws.SIGMA]].astype(float), np.abs(np.arange(-reach, reach + 1))
        bell = np.exp(-0.5 * (offsets / np.maximum(sigma, 1e-9)) ** 2)
        bell *= offsets <= np.ceil(3 * sigma)
        plan["bell"] = bell / bell.sum(1, keepdims=True)
    if view.solarize_prob:
        plan["threshold"] = np.where(rows[:, draws.SOLARIZE], 0.5, 2)
    return {name: torch.from_numpy(np.array(values, np.float32)) for name, values in plan.items()}


def _jitter_plan(rows: np.ndarray, colour: bool, channels: int) -> dict[str, np.ndarray]:
    """Hue costs the most, so all samples turn it at once, with up to three blends on each side."""
    order = rows[:, draws.ORDER : draws.COLUMNS].astype(int)
    samples, is_hue = np.arange(len(rows))[:, None], order == draws.HUE
    amounts = rows[samples, draws.AMOUNTS + order]
    factors = np.where(order == draws.SKIP, 1, amounts)[..., None].repeat(channels, 2)
    rests = (1 - amounts)[..., None] * (order[..., None] == (draws.CONTRAST, draws.SATURATION))
    if not colour:
        gains = rows[:, None, draws.COLUMNS : draws.COLUMNS + channels]
        factors = np.where((order == draws.SATURATION)[..., None], gains, factors)
        return {"factors": factors, "rests": rests * (1, 0)}
    turn = np.where(is_hue.any(1), is_hue.argmax(1), (order == draws.SKIP).argmax(1))
    slots = np.arange(4) + _HUE_SLOT - turn[:, None]
    plan = {"factors": np.ones((len(rows), 7, 3)), "rests": np.zeros((len(rows), 7, 2))}
    plan["factors"][samples, slots], plan["rests"][samples, slots] = factors, rests
    return {**plan, "hue": (amounts * is_hue).sum(1)}


@torch.no_grad()
def finish(levels: Tensor, plan: Plan, pixels: PixelFormat) -> Tensor:
    """The views that (N, C, H, W) crops become, as levels."""
    steps = {name: values[..., None, None] for name, values in plan.items()}
    images = levels.float().div_(pixels.top)
    for slot in range(plan["factors"].shape[1] if "factors" in plan else 0):
        if "hue" in plan and slot == _HUE_SLOT:
            images = _turn_hue(images, steps["hue"][:, None])
            continue
        base = _gray(images) if pixels.is_colour else images
        contrast, saturation = steps["rests"][:, slot].split(1, dim=1)
        level = contrast * base.mean((2, 3), keepdim=True) + saturation * base
        images = torch.addcmul(level, images, steps["factors"][:, slot]).clamp_(0, 1)
    if "gray" in plan:
        images = torch.lerp(images, _gray(images), steps["gray"][:, None])
    if "kept" in plan:
        images = images * steps["kept"]
    if "bell" in plan:
        images = _blur(images, steps["bell"])
    if "threshold" in plan:
        images = torch.where(images < steps["threshold"][:, None], images, 1 - images)
    rounded = images.clamp_(0, 1).mul_(pixels.top).round_()
    return rounded.to(levels.dtype, memory_format=torch.channels_last)


def _gray(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    high = images.amax(1, keepdim=True)
    chroma = high - images.amin(1, keepdim=True)
    hue = torch.where(green == high, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(red == high, green - blue, hue) / chroma.clamp_min(1e-12) + 6 * turns
    phases = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1) % 6
    return high - chroma * torch.minimum(phases, 4 - phases).clamp_(0, 1)


def _blur(images: Tensor, bell: Tensor) -> Tensor:
    """Sums of shifted copies: a convolution on a GPU may round to TF32's 10 bits."""
    reach, side = bell.shape[1] // 2, images.shape[2]
    images = F.pad(images, [reach] * 4, "reflect")
    for axis in (3, 2):
        total = images.narrow(axis, 0, side) * bell[:, :1]
        for tap in range(1, 2 * reach + 1):
            total.addcmul_(images.narrow(axis, tap, side), bell[:, tap, None])
        images = total
    return images
