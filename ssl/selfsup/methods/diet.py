"""DIET: Balestriero, "Unsupervised Learning on a DIET", 2023 (arXiv:2302.10260)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.errors import SelfsupError
from selfsup.methods.base import Method, check_positive, check_shares
from selfsup.models.fuse import for_inference
from selfsup.models.training_data import TrainingData
from selfsup.registry import MODELS

_MOST_WEIGHTS = 2**28  # in the head: 4 GB with gradients and Adam's moments


@MODELS.register_module()
class DIET(Method):
    """Each image is a class of its own, told from the others by a linear layer.

    Features are normalised first. From pretrained weights they are also centred, and an image's
    row of the layer starts as its own feature, so that the first gradients already make sense.
    """

    centre: Tensor

    def __init__(
        self, *, temperature: float = 0.1, label_smoothing: float = 0.3, **model: Any
    ) -> None:
        super().__init__(**model)
        check_positive(temperature=temperature)
        check_shares(label_smoothing=label_smoothing)
        self.temperature, self.label_smoothing = temperature, label_smoothing
        width, images = self.backbone.out_features, self.dataset_size
        if not images or width * images > _MOST_WEIGHTS:
            raise SelfsupError(
                f"DIET keeps {width} weights for each image, so it takes 1 to "
                f"{_MOST_WEIGHTS // width:,} images, not {images}. Use simclr or distill."
            )
        self.classifier = nn.Linear(width, images, bias=False)
        self.register_buffer("centre", torch.zeros(width))

    @torch.no_grad()
    def initialize_from_data(self, data: TrainingData) -> None:
        if len(data) != self.dataset_size:
            raise SelfsupError(
                f"DIET has a class for each of {self.dataset_size:,} images, and there are now "
                f"{len(data):,}. Restore them, or start a new run from this one with --weights."
            )
        if data.from_weights:
            backbone, every = for_inference(self.backbone), np.arange(len(data))
            features = data.map(lambda pixels: data.encode(backbone, pixels), every, "features")
            self.centre.copy_(features.mean(0))
            self.classifier.weight.copy_(F.normalize(features - features.mean(0)))

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        if "indices" not in extras:
            raise SelfsupError("DIET needs train_dataloader.dataset.indexed=True.")
        views = self.views(inputs, 1, or_more=True)
        features = torch.cat([self.backbone(view) for view in views]).float()
        logits = self.classifier(F.normalize(features - self.centre)).float() / self.temperature
        own = extras["indices"].repeat(len(views))
        return {"loss": F.cross_entropy(logits, own, label_smoothing=self.label_smoothing)}
