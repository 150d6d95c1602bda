"""MAE: He et al., "Masked Autoencoders Are Scalable Vision Learners", 2021 (arXiv:2111.06377)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.backbones.base import TokenBackbone
from selfsup.backbones.positions import sine_positions
from selfsup.backbones.vit import Block
from selfsup.errors import SelfsupError
from selfsup.methods.base import Method, check_shares, check_sizes
from selfsup.methods.masking import require_vit
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


def patches(images: Tensor, size: int) -> Tensor:
    """(N, patches, size * size * channels) in reading order, padded as the ViT pads."""
    images = F.pad(images, (0, -images.shape[3] % size, 0, -images.shape[2] % size))
    tiles = images.unfold(2, size, size).unfold(3, size, size)
    return tiles.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)


@full_precision
def pixel_error(predicted: Tensor, target: Tensor, normalize: bool) -> Tensor:
    """Mean squared error, against patches that are each standardised if `normalize`."""
    if normalize:
        variance, mean = torch.var_mean(target, dim=-1, keepdim=True)
        target = (target - mean) / (variance + 1e-6).sqrt()
    return F.mse_loss(predicted, target)


class Decoder(nn.Module):
    """A light transformer that fills in the hidden patches."""

    def __init__(self, in_dim: int, dim: int, depth: int, out_dim: int, prefix: int) -> None:
        super().__init__()
        self.prefix = prefix
        self.embed = nn.Linear(in_dim, dim)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        self.blocks = nn.Sequential(*(Block(dim, dim // 32) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.pixels = nn.Linear(dim, out_dim)

    def forward(self, tokens: Tensor, order: Tensor, grid: tuple[int, int]) -> Tensor:
        """Pixels of the last patches in `order`, from `tokens`: the prefix, then the first."""
        tokens = self.embed(tokens)
        count, known, dim = tokens.shape
        masks = self.mask_token.expand(count, self.prefix + order.shape[1] - known, -1)
        # Attention ignores order, so the positions are shuffled instead of the tokens restored.
        positions = F.pad(sine_positions(*grid, dim, tokens.device)[order], (0, 0, self.prefix, 0))
        decoded = self.blocks(torch.cat([tokens, masks], dim=1) + positions)
        return self.pixels(self.norm(decoded[:, known:]))


@MODELS.register_module()
class MAE(Method):
    """A ViT sees a few patches, and a decoder predicts the pixels of the others.

    Args:
        mask_ratio: Share of the patches that is hidden.
        decoder_dim: A multiple of 32. None: about half the encoder's width, up to 512.
        normalize_targets: Predict each patch less its mean and over its deviation.
    """

    backbone: TokenBackbone

    def __init__(
        self,
        *,
        mask_ratio: float = 0.75,
        decoder_dim: int | None = None,
        decoder_depth: int = 2,
        normalize_targets: bool = True,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        require_vit(self)
        self.backbone.use_mean_pooling()  # no loss reaches the class token directly
        check_shares(mask_ratio=mask_ratio)
        check_sizes(decoder_dim=decoder_dim, decoder_depth=decoder_depth)
        width, patch = self.backbone.channels[-1], self.backbone.strides[-1]
        dim = decoder_dim or min(512, max(32, width // 64 * 32))
        if dim % 32:
            raise SelfsupError(f"model.decoder_dim must be a multiple of 32, but is {dim}.")
        self.mask_ratio, self.normalize_targets = mask_ratio, normalize_targets
        self._visible(math.ceil(self.preprocessing.image_size / patch) ** 2)
        self.decoder = Decoder(
            width,
            dim,
            decoder_depth,
            self.backbone.in_channels * patch**2,
            self.backbone.prefix_tokens,
        )

    def _visible(self, count: int) -> int:
        visible = int(count * (1 - self.mask_ratio) + 1e-6)
        if not 0 < visible < count:
            raise SelfsupError(
                f"MAE must hide some patches and show some, but mask_ratio={self.mask_ratio} shows "
                f"{visible} of {count}. Change model.mask_ratio or model.backbone.patch_size."
            )
        return visible

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        (images,) = self.views(inputs, 1)
        pixels = patches(images, self.backbone.strides[-1])
        visible = self._visible(pixels.shape[1])
        order = torch.rand(pixels.shape[:2], device=images.device).argsort(1)
        tokens = self.backbone.tokens(images, order[:, :visible])
        predicted = self.decoder(tokens, order, self.backbone.grid(images))
        hidden = pixels.take_along_dim(order[:, visible:, None], dim=1)
        return {"loss": pixel_error(predicted, hidden, self.normalize_targets)}
