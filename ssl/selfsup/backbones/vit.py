"""The Vision Transformer (Dosovitskiy et al., 2021), under timm's keys, for any input size."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.backbones.base import Stage, TokenBackbone
from selfsup.backbones.positions import resize_positions, rotary_angles, rotate
from selfsup.backbones.tokens import hide, pad_to_patches, pick
from selfsup.backbones.unused import tie_to_graph
from selfsup.errors import SelfsupError
from selfsup.registry import BACKBONES

# Name: dim, depth, heads.
SIZES = {
    "vit_tiny": (192, 12, 3),
    "vit_small": (384, 12, 6),
    "vit_base": (768, 12, 12),
    "vit_large": (1024, 24, 16),
}


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or dim % heads:
            raise SelfsupError(f"A ViT's dim ({dim}) must be a multiple of its heads ({heads}).")
        self.heads, self.head_dim = heads, dim // heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, angles: Tensor | None = None) -> Tensor:
        qkv = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, self.heads, self.head_dim)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        if angles is not None:
            q, k = rotate(q, angles), rotate(k, angles)
        attended = F.scaled_dot_product_attention(q, k, v)
        return self.proj(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    """With `gated`, SwiGLU: `fc1` makes the gates and then the values."""

    def __init__(self, dim: int, hidden: int, gated: bool = False) -> None:
        super().__init__()
        self.gated = gated
        self.fc1 = nn.Linear(dim, 2 * hidden if gated else hidden)
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self.fc2(F.gelu(self.fc1(x)))
        gates, values = self.fc1(x).chunk(2, -1)
        return self.fc2(F.silu(gates) * values)


class LayerScale(nn.Module):
    def __init__(self, dim: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((dim,), float(start)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    """A pre-norm transformer block on (N, tokens, dim)."""

    def __init__(
        self,
        dim: int,
        heads: int,
        mlp_ratio: float = 4.0,
        *,
        layer_scale: float | None = None,
        drop_path: float = 0.0,
        eps: float = 1e-6,
        gated_mlp: bool = False,
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(dim, eps=eps)
        self.attn = Attention(dim, heads)
        self.ls1 = LayerScale(dim, layer_scale) if layer_scale else nn.Identity()
        self.norm2 = nn.LayerNorm(dim, eps=eps)
        self.mlp = Mlp(dim, round(dim * mlp_ratio), gated_mlp)
        self.ls2 = LayerScale(dim, layer_scale) if layer_scale else nn.Identity()
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, angles: Tensor | None = None) -> Tensor:
        x = x + self._drop(self.ls1(self.attn(self.norm1(x), angles)))
        return x + self._drop(self.ls2(self.mlp(self.norm2(x))))

    def _drop(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)


class PatchEmbed(nn.Module):
    def __init__(self, patch_size: int, dim: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(3, dim, patch_size, stride=patch_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(pad_to_patches(images, self.patch_size)).flatten(2).transpose(1, 2)


class ViT(TokenBackbone):
    """A ViT with a class token. Images are padded at the bottom and right to whole patches.

    Args:
        image_size: The size that the position table is stored for. Others are interpolated.
        pool: The feature is the class 'token', or the 'mean' of the patch tokens.
        token_drop: The share of patch tokens that `forward` leaves out in training.
        drop_path: Stochastic depth of the last block. It rises from 0 at the first.
        layer_scale: The start value of LayerScale, which DINOv2 has. None: no LayerScale.
        antialias: Whether positions are resized as in timm (True) or in transformers (False).
        resize_offset: See `resize_positions`. 0.1 in DINOv2's own code, without registers.
        registers: How many tokens without a position follow the class token.
        rope: The base of DINOv3's rotary positions, which then replace the table. It has 100.
        gated_mlp: SwiGLU in place of GELU, as in the largest DINOv2 and most of DINOv3.
        fc_norm: The last norm comes after pooling, as in a fine-tuned MAE. Tokens are not normed.
        init: Linear layers start from 'xavier' (MAE, MoCo v3) or a 'normal' of 0.02 (DINO).
    """

    def __init__(
        self,
        *,
        dim: int,
        depth: int,
        heads: int,
        patch_size: int = 16,
        image_size: int = 224,
        mlp_ratio: float = 4.0,
        pool: str = "token",
        token_drop: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
        eps: float = 1e-6,
        antialias: bool = True,
        resize_offset: float = 0.0,
        registers: int = 0,
        rope: float | None = None,
        gated_mlp: bool = False,
        fc_norm: bool = False,
        init: str = "xavier",
    ) -> None:
        super().__init__()
        if pool not in ("token", "mean"):
            raise SelfsupError(f"A ViT's pool is 'token' or 'mean', not {pool!r}.")
        if not (0 <= token_drop < 1 and 0 <= drop_path < 1):
            raise SelfsupError("A ViT's token_drop and drop_path must be at least 0 and below 1.")
        if min(dim, depth, patch_size, image_size) < 1:
            raise SelfsupError("A ViT's dim, depth, patch_size and image_size must be positive.")
        if init not in ("xavier", "normal"):
            raise SelfsupError(f"A ViT's init is 'xavier' or 'normal', not {init!r}.")
        if not isinstance(registers, int) or registers < 0:
            raise SelfsupError(f"A ViT's registers is a count, not {registers!r}.")
        if rope is not None and (rope <= 0 or dim % (4 * max(heads, 1))):
            raise SelfsupError("A ViT's rope must be positive, and dim a multiple of 4 * heads.")
        self.patch_size, self.side = patch_size, math.ceil(image_size / patch_size)
        self.heads, self.mlp_ratio, self.layer_scale = heads, mlp_ratio, layer_scale
        self.pool, self.token_drop, self.antialias = pool, token_drop, antialias
        self.resize_offset, self.rope, self.gated_mlp = resize_offset, rope, gated_mlp
        self.out_features, self.channels, self.strides = dim, (dim,), (patch_size,)
        self.registers, self.prefix_tokens, self.eps = registers, 1 + registers, eps
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        if registers:
            self.reg_token = nn.Parameter(0.02 * torch.randn(1, registers, dim))
        if rope is None:
            self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + self.side**2, dim))
        self.patch_embed = PatchEmbed(patch_size, dim)
        rates = [drop_path * i / max(depth - 1, 1) for i in range(depth)]
        options: dict[str, Any] = {"layer_scale": layer_scale, "eps": eps, "gated_mlp": gated_mlp}
        self.blocks = nn.Sequential(
            *(Block(dim, heads, mlp_ratio, drop_path=rate, **options) for rate in rates)
        )
        self.norm = nn.Identity() if fc_norm else nn.LayerNorm(dim, eps=eps)
        self.fc_norm = nn.LayerNorm(dim, eps=eps) if fc_norm else nn.Identity()
        for layer in self.blocks.modules():
            if init == "normal" and isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)

    def positions(self, grid: tuple[int, int]) -> Tensor:
        """The position table for `grid`, (1, 1 + rows * columns, D)."""
        patches = resize_positions(
            self.pos_embed[:, 1:], self.side, grid, self.antialias, self.resize_offset
        )
        return torch.cat([self.pos_embed[:, :1], patches], 1)

    def tokens(
        self,
        images: Tensor,
        keep: Tensor | None = None,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
    ) -> Tensor:
        x, grid = hide(self.patch_embed(images), mask, mask_token), self.grid(images)
        prefix: Tensor = self.cls_token
        angles = None
        if self.rope is None:
            positions = self.positions(grid)
            prefix, x = prefix + positions[:, :1], x + positions[:, 1:]
        else:
            angles = rotary_angles(grid, self.out_features // self.heads, self.rope, x.device)[None]
            if keep is not None:
                angles = angles[0, keep]
            angles = F.pad(angles, (0, 0, self.prefix_tokens, 0))  # the prefix is not turned
        if self.registers:
            prefix = torch.cat([prefix, self.reg_token], 1)
        x = torch.cat([prefix.expand(x.shape[0], -1, -1), pick(x, keep)], 1)
        for block in self.blocks:
            x = block(x, angles)
        return tie_to_graph([self.norm(x)], self.fc_norm)[0]

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        if self.pool == "token":
            return self.fc_norm(tokens[:, 0])
        return self.fc_norm(tokens[:, self.prefix_tokens :].mean(1))

    def forward(self, images: Tensor) -> Tensor:
        keep = None
        if self.training and self.token_drop:
            count = math.prod(self.grid(images))
            order = torch.rand(len(images), count, device=images.device).argsort(1)
            keep = order[:, : max(1, round(count * (1 - self.token_drop)))]
        return self.pool_tokens(self.tokens(images, keep))

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        return self.features_and_maps(images)[1]

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        tokens = self.tokens(images)
        patches = tokens[:, self.prefix_tokens :].reshape(-1, *self.grid(images), self.out_features)
        return self.pool_tokens(tokens), [patches.permute(0, 3, 1, 2)]

    def use_mean_pooling(self) -> None:
        self.pool = "mean"
        self.spec = {**getattr(self, "spec", {}), "pool": "mean"}

    def stages(self) -> list[Stage]:
        """The embeddings, then the blocks in four groups, as the convolutional nets have."""
        stem, *blocks = self.depth_groups()
        groups: list[Stage] = [[] for _ in range(min(len(blocks), 4))]
        for i, block in enumerate(blocks):
            groups[i * len(groups) // len(blocks)] += block
        return [stem, *groups]

    def depth_groups(self) -> list[Stage]:
        *blocks, last = self.blocks
        stem: Stage = [self.patch_embed, *self.parameters(recurse=False)]
        middle: list[Stage] = [[block] for block in blocks]
        return [stem, *middle, [last, self.norm, self.fc_norm]]


for _name, (_dim, _depth, _heads) in SIZES.items():
    BACKBONES.register_module(_name, module=partial(ViT, dim=_dim, depth=_depth, heads=_heads))
