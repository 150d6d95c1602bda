"""A light U-shaped decoder over any backbone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class MaskDecoder(nn.Module):
    """From the coarsest map to stride 2, adding each finer one. Each cell then gives 2x2 pixels.

    The strides among 2, 4 and 8 that the backbone lacks come from a few convolutions on the image,
    so a ViT's patches get sharp edges too.

    Args:
        width: Channels at stride 2. Strides 4, 8 and beyond have 2, 3 and 4 times as many.
        prior: Each class's logit at the start.
    """

    def __init__(
        self,
        image_channels: int,
        channels: Sequence[int],
        strides: Sequence[int],
        width: int,
        prior: Tensor,
    ) -> None:
        super().__init__()
        self.used = [level for level, stride in enumerate(strides) if stride > 2]
        finest = strides[self.used[0]] if self.used else 4
        fine = [stride for stride in (2, 4, 8) if stride < finest]
        self.strides = (*fine, *(strides[level] for level in self.used))
        widths = [width * min(4, stride.bit_length() - 1) for stride in self.strides]
        self.detail = nn.ModuleList(
            _layer(before, after, 3 if level else 5, stride=2)
            for level, (before, after) in enumerate(zip([image_channels, *widths], widths))
            if level < len(fine)
        )
        self.laterals = nn.ModuleList(
            _layer(channels[level], own, 1) for level, own in zip(self.used, widths[len(fine) :])
        )
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in itertools.pairwise(widths))
        self.blend = nn.ModuleList(_layer(own, own) for own in widths[:-1])
        last = nn.Conv2d(width, 4 * len(prior), 1)
        # A cell's four pixels start alike, or the first steps go into undoing a checkerboard.
        last.weight.data.copy_(last.weight.data[::4].repeat_interleave(4, 0))
        last.bias = nn.Parameter(prior.repeat_interleave(4))
        self.head = nn.Sequential(_layer(width, width), last, nn.PixelShuffle(2))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        levels, x = [], images
        for layer in self.detail:
            levels.append(x := layer(x))
        levels += [lateral(maps[level]) for level, lateral in zip(self.used, self.laterals)]
        x = levels.pop()
        for level in reversed(range(len(levels))):
            x = F.interpolate(self.narrow[level](x), levels[level].shape[2:], mode="bilinear")
            x = self.blend[level](x + levels[level])
        return self.head(x)
