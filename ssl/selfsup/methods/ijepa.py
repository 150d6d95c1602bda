"""I-JEPA: Assran et al., "Self-Supervised Learning from Images with a Joint-Embedding Predictive
Architecture", 2023 (arXiv:2301.08243)."""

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
from selfsup.methods.base import check_shares, check_sizes
from selfsup.methods.masking import block_distances, check_range, noise, require_vit
from selfsup.methods.teacher import MomentumMethod
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


@full_precision
def feature_error(predicted: Tensor, target: Tensor) -> Tensor:
    """To standardised targets. The paper says L2; its authors' code, and so this, has smooth L1."""
    return F.smooth_l1_loss(predicted, F.layer_norm(target, target.shape[-1:]))


class PatchPredictor(nn.Module):
    """A narrow transformer that predicts one block at a time from the context."""

    def __init__(self, width: int, dim: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(width, dim)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        self.blocks = nn.Sequential(*(Block(dim, dim // 32) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.out = nn.Linear(dim, width)

    def forward(
        self, tokens: Tensor, context: Tensor, targets: Tensor, grid: tuple[int, int]
    ) -> Tensor:
        """(N, B, K, D) for the (N, B, K) patches `targets`, from `tokens` at (N, C) `context`."""
        positions = sine_positions(*grid, self.embed.out_features, tokens.device)
        known = (self.embed(tokens) + positions[context]).repeat_interleave(targets.shape[1], 0)
        asked = self.mask_token + positions[targets.flatten(0, 1)]
        answers = self.blocks(torch.cat([known, asked], 1))[:, known.shape[1] :]
        return self.out(self.norm(answers)).unflatten(0, targets.shape[:2])


@MODELS.register_module()
class IJEPA(MomentumMethod):
    """From a part of the image, the student predicts the teacher's tokens in other blocks.

    The paper draws the blocks' sizes anew for each batch, and then cuts every context to the
    batch's shortest. Here their means are fixed, so shapes depend on no draw and on no other image.

    Args:
        targets: Blocks to predict in each image. They may overlap.
        target_share: Of the patches, in one such block.
        target_aspect: Range of its height over its width.
        context_share: Of the patches, that the student sees: a square less the targets.
        predictor_dim: A multiple of 32. None: about half the encoder's width, up to 384.
    """

    backbone: TokenBackbone

    def __init__(
        self,
        *,
        targets: int = 4,
        target_share: float = 0.175,
        target_aspect: tuple[float, float] = (0.75, 1.5),
        context_share: float = 0.25,
        predictor_dim: int | None = None,
        predictor_depth: int = 2,
        momentum: float = 0.996,
        final_momentum: float | None = 1.0,
        export: str = "teacher",
        **model: Any,
    ) -> None:
        super().__init__(momentum=momentum, final_momentum=final_momentum, export=export, **model)
        require_vit(self)
        self.backbone.use_mean_pooling()  # no loss reaches the class token directly
        check_sizes(targets=targets, predictor_dim=predictor_dim, predictor_depth=predictor_depth)
        check_shares(target_share=target_share, context_share=context_share)
        check_range("target_aspect", target_aspect)
        width = self.backbone.channels[-1]
        dim = predictor_dim or min(384, max(32, width // 64 * 32))
        if dim % 32:
            raise SelfsupError(f"model.predictor_dim must be a multiple of 32, but is {dim}.")
        self.targets, self.target_aspect = targets, target_aspect
        self.target_share, self.context_share = target_share, context_share
        self._sizes(math.ceil(self.preprocessing.image_size / self.backbone.strides[-1]) ** 2)
        self.predictor = PatchPredictor(width, dim, predictor_depth)
        self.add_teacher("backbone")

    def _sizes(self, patches: int) -> tuple[int, int]:
        """Patches in the context and in a target. Targets that lie apart must leave enough."""
        target = max(1, round(self.target_share * patches))
        context = min(round(self.context_share * patches), patches - self.targets * target)
        if context < 1:
            raise SelfsupError(
                f"{self.targets} targets of {target} leave I-JEPA no context among {patches} "
                "patches. Raise --image-size, or lower model.targets or model.target_share."
            )
        return context, target

    def draw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, C) patches of the context and the (N, B, K) of the targets."""
        grid = self.backbone.grid(images)
        seen, block = self._sizes(math.prod(grid))
        draws = noise(len(images), 1 + self.targets, 3, device=images.device)
        distances = block_distances(draws[:, 1:], block, self.target_aspect, grid)
        targets = distances.argsort(dim=2, stable=True)[..., :block]
        around = block_distances(draws[:, 0], seen, (1, 1), grid)
        free = around.scatter(1, targets.flatten(1), torch.inf)
        return free.argsort(dim=1, stable=True)[:, :seen], targets

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        (images,) = self.views(inputs, 1)
        teacher: Any = self.teacher["backbone"]
        prefix, (context, targets) = self.backbone.prefix_tokens, self.draw(images)
        whole = teacher.tokens(images)[:, None, prefix:]
        tokens = self.backbone.tokens(images, keep=context)[:, prefix:]
        predicted = self.predictor(tokens, context, targets, self.backbone.grid(images))
        return {"loss": feature_error(predicted, whole.take_along_dim(targets[..., None], dim=2))}
