"""iBOT: Zhou et al., "Image BERT Pre-Training with Online Tokenizer", 2022 (arXiv:2111.07832)."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.backbones.base import TokenBackbone
from selfsup.methods.base import check_positive, check_shares, check_weights
from selfsup.methods.dino import DINO
from selfsup.methods.masking import block_distances, check_range, noise, require_vit
from selfsup.ops.device import to_device
from selfsup.ops.distributed import rank
from selfsup.ops.losses import swapped_prediction
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS

_BLOCKS = 12  # drawn for each view, and hidden in turn until its share is reached


class PatchMasks(NamedTuple):
    """The M hidden patches of 2N large views.

    Attributes:
        hidden: (2N, P), true at those patches.
        view, patch: (M,) where each is.
        weight: (M,) one over the number of patches that are hidden in its view.
    """

    hidden: Tensor
    view: Tensor
    patch: Tensor
    weight: Tensor


def draw_masks(
    count: int,
    grid: tuple[int, int],
    probability: float,
    ratio: tuple[float, float],
    device: torch.device,
) -> PatchMasks:
    """BEiT's blocks for the two large views of `count` images."""
    # How much is hidden follows from a view's place in the batch, which is shuffled anyway.
    # Multiples of irrational numbers cover both ranges evenly in a batch of any size.
    place = (2 * (rank() * count + np.arange(count)) + np.arange(2)[:, None]).ravel()
    shares = np.interp((0.5 + place * 2**0.5) % 1, (0, 1), ratio)
    sizes = np.maximum(1, np.rint(shares * grid[0] * grid[1])).astype(np.int64)
    sizes[place * (5**0.5 - 1) / 2 % 1 >= probability] = 0
    arrays = (*np.nonzero(np.arange(sizes.max()) < sizes[:, None]), sizes)
    view, turn, size = to_device(list(map(torch.from_numpy, arrays)), device)
    draws = noise(count, 2, _BLOCKS, 4, device=device).transpose(0, 1).flatten(0, 1)
    areas = 1 + draws[..., 3] * size[:, None]
    distances = block_distances(draws[..., :3], areas, (0.3, 1 / 0.3), grid)
    turns = torch.where(distances < 1, torch.arange(_BLOCKS, device=device)[:, None], _BLOCKS)
    order = (turns + distances).amin(1).argsort(dim=1, stable=True)
    return PatchMasks(order.argsort(1) < size[:, None], view, order[view, turn], 1 / size[view])


@full_precision
def masked_prediction(
    targets: Tensor, scores: Tensor, masks: PatchMasks, temperature: float
) -> Tensor:
    """Cross-entropy at the (M, K) hidden patches: the mean in each view, then over all views."""
    errors = -(targets * F.log_softmax(scores / temperature, dim=-1)).sum(-1)
    return (errors * masks.weight).sum() / len(masks.hidden)


@MODELS.register_module()
class IBOT(DINO):
    """DINO, and the student predicts the teacher's output for patches that are hidden from it.

    Args:
        mask_probability: Share of the large views in which patches are hidden.
        mask_ratio: Range of the share of such a view that is hidden.
        patch_weight: Of the patches' loss, beside the class token's.
        shared_head: Patches go through the class token's head, or else through one of their own.
    """

    backbone: TokenBackbone
    patch_center: Tensor

    def __init__(
        self,
        *,
        mask_probability: float = 0.5,
        mask_ratio: tuple[float, float] = (0.1, 0.5),
        patch_weight: float = 1.0,
        shared_head: bool = True,
        head_norm: bool = False,
        **dino: Any,
    ) -> None:
        super().__init__(head_norm=head_norm, **dino)
        require_vit(self)
        check_shares(mask_probability=mask_probability)
        check_positive(mask_probability=mask_probability)
        check_range("mask_ratio", mask_ratio, most=1)
        check_weights(patch_weight=patch_weight)
        self.mask_probability, self.mask_ratio = mask_probability, mask_ratio
        self.patch_weight = patch_weight
        # Below frozen stages, a token that learns would cost a backward pass through them all.
        learns = next(self.backbone.parameters()).requires_grad
        self.mask_token = nn.Parameter(torch.zeros(self.backbone.channels[-1]), learns)
        self.register_buffer("patch_center", torch.zeros_like(self.center))
        self.patch_head = ("projector", "prototypes")
        if not shared_head:
            self.patch_head = ("patch_projector", "patch_prototypes")
            self.patch_projector, self.patch_prototypes = self.new_head(norm=False)
            self.add_teacher(*self.teacher, *self.patch_head)

    def scores(self, parts: Any, features: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of the student's or the teacher's heads."""
        projector, prototypes = (parts[name] for name in self.patch_head)
        return parts["prototypes"](parts["projector"](features)), prototypes(projector(patches))

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        first, second, *small = self.views(inputs, 2, or_more=True)
        large, count, vit = torch.cat([first, second]), len(first), self.backbone
        masks = draw_masks(
            count, vit.grid(large), self.mask_probability, self.mask_ratio, large.device
        )
        at_masks = masks.view, vit.prefix_tokens + masks.patch
        with torch.no_grad():
            teacher: Any = self.teacher["backbone"]
            whole = teacher.tokens(large)
            scores, patch_scores = self.scores(
                self.teacher, teacher.pool_tokens(whole), whole[at_masks]
            )
            targets = self.sharpen(scores, self.center).unflatten(0, (2, count))
            patch_targets = self.sharpen(patch_scores, self.patch_center)

        self.hold_prototypes()
        tokens = vit.tokens(large, mask=masks.hidden, mask_token=self.mask_token)
        features = torch.cat([vit.pool_tokens(tokens), *self.small_features(small)])
        scores, patch_scores = self.scores(self.student(), features, tokens[at_masks])
        image_loss = swapped_prediction(targets, scores.unflatten(0, (-1, count)), self.temperature)
        patch_loss = masked_prediction(patch_targets, patch_scores, masks, self.temperature)
        losses = {
            "loss": image_loss + self.patch_weight * patch_loss,
            "image_loss": image_loss.detach(),
            "patch_loss": patch_loss.detach(),
            "teacher_entropy": torch.special.entr(targets).sum(-1).mean(),
        }
        for name, (weight, term) in self.regularisers(large, features[: 2 * count], tokens).items():
            losses |= {"loss": losses["loss"] + weight * term, name: term.detach()}
        return losses

    def small_features(self, views: list[Tensor]) -> list[Tensor]:
        """Features of the small views, cropped to whole patches so that no padding is needed."""
        patch = self.backbone.strides[-1]
        cut = []
        for _, run in itertools.groupby(views, key=lambda view: view.shape):
            images = torch.cat(list(run))
            height, width = (max(patch, side - side % patch) for side in images.shape[2:])
            cut.append(images[..., :height, :width])
        return [self.backbone(images) for images in cut]

    def regularisers(
        self, large: Tensor, features: Tensor, tokens: Tensor
    ) -> dict[str, tuple[float, Tensor]]:
        """Extra loss terms as (weight, term), from the large views and the student's outputs."""
        return {}
