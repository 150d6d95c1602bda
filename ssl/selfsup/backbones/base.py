"""The contract that every backbone keeps."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.seen import Seen

Stage = list[nn.Module | nn.Parameter]


def parameters_of(stage: Stage) -> list[nn.Parameter]:
    groups = (part.parameters() if isinstance(part, nn.Module) else [part] for part in stage)
    return [parameter for group in groups for parameter in group]


class Backbone(nn.Module):
    """Normalised images (N, in_channels, H, W) in; pooled features or feature maps out.

    Attributes:
        out_features: Length of a pooled feature.
        channels: Channels of each feature map, finest first.
        strides: Input pixels per cell of each feature map.
        in_channels: Channels of an image. Set by `build_backbone`.
        spec: The plain config that rebuilds this backbone. Set by `build_backbone`.
        preprocessing: What its weights expect. Set by `load_backbone`.
        seen_images: What its weights learned from. Set by `load_backbone`.
        has_tokens: Whether this is a ViT, with all that `TokenBackbone` describes.
    """

    out_features: int
    channels: tuple[int, ...]
    strides: tuple[int, ...]
    in_channels: int = 3
    spec: dict[str, Any]
    preprocessing: Preprocessing = Preprocessing()
    seen_images: Seen = Seen()
    has_tokens: bool = False

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """One (N, channels[i], H / strides[i], W / strides[i]) map for each stage."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """Pooled features, (N, out_features)."""
        return self.feature_maps(images)[-1].mean((2, 3))

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What `forward` and `feature_maps` give, from one pass wherever that is possible."""
        maps = self.feature_maps(images)
        pools_last_map = type(self).forward is Backbone.forward
        return maps[-1].mean((2, 3)) if pools_last_map else self(images), maps

    def use_mean_pooling(self) -> None:
        """Make the feature the mean of the patch tokens, here and in `spec`, if it is a token."""

    def stages(self) -> list[Stage]:
        """The stem and then each stage, for freezing the first few. Every parameter is in one."""
        children = list(self.children())
        stem: Stage = [*children[:1], *self.parameters(recurse=False)]
        return [stem] + [[child] for child in children[1:]]

    def depth_groups(self) -> list[Stage]:
        """As `stages`, but a ViT's blocks stand alone: for rates that fall towards the input."""
        return self.stages()


class TokenBackbone(Backbone):
    """A backbone that may be a ViT. `has_tokens` says whether it is.

    Attributes:
        prefix_tokens: How many class and register tokens stand before the patch tokens.
    """

    has_tokens = True
    prefix_tokens: int

    def grid(self, images: Tensor) -> tuple[int, int]:
        """Rows and columns of a ViT's patches, whose side is `strides[-1]`."""
        patch = self.strides[-1]
        rows, columns = ((side + patch - 1) // patch for side in images.shape[2:])
        return rows, columns

    def tokens(
        self,
        images: Tensor,
        keep: Tensor | None = None,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
    ) -> Tensor:
        """A ViT's last tokens, (N, prefix_tokens + K, D): class, registers, then patches.

        Args:
            keep: (N, K) indices of the only patches that it sees. None: all, in reading order.
            mask: (N, rows * columns), true where a patch's content is replaced by `mask_token`.
            mask_token: (D,). None: zeros.
        """
        raise NotImplementedError

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """The feature that `forward` makes of a ViT's `tokens`."""
        raise NotImplementedError
