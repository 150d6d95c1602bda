"""A linear layer on a backbone: the linear protocol of the papers, or fine-tuning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.errors import SelfsupError
from selfsup.models.model import Model
from selfsup.models.training_data import TrainingData
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS


@full_precision
def _supervised_terms(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    if labels.ndim == 1:
        right = logits.argmax(1) == labels
        return {"loss": F.cross_entropy(logits, labels), "top1": 100 * right.float().mean()}
    known = labels >= 0
    errors = F.binary_cross_entropy_with_logits(logits, (labels > 0).to(logits), reduction="none")
    return {"loss": (errors * known).sum() / known.sum().clamp_min(1)}


@dataclass
class Fitted:
    """What CalibrateHook finds besides the temperature. Copies for inference share it.

    Attributes:
        offsets: Added to the logits, after the temperature.
        recall_curves, thresholds: See `decisions.recall_curves` and `decisions.Decider`.
        cross_validated: The scores of a model that has learned from all its labelled images.
        novelty: The buffers of `novelty.Novelty`.
        step: The iteration whose weights all this is for.
    """

    offsets: list[float] | None = None
    recall_curves: dict[str, Any] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    cross_validated: dict[str, float] = field(default_factory=dict)
    novelty: dict[str, Tensor] | None = None
    step: int | None = None


@MODELS.register_module()
class Classifier(Model):
    """Learns from labels: (N,) class indices, or (N, C) with 1 present, 0 absent and -1 unknown.

    Args:
        classes: Class names by index. The engine takes them from the data.
        frozen: Train the linear layer only, with the backbone in eval mode.
        feature_norm: Standardise features first (BatchNorm with no scale or shift), so that one
            learning rate suits backbones whose features differ in size.
        multi_label: Whether an image may have several labels. The engine takes it from the data.
        balanced: Learn as if all classes were equally common, by logit adjustment (Menon et al.,
            2021). It is for one label an image.
        recall: The share of each named class that its threshold is set to find.
        temperature, fitted: What calibrates a deployed model. CalibrateHook fills them in.
    """

    task_name = "classification"
    log_prior: Tensor

    def __init__(
        self,
        *,
        classes: Sequence[str] = (),
        frozen: bool = True,
        feature_norm: bool = False,
        multi_label: bool | None = None,
        balanced: bool = False,
        recall: Mapping[str, float] | None = None,
        temperature: float | None = None,
        fitted: Mapping[str, Any] | None = None,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        if not classes:
            raise SelfsupError(
                "Classifier needs labelled images: use class folders or a list with labels, "
                "and train_dataloader.dataset.labelled=True."
            )
        self.classes, self.frozen = list(classes), frozen
        self.multi_label, self.balanced, self.recall = multi_label, balanced, recall or {}
        self.fitted, self.class_sizes = Fitted(**fitted or {}), [0] * len(self.classes)
        self.calibrate(temperature, self.fitted.offsets)
        self.register_buffer("log_prior", torch.zeros(len(self.classes)), persistent=False)
        width = self.backbone.out_features
        self.norm = nn.BatchNorm1d(width, eps=1e-6, affine=False) if feature_norm else nn.Identity()
        self.head = nn.Linear(width, len(self.classes))
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        if frozen:
            self.backbone.requires_grad_(False).eval()
        self._at_start: dict[str, Tensor] | None = None

    def calibrate(self, temperature: float | None, offsets: list[float] | None = None) -> None:
        if temperature is not None and not temperature > 0:
            raise SelfsupError(f"A Classifier's temperature must be above 0, not {temperature}.")
        self.temperature, self.calibrated = temperature or 1.0, temperature is not None
        self.fitted.offsets = offsets

    def initialize_from_data(self, data: TrainingData) -> None:
        labels = getattr(getattr(data.dataset, "images", None), "labels", None)
        if labels is not None and labels.ndim == 1:
            self.count_classes(torch.tensor(labels))

    def count_classes(self, labels: Tensor) -> None:
        sizes = labels.bincount(minlength=len(self.classes))
        self.class_sizes = sizes.tolist()
        self.weigh_equally(sizes)

    def weigh_equally(self, sizes: Tensor) -> None:
        """The loss adds `log_prior` to the logits, so they need not learn the classes' sizes."""
        if self.balanced:
            self.log_prior.copy_((sizes.clamp_min(1) / sizes.max()).log())

    def train(self, mode: bool = True) -> Classifier:
        super().train(mode)
        if self.frozen:
            self.backbone.eval()
        return self

    def logits(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.backbone(images)))

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        if labels is None:
            raise SelfsupError(
                "Classifier needs labels: set train_dataloader.dataset.labelled=True."
            )
        if self.frozen and self._at_start is None:
            # Taken at the first step, when weights and any checkpoint have been loaded.
            self._at_start = {k: value.clone() for k, value in self.backbone.state_dict().items()}
        views = [inputs] if isinstance(inputs, Tensor) else inputs
        logits = torch.cat([self.logits(view) for view in views])
        return _supervised_terms(logits + self.log_prior, torch.cat([labels] * len(views)))

    def test(self, images: Tensor) -> dict[str, Tensor]:
        logits = self.logits(images) / self.temperature
        return {"head0": logits + logits.new_tensor(self.fitted.offsets or 0)}

    def after_training(self) -> None:
        now = self.backbone.state_dict()
        for key, before in (self._at_start or {}).items():
            if not torch.equal(now[key], before.to(now[key].device)):
                raise SelfsupError(
                    f"The frozen backbone changed during training (backbone.{key}), so these are "
                    "not linear-probe scores. Look for a hook that alters the model or its mode."
                )
