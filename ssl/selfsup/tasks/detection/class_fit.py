"""New class layers for a trained DETR-style detector, from a few labelled images.

Each new class starts as a blend of the earlier classes that the detector took its boxes for. The
layer that gives the final scores is then corrected by a logistic regression on the queries.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

_PENALTY = 100.0  # on the squared correction, against the summed loss of all queries


class Queries(NamedTuple):
    """One image's queries under the earlier classes, and its true `boxes` and `labels`."""

    features: Tensor
    logits: Tensor
    boxes: Tensor
    truth: Mapping[str, Tensor]


@dataclass
class ClassLayers:
    """The tensors of a head that have a row for each of `classes`, and perhaps a last for none."""

    classes: Sequence[str]
    state: dict[str, Tensor]

    def blended(self, shares: Tensor) -> dict[str, Tensor]:
        """The tensors for new classes, each made of the earlier ones by a row of `shares`."""
        count = len(self.classes)
        return {
            key: torch.cat([shares @ rows[:count].float(), rows[count:].float()])
            for key, rows in self.state.items()
        }


def targets_of(image: Queries, chances: Tensor, count: int) -> Tensor:
    """(queries, count). Each true box gets one query, whose target grows with their overlap.

    So the scores rank well-placed boxes first, which is what average precision rewards.
    """
    overlaps = box_iou(image.boxes, image.truth["boxes"].cpu()).nan_to_num()
    # Of several queries on one object, take the one that the detector has learned to speak with.
    fitness = overlaps * (1 + chances.sum(1, keepdim=True).clamp(max=1))
    rows, columns = map(torch.from_numpy, linear_sum_assignment(fitness.numpy(), maximize=True))
    targets = torch.zeros(len(overlaps), count)
    quality = (2 * overlaps[rows, columns] - 0.8).clamp(0, 1)
    targets[rows, image.truth["labels"].cpu().long()[columns]] = quality
    return targets


def fitted_layers(
    earlier: ClassLayers,
    classes: Sequence[str],
    final: str,
    images: Sequence[Queries],
    has_background: bool,
) -> dict[str, Tensor]:
    """`earlier.state` for `classes`. `final` names the layer that took the queries' features."""
    features = torch.cat([image.features for image in images])
    logits = torch.stack([image.logits for image in images])
    chances = logits.softmax(2)[..., :-1] if has_background else logits.sigmoid()
    targets = torch.cat([targets_of(*pair, len(classes)) for pair in zip(images, chances)])
    namesakes = [[new.lower() == old.lower() for old in earlier.classes] for new in classes]
    votes = targets.T @ chances.flatten(0, 1) + torch.tensor(namesakes) + 1e-6
    is_refit = tuple(classes) == tuple(earlier.classes)
    state = earlier.state if is_refit else earlier.blended(F.normalize(votes, p=1))
    keys = f"{final}.weight", f"{final}.bias"
    # D-FINE adds a term for the box's quality to all the logits of a query.
    added = logits.flatten(0, 1) - F.linear(features, *(earlier.state[key].float() for key in keys))
    if has_background:
        targets = torch.cat([targets, 1 - targets.sum(1, keepdim=True)], 1)
    loss = F.cross_entropy if has_background else F.binary_cross_entropy_with_logits
    start = state[keys[0]], state[keys[1]]
    corrected = _regression(features, added.mean(1, keepdim=True), targets, *start, loss)
    return state | dict(zip(keys, corrected))


def _regression(
    features: Tensor, offsets: Tensor, targets: Tensor, weight: Tensor, bias: Tensor, loss: Any
) -> tuple[Tensor, Tensor]:
    """A linear layer that fits `targets`, and stays near a multiple of `weight`."""
    mean, spread = features.mean(0), features.std(0).mean().clamp(min=1e-6)
    centred, usual = features - mean, weight @ mean + bias
    scale, change, shift = torch.ones(1), torch.zeros_like(weight), torch.zeros_like(bias)
    unknowns = [part.requires_grad_() for part in (scale, change, shift)]
    solver = torch.optim.LBFGS(
        unknowns, max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def layer() -> tuple[Tensor, Tensor]:
        return (
            scale * weight + change / spread,
            scale * usual + 10 * shift,
        )  # 10: it converges sooner

    def objective() -> Tensor:
        solver.zero_grad()
        error = loss(F.linear(centred, *layer()) + offsets, targets, reduction="sum")
        penalty = _PENALTY / 2 * change.square().sum() + (scale - 1) ** 2 + shift.square().sum()
        total = (error + penalty.sum()) / len(targets)
        total.backward()
        return total

    solver.step(objective)
    new_weight, new_bias = (part.detach() for part in layer())
    return new_weight, new_bias - new_weight @ mean
