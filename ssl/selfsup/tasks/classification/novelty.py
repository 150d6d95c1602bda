"""How unlike the training images an image is: its distance from the nearest of a sample of them.

The distance is between features of length 1 (Sun et al., 2022), and between the mean and spread of
each channel. Features hardly change with brightness, so alone they take a black image for a plain
one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.evaluation.arrays import all_finite, sample_rows
from selfsup.tasks.features.embedding import forward_all

_FLAGGED = 0.01  # of ordinary images
_FEWEST, _FEWEST_GROUPS = 10, 5
_COPY = 1e-3  # of the typical distance between two images


def traits(features: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """The two descriptions of normalised `images` that are compared."""
    length = features.square().sum(1, keepdim=True).sqrt().clamp(min=1e-12)
    mean = images.mean((2, 3), keepdim=True)
    spread = (images - mean).square().mean((2, 3)).sqrt()
    return features / length, torch.cat([mean.flatten(1), spread], 1)


class Novelty(nn.Module):
    """Gives (N,) distances, scaled so that about one ordinary image in a hundred is above 1."""

    centre: Tensor
    scale: Tensor
    whitening: Tensor
    points: Tensor

    def __init__(self, reference: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, values in reference.items():
            self.register_buffer(name, values)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        return self.distances(*traits(features, images))

    def distances(self, directions: Tensor, colours: Tensor) -> Tensor:
        # Not a matrix product, which an int8 export would round.
        colours = (colours.unsqueeze(2) * self.whitening).sum(1)
        own = torch.cat([directions * self.scale, colours], 1) - self.centre
        others = nn.functional.linear(own, -2 * self.points, self.points.square().sum(1))
        return (others.min(1).values + own.square().sum(1)).clamp(min=0).sqrt()


def fit_reference(
    directions: Tensor, colours: Tensor, groups: np.ndarray | None = None
) -> dict[str, Tensor] | None:
    """The buffers of `Novelty` for these `traits`. None for too few different images."""
    if len(directions) < _FEWEST or not all_finite(directions):
        return None
    directions, colours = directions.double(), colours.double()
    variances, axes = torch.linalg.eigh(colours.T.cov())
    whitening = axes * (variances + 0.01 * variances.mean() + 1e-8).rsqrt()
    parts = [directions, colours @ whitening]
    squares = [torch.cdist(part, part).square() for part in parts]
    # An image's own copies and group are closer than a new image's neighbours will be.
    related = (squares[0] <= _COPY**2 * squares[0].mean()) & (squares[1] <= _COPY**2)
    if groups is not None and len(np.unique(groups)) >= _FEWEST_GROUPS:
        related |= torch.from_numpy(groups[:, None] == groups)
    related.fill_diagonal_(True)
    if related.all(1).any():
        return None

    def nearest(values: Tensor) -> Tensor:
        return values.masked_fill(related, math.inf).amin(1).sqrt()

    units = [nearest(each).quantile(0.95).clamp_min(1e-4) for each in squares]
    distances = nearest(squares[0] / units[0] ** 2 + squares[1] / units[1] ** 2).sort().values
    rank = min(len(distances), math.ceil((1 - _FLAGGED) * (len(distances) + 1)))
    scales = [1 / (unit * distances[rank - 1]) for unit in units]
    points = torch.cat([part * scale for part, scale in zip(parts, scales)], 1)
    centre = points.mean(0)
    reference = {"centre": centre, "scale": scales[0], "whitening": whitening * scales[1]}
    return {key: value.float() for key, value in (reference | {"points": points - centre}).items()}


def survey(
    model: Any, images: ImageSet, settings: DataSettings, final: bool = True, **loading: Any
) -> dict[str, Tensor] | None:
    """`fit_reference` on a sample of `images`, a small one unless the weights are `final`."""
    count = 100 if not final else 1000 if model.preprocessing.image_size <= 96 else 300
    sample = images.subset(sample_rows(len(images), count).numpy())

    def described(pixels: Tensor) -> Tensor:
        inputs = model.normalize(pixels)
        return torch.cat(traits(model.backbone(inputs).float(), inputs.float()), 1)

    rows, kept = forward_all(model, sample, settings, described, **loading)
    width = rows.shape[1] - 2 * model.preprocessing.channels
    groups = None if sample.groups is None else sample.groups[kept.numpy()]
    return fit_reference(rows[:, :width], rows[:, width:], groups)
