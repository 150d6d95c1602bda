"""The device pipeline: workers only crop, and the training device changes colours and blurs.

Both halves use the fast pipeline's parameters, so a sample's views differ from that pipeline's
only by the rounding of the crop. Every sample takes every step, with neutral amounts where its
own view has none, so nothing waits for the device.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.data.views import draws
from selfsup.data.views.view import View
from selfsup.storage.pixel_format import PixelFormat

Plan = dict[str, Tensor]  # for one view of a batch, the parameters of the steps after the crop

_HUE_SLOT = 3  # of the 7 slots in which colour operations run


def make_plan(view: View, rows: np.ndarray, pixels: PixelFormat) -> Plan:
    """Small float32 tensors, a row for each sample. Steps that the view never takes are absent."""
    plan, colour, channels = {}, pixels.is_colour, pixels.channels
    if view.jitter_prob:
        plan.update(_jitter_plan(rows, colour, channels))
    if colour and view.gray_prob:
        plan["gray"] = rows[:, draws.GRAY]
    elif not colour and view.dropout:
        plan["kept"] = 1 - rows[:, -channels:]
    if view.blur_prob:
        reach = min(math.ceil(3 * view.blur_sigma[1]), view.side - 1)
        sigma, offsets = rows[:, [draws.SIGMA]].astype(float), np.abs(np.arange(-reach, reach + 1))
        weights = np.exp(-0.5 * (offsets / np.maximum(sigma, 1e-9)) ** 2)
        weights *= offsets <= np.ceil(3 * sigma)
        plan["blur"] = weights / weights.sum(1, keepdims=True)
    if view.solarize_prob:
        plan["threshold"] = np.where(rows[:, draws.SOLARIZE], 0.5, 2)
    return {name: torch.from_numpy(np.array(values, np.float32)) for name, values in plan.items()}


def _jitter_plan(rows: np.ndarray, colour: bool, channels: int) -> dict[str, np.ndarray]:
    """Brightness, contrast and saturation as `factor * image + rests * (mean, gray)` in each slot.

    Hue is the slowest step, so it runs once for the whole batch. Each sample's other operations
    are shifted into the slots before and after it.
    """
    order = rows[:, draws.ORDER : draws.COLUMNS].astype(int)
    samples, is_hue = np.arange(len(rows))[:, None], order == draws.HUE
    amounts = rows[samples, draws.AMOUNTS + order]
    factors = np.where(order == draws.SKIP, 1, amounts)[..., None].repeat(channels, 2)
    rests = (1 - amounts)[..., None] * (order[..., None] == (draws.CONTRAST, draws.SATURATION))
    if not colour:
        gains = rows[:, None, draws.COLUMNS : draws.COLUMNS + channels]
        factors = np.where((order == draws.SATURATION)[..., None], gains, factors)
        return {"factors": factors, "rests": rests * (1, 0)}
    hue_at = np.where(is_hue.any(1), is_hue.argmax(1), (order == draws.SKIP).argmax(1))
    slots = np.arange(4) + _HUE_SLOT - hue_at[:, None]
    plan = {"factors": np.ones((len(rows), 7, 3)), "rests": np.zeros((len(rows), 7, 2))}
    plan["factors"][samples, slots], plan["rests"][samples, slots] = factors, rests
    return {**plan, "hue": (amounts * is_hue).sum(1)}


@torch.no_grad()
def finish(levels: Tensor, plan: Plan, pixels: PixelFormat) -> Tensor:
    """Run the plan's steps on (N, C, H, W) crops."""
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
    if "blur" in plan:
        images = _blur(images, steps["blur"])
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


def _blur(images: Tensor, weights: Tensor) -> Tensor:
    """Adds shifted copies, because a convolution on a GPU may round to TF32's 10 bits."""
    reach, side = weights.shape[1] // 2, images.shape[2]
    images = F.pad(images, [reach] * 4, "reflect")
    for axis in (3, 2):
        total = images.narrow(axis, 0, side) * weights[:, :1]
        for tap in range(1, 2 * reach + 1):
            total.addcmul_(images.narrow(axis, tap, side), weights[:, tap, None])
        images = total
    return images
