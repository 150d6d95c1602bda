"""What the pretraining methods have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from selfsup.errors import SelfsupError
from selfsup.models.model import Model


class Method(Model):
    """A model that learns from views of unlabelled images.

    Args:
        dataset_size: Number of training images. The engine fills it in.
    """

    def __init__(self, *, dataset_size: int | None = None, **model: Any) -> None:
        super().__init__(**model)
        self.dataset_size = dataset_size

    def head_width(self, given: int | None, most: int = 2048) -> int:
        """`given`, or else a width at which the head costs little compared with the backbone."""
        features = self.backbone.out_features
        return given or min(most, features * (2 if features <= 256 else 4))

    def fit_to_data(self, given: int | None, most: int, share: float) -> int:
        """`given`, or else `share` of the number of training images, up to `most`."""
        if given is not None:
            return given
        return (
            most if self.dataset_size is None else min(most, max(8, int(share * self.dataset_size)))
        )

    def views(self, inputs: Any, count: int, or_more: bool = False) -> list[Tensor]:
        """`inputs` as a list, once it is known to hold the views that this method needs."""
        views = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        if len(views) < count or (len(views) > count and not or_more):
            raise SelfsupError(
                f"{type(self).__name__} needs {'at least ' if or_more else ''}{count} "
                f"view{'s' if count > 1 else ''} of each image, but gets {len(views)}. "
                "Change the counts in train_dataloader.dataset.views."
            )
        return views


def encode_views(
    backbone: Callable[[Tensor], Tensor], head: Callable[[Tensor], Tensor], views: Sequence[Tensor]
) -> Tensor:
    """The (views, N, D) embeddings. Neighbouring views of one size share a forward pass."""
    runs = itertools.groupby(views, key=lambda view: view.shape)
    features = torch.cat([backbone(torch.cat(list(run))) for _, run in runs])
    return head(features).unflatten(0, (len(views), -1))


def _check(values: dict[str, Any], valid: Callable[[Any], bool], wanted: str) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not valid(value):
            raise SelfsupError(f"model.{name} must be {wanted}, but is {value!r}.")


def check_positive(**values: float) -> None:
    _check(values, lambda value: 0 < value < math.inf, "a number above 0")


def check_weights(**values: float) -> None:
    _check(values, lambda value: 0 <= value < math.inf, "a number, 0 or more")


def check_shares(**values: float) -> None:
    _check(values, lambda value: 0 <= value <= 1, "a number from 0 to 1")


def check_sizes(**values: int | None) -> None:
    """None passes: it stands for a size that the method chooses."""
    given = {name: value for name, value in values.items() if value is not None}
    _check(given, lambda value: isinstance(value, int) and value > 0, "a whole number above 0")
