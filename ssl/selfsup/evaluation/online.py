"""A linear classifier that learns from a stream of batches whose features keep changing."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

_RATE = 30.0  # over the feature length
_FORGETTING = 0.2  # of the features' mean and variance, each batch


def _one_hot(numbers: Tensor, count: int) -> Tensor:
    return (numbers[:, None] == torch.arange(count, device=numbers.device)).float()


class OnlineLinear:
    """Softmax regression by SGD, with no autograd and no random numbers.

    There are two heads, and each is scored on the images that only the other learns from. One
    head would memorise a small set within a few epochs.
    """

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.state: dict[str, Tensor] = {}

    def step(self, features: Tensor, labels: Tensor, halves: Tensor) -> Tensor:
        """The batch's accuracy in percent. `halves` is 0 or 1, the same for an image each time."""
        inputs = F.pad(self._standardised(features.float().nan_to_num(0, 0, 0)), (0, 1), value=1)
        if "weight" not in self.state:
            self.state["weight"] = inputs.new_zeros(2, inputs.shape[1], self.classes)
        weight = self.state["weight"]
        logits, own = inputs @ weight, _one_hot(halves, 2).T[..., None]
        errors = (logits.softmax(2) - _one_hot(labels, self.classes)) * own
        weight -= inputs.T @ errors * (_RATE / inputs.shape[1] / own.sum(1, True).clamp_min(8))
        unseen = (logits * (1 - own)).sum(0)
        right = (unseen >= unseen.gather(1, labels[:, None])).sum(1) == 1  # a tie is a miss
        return 100 * right.float().mean()

    def _standardised(self, features: Tensor) -> Tensor:
        state = self.state = {key: value.to(features.device) for key, value in self.state.items()}
        mean = features.mean(0)
        centred = features - state.setdefault("mean", mean).lerp_(mean, _FORGETTING)
        variance = centred.square().mean(0)
        variance = state.setdefault("variance", variance).lerp_(variance, _FORGETTING)
        return centred * (variance + 0.1 * variance.mean() + 1e-30).rsqrt()
