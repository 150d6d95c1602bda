"""A few plain convolutions: the backbone that learns in minutes on a CPU."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor, nn

from selfsup.backbones.base import Backbone, Stage
from selfsup.errors import SelfsupError
from selfsup.registry import BACKBONES


@BACKBONES.register_module("convnet")
class ConvNet(Backbone):
    """One 3x3 convolution, BatchNorm and ReLU for each width, and a feature map for each stride.

    Args:
        widths: Channels of each layer.
        strides: Stride of each layer. By default 2: on a CPU, work at full resolution costs
            more time than it gains.
    """

    def __init__(
        self, widths: Sequence[int] = (32, 64, 128, 256), strides: Sequence[int] | None = None
    ) -> None:
        from mmcv.cnn import ConvModule

        super().__init__()
        strides = strides or [2] * len(widths)
        if not widths or len(strides) != len(widths) or min(*widths, *strides) < 1:
            raise SelfsupError(
                f"convnet needs a positive width and stride for each layer, but got "
                f"widths={widths} and strides={strides}."
            )
        self.layers = nn.ModuleList(
            ConvModule(before, after, 3, stride=stride, padding=1, norm_cfg={"type": "BN"})
            for before, after, stride in zip((3, *widths), widths, strides)
        )
        last = {total: i for i, total in enumerate(accumulate(strides, operator.mul))}
        self.strides, self._picks = tuple(last), tuple(last.values())
        self.channels = tuple(widths[i] for i in self._picks)
        self.out_features = widths[-1]

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        maps, x = [], images
        for layer in self.layers:
            x = layer(x)
            maps.append(x)
        return [maps[i] for i in self._picks]

    def stages(self) -> list[Stage]:
        return [[layer] for layer in self.layers]
