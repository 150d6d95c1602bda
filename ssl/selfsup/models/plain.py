"""Any torch module that returns features, as a backbone."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.backbones.base import Backbone, Stage
from selfsup.errors import SelfsupError
from selfsup.models.channels import fit_channels, replace_stem
from selfsup.registry import BACKBONES
from selfsup.storage.pixel_format import PixelFormat
from selfsup.storage.preprocessing import Preprocessing

PREFIX = "module:"
# A module's output is measured at the first of these that it takes.
_SIZES = (64, 224, 32, 16, 8, 28, 96, 128, 256, 384)


class PlainBackbone(Backbone):
    """A user's module, kept in `network`. Only one that returns a map has `feature_maps`.

    Attributes:
        own_size: The image size that was stated or that it is tied to. None: it takes any.
        is_new: Whether it comes straight from the user, and not from a stored run.
    """

    is_new = True

    def __init__(self, network: nn.Module, image_size: int | None) -> None:
        super().__init__()
        self.network = network
        convolutions = (each for each in network.modules() if isinstance(each, nn.Conv2d))
        self.in_channels = getattr(next(convolutions, None), "in_channels", 0) or 3
        self._takes_grey = self.in_channels == 1
        size, output = self._try(_SIZES if image_size is None else (image_size,))
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
            raise SelfsupError(
                f"{self._name} must return features (N, D) or a map (N, D, H, W), not {got}. "
                "Wrap it in a module that picks or pools them."
            )
        self.own_size = image_size or (None if size == _SIZES[0] else size)
        self.out_features = output.shape[1]
        self.channels = (self.out_features,) if output.ndim == 4 else ()
        self.strides = (round(size / output.shape[2]),) if output.ndim == 4 else ()
        try:  # training and inference are channels-last, which breaks a module that uses `view`
            copy.deepcopy(self).to(memory_format=torch.channels_last)._try((size,))  # type: ignore[call-overload]
        except SelfsupError:
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.register_forward_hook(_contiguous)

    @property
    def _name(self) -> str:
        return type(self.network).__name__

    @torch.no_grad()
    def _try(self, sizes: Sequence[int]) -> tuple[int, Any]:
        self.eval()
        for size in sizes:
            try:
                return size, self._run(torch.zeros(2, self.in_channels, size, size))
            except (RuntimeError, ValueError, AssertionError, TypeError) as error:
                failure = error
        raise SelfsupError(
            f"{self._name} does not take float images (N, {self.in_channels}, S, S) with S = "
            f"{' or '.join(map(str, sizes))}: {failure}. If it needs another size, pass image_size."
        ) from failure

    def width_follows_size(self) -> bool:
        return self._try((32, _SIZES[0]))[1].shape[1] != self.out_features

    def _run(self, images: Tensor) -> Tensor:
        if images.shape[1] != self.in_channels:
            raise self._other_channels(images.shape[1])
        grey = self._takes_grey and self.in_channels == 3
        return self.network((images.mean(1, keepdim=True) if grey else images).contiguous())

    def forward(self, images: Tensor) -> Tensor:
        output = self._run(images)
        return output.mean((2, 3)) if output.ndim == 4 else output

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        if not self.strides:
            raise SelfsupError(
                f"This needs a map of features, and {self._name} returns pooled ones. Have it "
                "return (N, D, H, W), or subclass selfsup.Backbone."
            )
        return [self._run(images)]

    def with_channels(self, channels: int) -> PlainBackbone:
        """Adapt to images of `channels`, in place. A grey-scale network gets the mean of RGB."""
        if channels == self.in_channels or (self._takes_grey and channels in (1, 3)):
            self.in_channels = channels
            return self
        if self.in_channels != 3 or self._takes_grey:
            raise self._other_channels(channels)
        state, self.in_channels = self.state_dict(), channels
        replace_stem(self, channels)
        self.load_state_dict(fit_channels(state, self))
        return self

    def _other_channels(self, channels: int) -> SelfsupError:
        return SelfsupError(
            f"{self._name} takes {1 if self._takes_grey else self.in_channels} channel(s), and the "
            f"images have {channels}. data.channels chooses among them."
        )

    def stages(self) -> list[Stage]:
        return Backbone.stages(self.network)  # type: ignore[arg-type]


def _contiguous(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.contiguous()


def as_backbone(
    module: nn.Module,
    *,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> PlainBackbone:
    """A copy of `module` as a backbone. From now on, runs of its architecture can be opened.

    Args:
        module: Takes normalised images (N, C, H, W), and returns (N, D) or (N, D, H, W).
        image_size: The size that it needs. None: that of the data.
        mean, std: What its weights expect, from 0 to 1. None: ImageNet's.
    """
    if isinstance(module, PlainBackbone):
        backbone = copy.deepcopy(module).cpu()
        backbone.own_size = image_size or module.own_size
    else:
        with torch.random.fork_rng(devices=[]):  # lazy layers draw their weights
            backbone = PlainBackbone(copy.deepcopy(module).cpu(), image_size)
        if backbone.in_channels == 1:
            backbone.with_channels(3)
        backbone.preprocessing = Preprocessing().with_pixels(PixelFormat(backbone.in_channels))
    known = backbone.preprocessing
    stated = {"image_size": backbone.own_size, "mean": mean, "std": std}
    values = known.to_dict() | {key: value for key, value in stated.items() if value is not None}
    backbone.preprocessing = replace(Preprocessing.from_dict(values), settled=known.settled)
    backbone.spec = {"type": _name_of(backbone.network)}
    template = copy.deepcopy(backbone).train()
    template.is_new = False

    def build(in_channels: int | None = None) -> Backbone:
        return copy.deepcopy(template).with_channels(in_channels or template.in_channels)

    vars(build)["preprocessing"] = template.preprocessing  # where training looks for the mean
    BACKBONES.register_module(backbone.spec["type"], force=True, module=build)
    return backbone.eval()


def named(module: nn.Module, image_size: int | None) -> tuple[str, int | None]:
    """The name by which a config refers to `module`, and the image size to train it at."""
    if hasattr(module, "spec") and type(module).__module__.startswith("selfsup.backbones"):
        raise SelfsupError("Give the path or the name that this backbone was loaded from instead.")
    backbone = as_backbone(module, image_size=image_size)
    if backbone.own_size is None and backbone.width_follows_size():
        raise SelfsupError(
            f"The number of {type(module).__name__}'s features follows the images' size. "
            "Pass image_size."
        )
    return backbone.spec["type"], backbone.own_size


def _name_of(network: nn.Module) -> str:
    """A name that depends on the layers and their shapes, but not on the weights."""
    layers = [
        (name, type(layer).__name__, getattr(layer, "stride", None))
        for name, layer in network.named_modules()
    ]
    shapes = [(key, tuple(value.shape)) for key, value in network.state_dict().items()]
    digest = hashlib.sha256(repr((layers, shapes)).encode()).hexdigest()
    return f"{PREFIX}{type(network).__name__}-{digest[:8]}"


def unknown_module(name: str) -> SelfsupError:
    kind = name.removeprefix(PREFIX).rpartition("-")[0]
    return SelfsupError(
        f"These weights belong to a {kind} of your own, and a checkpoint holds no code. First "
        f"call selfsup.as_backbone({kind}(...)) with the same layers; for a command, do so in a "
        "file that you give to --import."
    )
