"""Views made one image at a time: by torchvision's own transforms, or by a user's."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from selfsup.data.views.draws import dropped_bands
from selfsup.data.views.view import View
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, PixelFormat

Transform = Callable[[Any], Any]


class DictTransform:
    """A transform that takes and gives a dict with the pixels under `img`, as mmcv's do."""


def reference_steps(view: View, pixels: PixelFormat) -> dict[str, Transform]:
    """What `view` means, in torchvision's transforms of a PIL image or a float tensor."""
    from torchvision import transforms

    mode = transforms.InterpolationMode(view.interpolation)
    kernel = 2 * min(math.ceil(3 * view.blur_sigma[1]), view.side - 1) + 1
    blur = transforms.GaussianBlur(kernel, view.blur_sigma)
    turn = transforms.RandomChoice([transforms.RandomRotation((a, a)) for a in (0, 90, 180, 270)])
    jitter = transforms.ColorJitter(*view.jitter)
    gray = transforms.RandomGrayscale(view.gray_prob)
    solarize = transforms.RandomSolarize(128, view.solarize_prob)
    if not pixels.is_rgb:
        solarize = functools.partial(_solarize_bands, view.solarize_prob)
    if not pixels.is_colour:
        jitter = functools.partial(_jitter_bands, view)
        gray = transforms.RandomApply([_drop_bands], view.dropout)
    steps = {
        "stretch": view.stretch and transforms.Resize((view.source_side(),) * 2, mode),
        "crop": transforms.RandomResizedCrop(view.side, view.scale, view.ratio, mode),
        "clamp": None if pixels.is_rgb else functools.partial(torch.clamp, min=0, max=1),
        "flip": transforms.RandomHorizontalFlip(view.flip),
        "vertical_flip": transforms.RandomVerticalFlip(view.vertical_flip),
        "turn": view.quarter_turns and transforms.RandomApply([turn], view.quarter_turns),
        "rotate": view.rotate and transforms.RandomRotation(view.rotate),
        "jitter": transforms.RandomApply([jitter], view.jitter_prob),
        "gray": gray,
        "blur": transforms.RandomApply([blur], view.blur_prob),
        "solarize": solarize,
    }
    return {name: step for name, step in steps.items() if step}


def reference_transform(view: View, pixels: PixelFormat = RGB) -> Transform:
    from torchvision.transforms import Compose

    return Compose(list(reference_steps(view, pixels).values()))


def _jitter_bands(view: View, image: Tensor) -> Tensor:
    gain = view.gain if len(image) > 1 else 0
    for step in torch.randperm(3).tolist():
        strength, count = ((view.jitter[0], 1), (view.jitter[1], 1), (gain, len(image)))[step]
        factor = torch.empty(count, 1, 1).uniform_(max(0, 1 - strength), 1 + strength)
        centre = image.mean((1, 2), keepdim=True) if step == 1 else 0
        image = (centre + factor * (image - centre)).clamp(0, 1)
    return image


def _drop_bands(image: Tensor) -> Tensor:
    return image.index_fill(0, torch.randperm(len(image))[: dropped_bands(len(image))], 0)


def _solarize_bands(probability: float, image: Tensor) -> Tensor:
    """torchvision's RandomSolarize takes only 1 or 3 channels."""
    return image.where(image < 0.5, 1 - image) if torch.rand(1).item() < probability else image


class TransformedViews:
    """Makes one batch of views with Python transforms, which are seeded for each sample."""

    def __init__(
        self, transforms: Sequence[Transform], keys: np.ndarray, pixels: PixelFormat = RGB
    ) -> None:
        self._transforms, self._keys, self._pixels = transforms, iter(keys.T.tolist()), pixels
        self._views: list[list[np.ndarray]] = [[] for _ in transforms]

    def add(self, images: Sequence[np.ndarray] | np.ndarray) -> None:
        with _private_generators():
            for image, keys in zip(images, self._keys):
                for transform, key, made in zip(self._transforms, keys, self._views):
                    random.seed(key)
                    np.random.seed([key % 2**32, key >> 32])
                    torch.default_generator.manual_seed(key)
                    made.append(transformed(transform, image, self._pixels))

    def tensors(self) -> list[Tensor]:
        """One (N, C, H, W) channels-last tensor of levels for each view."""
        for transform, made in zip(self._transforms, self._views):
            sizes = sorted({view.shape[:2] for view in made})
            if len(sizes) > 1:
                raise SelfsupError(
                    f"The view {_name(transform)} gave images of sizes {sizes[0]} and {sizes[1]}. "
                    "End it with a resize or a crop to one size."
                )
        return [torch.from_numpy(np.stack(made)).permute(0, 3, 1, 2) for made in self._views]


@contextmanager
def _private_generators() -> Iterator[None]:
    """Restore the global generators afterwards: without workers, the training loop uses them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def transformed(transform: Transform, image: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """Apply a transform of PIL images, tensors or mmcv's dicts to (H, W, C) levels."""
    return _as_levels(_apply(transform, image, pixels), transform, pixels)


def _apply(transform: Transform, image: np.ndarray, pixels: PixelFormat) -> Any:
    # Recognised by name, since importing mmcv takes long and needs libGL.
    kinds = type(transform).__mro__
    if DictTransform in kinds or any(kind.__module__.startswith("mmcv.") for kind in kinds):
        shape = image.shape[:2]
        results = transform({"img": image.copy(), "img_shape": shape, "ori_shape": shape})
        return results and results["img"]
    if pixels.is_rgb:
        return transform(Image.fromarray(image))
    view = transform(torch.from_numpy(image.astype(np.float32) / pixels.top).permute(2, 0, 1))
    if isinstance(view, Tensor) and view.is_floating_point() and view.ndim == 3:
        levels = (view.clamp(0, 1) * pixels.top).round().permute(1, 2, 0)
        return levels.numpy().astype(pixels.level_type)
    return view


def _as_levels(view: Any, transform: Transform, pixels: PixelFormat) -> np.ndarray:
    if isinstance(view, Image.Image) and pixels.is_rgb:
        return np.asarray(view.convert("RGB"))
    levels = view
    if isinstance(view, Tensor) and view.ndim == 3 and view.dtype == torch.uint8:
        levels = view.permute(1, 2, 0).numpy()
    if isinstance(levels, np.ndarray) and levels.dtype == pixels.level_type:
        levels = np.atleast_3d(levels)
        if levels.shape[2:] == (pixels.channels,):
            return levels
    array = isinstance(view, Tensor | np.ndarray)
    found = f"{tuple(view.shape)} of {view.dtype}" if array else type(view).__name__
    wanted = "a PIL image, a uint8 (3, H, W) tensor or a uint8 (H, W, 3) array"
    if not pixels.is_rgb:
        wanted = f"what it was given: {pixels.channels} channel(s) of the same type"
    raise SelfsupError(
        f"The view {_name(transform)} must give {wanted}, not {found}. Leave out ToTensor and "
        "Normalize: the model normalises."
    )


def _name(transform: Transform) -> str:
    return getattr(transform, "__name__", type(transform).__name__)
