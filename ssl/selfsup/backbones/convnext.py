"""torchvision's ConvNeXt (Liu et al., 2022), without its last layer and under its own keys."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from selfsup.backbones.base import Backbone, Stage
from selfsup.backbones.unused import tie_to_graph
from selfsup.errors import SelfsupError
from selfsup.registry import BACKBONES

# Name: channels of the first stage, blocks of the third.
VARIANTS = {
    "convnext_tiny": (96, 9),
    "convnext_small": (96, 27),
    "convnext_base": (128, 27),
    "convnext_large": (192, 27),
}


class ConvNeXt(Backbone):
    """A ConvNeXt for images of at least 32 px. The pooled feature is normed, as for its head.

    Args:
        variant: A key of `VARIANTS`.
        drop_path: Stochastic depth of the last block. It rises from 0 at the first.
        eps: Of the pooled feature's norm. transformers' has 1e-12.
    """

    def __init__(self, variant: str, *, drop_path: float = 0.0, eps: float = 1e-6) -> None:
        from torchvision.models import get_model

        super().__init__()
        net = get_model(variant, weights=None, num_classes=1, stochastic_depth_prob=drop_path)
        self.variant = variant
        self.features = net.features  # the stem, then stages and downsampling layers by turns
        self.classifier = net.classifier[:1]
        self.eps = self.classifier[0].eps = eps
        self.channels = tuple(VARIANTS[variant][0] * 2**i for i in range(4))
        self.strides = (4, 8, 16, 32)
        self.out_features = self.channels[-1]

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        if not torch.jit.is_tracing() and (side := min(images.shape[2:])) < 32:
            raise SelfsupError(
                f"{self.variant} needs images of at least 32 px, but got {side}. "
                "Raise --image-size, or use convnet or resnet18_small."
            )
        maps, x = [], images
        for i in range(0, 8, 2):
            x = self.features[i + 1](self.features[i](x))
            maps.append(x)
        return tie_to_graph(maps, self.classifier)

    def forward(self, images: Tensor) -> Tensor:
        return self.features_and_maps(images)[0]

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = self.feature_maps(images)
        return self.classifier(maps[-1].mean((2, 3), keepdim=True)).flatten(1), maps

    def stages(self) -> list[Stage]:
        f = self.features
        return [[f[0]], [f[1]], [f[2], f[3]], [f[4], f[5]], [f[6], f[7], self.classifier]]


for _name in VARIANTS:
    BACKBONES.register_module(_name, module=partial(ConvNeXt, _name))
