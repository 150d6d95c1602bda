"""torchvision's ResNets and ResNeXts, without `fc` and under torchvision's own keys."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from selfsup.backbones.base import Backbone, Stage
from selfsup.backbones.small_maps import runs_eagerly_on_cpu, skip_padding
from selfsup.errors import SelfsupError
from selfsup.registry import BACKBONES

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# Name: depth, groups, width per group. The names are torchvision's and timm's.
VARIANTS = {
    **{f"resnet{depth}": (depth, 1, 64) for depth in BLOCKS},
    "resnext50_32x4d": (50, 32, 4),
    "resnext101_32x8d": (101, 32, 8),
    "resnext101_64x4d": (101, 64, 4),
    "wide_resnet50_2": (50, 1, 128),
    "wide_resnet101_2": (101, 1, 128),
}


class ResNet(Backbone):
    """A ResNet with a feature map for each of its four stages.

    Args:
        variant: A key of `VARIANTS`.
        stem: 'standard', or 'small' for images up to about 64 px: a 3x3 convolution of stride 1
            and no max-pooling.
        stem_padding: Of the small stem's convolution. solo-learn's has 2.
        zero_init_residual: Start each block as the identity.
    """

    def __init__(
        self,
        variant: str,
        *,
        stem: str = "standard",
        stem_padding: int = 1,
        zero_init_residual: bool = False,
    ) -> None:
        from torchvision.models import resnet

        super().__init__()
        if stem not in ("standard", "small"):
            raise SelfsupError(f"A ResNet's stem is 'standard' or 'small', not {stem!r}.")
        if stem_padding not in ((1, 2) if stem == "small" else (1,)):
            raise SelfsupError("A ResNet's stem_padding is 1, or 2 with stem='small'.")
        self.variant, self.stem = variant, stem
        self.depth, self.groups, self.width_per_group = VARIANTS[variant]
        block = resnet.BasicBlock if self.depth < 50 else resnet.Bottleneck
        net = resnet.ResNet(
            block,
            list(BLOCKS[self.depth]),
            num_classes=1,
            zero_init_residual=zero_init_residual,
            groups=self.groups,
            width_per_group=self.width_per_group,
        )
        if stem == "small":
            net.conv1 = nn.Conv2d(3, 64, 3, padding=stem_padding, bias=False)
            net.maxpool = nn.Identity()
            nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
        self.conv1, self.bn1, self.relu, self.maxpool = net.conv1, net.bn1, net.relu, net.maxpool
        self.layer1, self.layer2 = net.layer1, net.layer2
        self.layer3, self.layer4 = net.layer3, net.layer4
        skip_padding(self)
        self.channels = tuple(width * block.expansion for width in (64, 128, 256, 512))
        self.strides = (1, 2, 4, 8) if stem == "small" else (4, 8, 16, 32)
        self.out_features = self.channels[-1]

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        x = self.bn1(self.conv1(images))
        if self.stem == "standard" and runs_eagerly_on_cpu(x) and not x.requires_grad:
            x = self.relu(_pooled(x))
        else:
            x = self.maxpool(self.relu(x))
        maps = []
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
            maps.append(x)
        return maps

    def stages(self) -> list[Stage]:
        return [[self.conv1, self.bn1], [self.layer1], [self.layer2], [self.layer3], [self.layer4]]


def _pooled(x: Tensor) -> Tensor:
    """The stem's max-pooling, one axis after the other. torch's also finds indices, and is slow."""
    for _ in range(2):
        x, between = x[:, :, ::2].clone(), x[:, :, 1::2]
        for rows in (x[:, :, : between.shape[2]], x[:, :, 1:]):
            torch.maximum(rows, between[:, :, : rows.shape[2]], out=rows)
        x = x.transpose(2, 3)
    return x


for _name in VARIANTS:
    BACKBONES.register_module(_name, module=partial(ResNet, _name))
for _name in ("resnet18", "resnet34", "resnet50", "resnet101"):
    BACKBONES.register_module(f"{_name}_small", module=partial(ResNet, _name, stem="small"))
