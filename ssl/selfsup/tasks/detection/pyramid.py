"""A feature pyramid over any backbone, whether it has stages or a single scale."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork

from selfsup.errors import SelfsupError

_COARSEST_FROM_BACKBONE = 32


class Pyramid(nn.Module):
    """Turns a backbone's maps into one map of `channels` channels for each of `strides`.

    A level that the backbone lacks is made from its nearest map, by transposed convolutions or
    pooling, as ViTDet does for a ViT. Levels above stride 32 come from the level below them.

    Attributes:
        input_scale: Factor by which to resize the backbone's input so that its strides become
            powers of two: 14/16 for a ViT with 14-pixel patches.
        size_divisor: What the input's height and width must be multiples of.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        in_strides: Sequence[int],
        *,
        channels: int,
        strides: Sequence[int],
        extra: str = "conv",
        fusion: Callable[[list[int], int], nn.Module] = FeaturePyramidNetwork,
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        doubling = all(b == 2 * a for a, b in zip(self.strides, self.strides[1:]))
        if not (self.strides and doubling and self.strides[0] in (2, 4, 8, 16, 32)):
            raise SelfsupError(
                f"model.strides must be powers of two in a row, such as (8, 16, 32), not {strides}."
            )
        have = [2 ** round(math.log2(stride)) for stride in in_strides]
        self.input_scale = in_strides[-1] / have[-1]
        self.size_divisor = max(_COARSEST_FROM_BACKBONE, *have)

        self.sources: list[int] = []
        self.adapters = nn.ModuleList()
        widths = []
        for stride in (s for s in self.strides if s <= _COARSEST_FROM_BACKBONE):
            # Take the deepest of equally near maps, so that all of a ViT's blocks are used.
            _, depth = min((abs(math.log2(s / stride)), -i) for i, s in enumerate(have))
            adapter, width = _adapter(in_channels[-depth], have[-depth], stride, channels)
            self.sources.append(-depth)
            self.adapters.append(adapter)
            widths.append(width)
        self.fpn = fusion(widths, channels)
        self.extras = nn.ModuleList()
        for position in range(len(self.strides) - len(widths)):
            convolution = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
            layer = nn.Sequential(nn.ReLU() if position else nn.Identity(), convolution)
            self.extras.append(layer if extra == "conv" else nn.MaxPool2d(1, stride=2))

    def scale_input(self, images: Tensor) -> Tensor:
        if self.input_scale == 1:
            return images
        return F.interpolate(images, scale_factor=self.input_scale, mode="bilinear")

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        adapted = (adapter(maps[source]) for source, adapter in zip(self.sources, self.adapters))
        levels = list(self.fpn(OrderedDict((str(i), x) for i, x in enumerate(adapted))).values())
        for layer in self.extras:
            levels.append(layer(levels[-1]))
        return levels


def _adapter(width: int, have: int, want: int, channels: int) -> tuple[nn.Module, int]:
    if have <= want:
        return nn.Identity() if have == want else nn.MaxPool2d(want // have), width
    layers: list[nn.Module] = []
    for step in range(round(math.log2(have / want))):
        if step:
            layers += [nn.GroupNorm(1, width), nn.GELU()]
        narrower = max(width // 2, channels)
        layers.append(nn.ConvTranspose2d(width, narrower, 2, stride=2))
        width = narrower
    return nn.Sequential(*layers), width
