"""The targets and losses of a detector whose scores say how good its boxes are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from selfsup.ops.precision import full_precision
from selfsup.tasks.detection.detector import Target

_CELLS = 10  # how many cells learn each object
_SCORE_POWER, _OVERLAP_POWER = 0.5, 3  # TOOD has 1 and 6, which suit long runs
_WEIGHTS = {"class": 4.0, "box": 2.5, "sides": 3.0}


@torch.no_grad()
def assign(
    logits: Tensor, boxes: Tensor, points: Tensor, target: Target, reach: float
) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment (TOOD, Feng et al., 2021) in one image.

    An object goes to the cells inside it that already score and outline it best. The best of them
    is to score its IoU, and the others less.

    Args:
        logits, boxes, points: (P, classes), (P, 4) and (P, 2) for the P cells of all levels.
        reach: A cell this near to an object's centre is inside it, however small the object.

    Returns:
        The scores (P, classes) and the boxes (P, 4) to learn.
    """
    true, labels = target["boxes"], target["labels"]
    if not len(true):
        return torch.zeros_like(logits), boxes.clone()
    centres, halves = (true[:, :2] + true[:, 2:]) / 2, (true[:, 2:] - true[:, :2]) / 2
    inside = ((points - centres[:, None]).abs() <= halves.clamp(min=reach)[:, None]).all(2)
    overlaps = box_iou(true, boxes) * inside
    fit = logits.sigmoid().T[labels] ** _SCORE_POWER * overlaps**_OVERLAP_POWER
    chosen = fit >= fit.topk(min(_CELLS, len(points))).values[:, -1:]
    owners = (overlaps * chosen).argmax(0)
    chosen &= torch.arange(len(true), device=true.device)[:, None] == owners
    fit, best_overlap = fit * chosen, (overlaps * chosen).amax(1, keepdim=True)
    quality = (fit / fit.amax(1, keepdim=True).clamp(min=1e-20) * best_overlap).amax(0)
    if "weights" in target:
        quality = quality * target["weights"][owners]
    scores = torch.zeros_like(logits).scatter_(1, labels[owners, None], quality[:, None])
    return scores, true[owners]


@full_precision
def aligned_losses(
    logits: Tensor, boxes: Tensor, points: Tensor, targets: Sequence[Target], reach: float
) -> dict[str, Tensor]:
    """The quality focal loss (Li et al., 2020), GIoU, and L1 on the log distances to the sides."""

    def log_distances(corners: Tensor) -> Tensor:
        distances = torch.cat([points - corners[..., :2], corners[..., 2:] - points], 2)
        return (distances.relu() + 2).log()

    found = (assign(own, b, points, t, reach) for own, b, t in zip(logits, boxes, targets))
    scores, true = map(torch.stack, zip(*found))
    quality = scores.sum(2)
    entropy = F.binary_cross_entropy_with_logits(logits, scores, reduction="none")
    terms = {
        "class": entropy * (logits.sigmoid() - scores).square(),
        "box": quality * generalized_box_iou_loss(boxes, true),
        "sides": quality * (log_distances(boxes) - log_distances(true)).abs().mean(2),
    }
    total = quality.sum().clamp(min=1)
    return {name: _WEIGHTS[name] * term.sum() / total for name, term in terms.items()}
