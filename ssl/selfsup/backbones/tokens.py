"""Picking and hiding patch tokens, for any ViT."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def pad_to_patches(images: Tensor, patch: int) -> Tensor:
    """`images` with zeros below and to the right, up to whole patches."""
    below, right = ((patch - side % patch) % patch for side in images.shape[2:])
    if torch.jit.is_tracing() or below or right:
        return F.pad(images, (0, right, 0, below))
    return images


def hide(patches: Tensor, mask: Tensor | None, mask_token: Tensor | None) -> Tensor:
    """(N, ..., D) `patches`, with `mask_token` or zeros wherever the (N, P) `mask` is true."""
    if mask is None:
        return patches
    token = 0.0 if mask_token is None else mask_token.to(patches.dtype)
    return torch.where(mask.reshape(*patches.shape[:-1], 1), token, patches)


def pick(tokens: Tensor, keep: Tensor | None, prefix: int = 0) -> Tensor:
    """Of (N, prefix + P, D) `tokens`, the prefix and the patches with the (N, K) indices `keep`."""
    if keep is None:
        return tokens
    patches = tokens[:, prefix:].gather(1, keep[..., None].expand(-1, -1, tokens.shape[2]))
    return torch.cat([tokens[:, :prefix], patches], 1) if prefix else patches
