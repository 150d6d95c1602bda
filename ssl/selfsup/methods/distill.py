"""Feature distillation from a frozen, pretrained teacher.

The cosine losses on pooled and on patch features are AM-RADIO's (Ranzinger et al., 2023,
arXiv:2312.06709). The loss on similarities is SEED's (Fang et al., 2021, arXiv:2101.04731).
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.console import logger
from selfsup.errors import SelfsupError
from selfsup.methods.base import Method, check_positive, check_sizes, check_weights
from selfsup.methods.distill_teacher import (
    FrozenTeacher,
    TeacherFeatures,
    input_size,
    warn_if_weaker,
)
from selfsup.models.fuse import for_inference
from selfsup.models.training_data import TrainingData
from selfsup.ops import ranks
from selfsup.ops.losses import mean_cosine
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS
from selfsup.weights.load import load_backbone

_SAMPLE = 2048  # images used for the teacher's centre, the anchors and the head's start


@full_precision
def similarity_loss(
    predicted: Tensor, targets: Tensor, anchors: Tensor, temperature: float
) -> Tensor:
    """The KL divergence between how the teacher and the student rank the unit `anchors`."""
    student, teacher = (
        (F.normalize(rows, dim=1) @ anchors.T / temperature).log_softmax(1)
        for rows in (predicted, targets)
    )
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def ridge(inputs: Tensor, targets: Tensor, strength: float = 0.1) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias. The penalty is `strength` times the mean eigenvalue."""
    inputs, targets = inputs.double(), targets.double()
    centred = inputs - inputs.mean(0)
    gram = centred.T @ centred
    gram.diagonal().add_(strength * gram.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(gram, centred.T @ targets).T
    return weight.float(), (targets.mean(0) - weight @ inputs.mean(0)).float()


@MODELS.register_module()
class Distill(Method):
    """A linear layer on the student's features predicts the teacher's.

    The teacher is opened when training starts, so loading a checkpoint never fetches it.

    Args:
        teacher: Any WEIGHTS.
        teacher_size: Side of the teacher's input. None: the student's, but no less than half the
            size that the teacher was trained at (112 px for most), and no more than that size.
        teacher_scale: Multiplies the student's size in that default.
        max_teacher_dim: Outputs of the linear layer, which is made before the teacher is known.
            A narrower teacher uses the first ones.
        targets: 'view': the teacher's features of the student's own view. 'image': its centred
            features of the unaugmented image, which are cached. The layer then starts in closed
            form if the student is pretrained, and the data set must be `indexed`.
        similarity_weight, temperature: Of `similarity_loss`, which needs 'image' targets.
        patch_weight: Of a cosine loss between the two feature maps, for dense tasks. The teacher
            then runs at every step.
    """

    centre: Tensor
    anchors: Tensor

    def __init__(
        self,
        *,
        teacher: str | Path = "hf:facebook/dinov2-small",
        teacher_size: int | None = None,
        teacher_scale: float = 1.0,
        max_teacher_dim: int = 2048,
        targets: str = "view",
        cosine_weight: float = 1.0,
        similarity_weight: float = 0.0,
        temperature: float = 0.07,
        patch_weight: float = 0.0,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_sizes(teacher_size=teacher_size, max_teacher_dim=max_teacher_dim)
        check_positive(temperature=temperature, teacher_scale=teacher_scale)
        check_weights(
            cosine_weight=cosine_weight,
            similarity_weight=similarity_weight,
            patch_weight=patch_weight,
        )
        if not isinstance(teacher, str | Path) or not teacher:
            raise SelfsupError(
                f"Distill needs --teacher WEIGHTS, but model.teacher is {teacher!r}."
            )
        if targets not in ("view", "image"):
            raise SelfsupError(f"model.targets must be 'view' or 'image', but is {targets!r}.")
        if similarity_weight and targets == "view":
            raise SelfsupError("With model.targets='view', set model.similarity_weight=0.")
        self.teacher_weights, self.teacher_size, self.targets = str(teacher), teacher_size, targets
        self.cosine_weight, self.patch_weight = cosine_weight, patch_weight
        self.teacher_scale = teacher_scale
        self.similarity_weight, self.temperature = similarity_weight, temperature
        self.projector = nn.Linear(self.backbone.out_features, max_teacher_dim)
        if patch_weight:
            # A conv net's last cells are too coarse to say much about places on their own.
            widths = self.backbone.channels[-1 if self.backbone.has_tokens else -2 :]
            self.levels, self.patch_projector = len(widths), nn.Linear(sum(widths), max_teacher_dim)
        self._teacher: FrozenTeacher | None = None
        self._features: TeacherFeatures | None = None

    def before_training(self) -> None:
        self._open_teacher()

    def _open_teacher(self) -> FrozenTeacher:
        if self._teacher is not None:
            return self._teacher
        backbone = load_backbone(self.teacher_weights)
        if backbone.out_features > self.projector.out_features:
            raise SelfsupError(
                f"The teacher {self.teacher_weights} has {backbone.out_features} features. "
                f"Add --cfg-options model.max_teacher_dim={backbone.out_features}."
            )
        device = self.projector.weight.device
        wanted = round(self.teacher_scale * self.preprocessing.image_size)
        size = input_size(backbone, wanted, self.teacher_size)
        self._teacher = FrozenTeacher(backbone, self.preprocessing, size, device)
        logger.info(f"Teacher: {self.teacher_weights} at {self._teacher.size} px.")
        return self._teacher

    @torch.no_grad()
    def initialize_from_data(self, data: TrainingData) -> None:
        with ranks.together():
            teacher = self._open_teacher()
        student = for_inference(self.backbone)
        if data.from_weights:
            ranks.from_first(lambda: warn_if_weaker(teacher, student, data))
        if self.targets == "view":
            return
        self._features, sample = TeacherFeatures(teacher, data), data.sample(_SAMPLE)
        targets = self._features.of(sample).float()
        readable = targets.any(1)
        centre = targets[readable].mean(0)
        anchors = F.normalize(targets[readable] - centre, dim=1)
        self.register_buffer("centre", centre.to(data.device), persistent=False)
        self.register_buffer("anchors", anchors.to(data.device), persistent=False)
        if data.from_weights:
            inputs = data.map(lambda pixels: data.encode(student, pixels), sample, "student")
            weight, bias = ranks.from_first(lambda: ridge(inputs[readable], anchors))
            # The cosine loss ignores scale, so use a fresh layer's, which suits the usual rates.
            scale = self.projector.weight.std().cpu() / weight.std().clamp_min(1e-12)
            self.projector.weight[: len(weight)] = weight * scale
            self.projector.bias[: len(bias)] = bias * scale

    def rate_factor(self, name: str) -> float:
        return 0.1 if self.targets == "image" and name.startswith("projector.") else 1.0

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        views, teacher = self.views(inputs, 1, or_more=True), self._open_teacher()
        terms: dict[str, Tensor] = {}
        if self.patch_weight:
            features, seen, patches = zip(*map(self._with_patches, views))
            terms["patch"] = torch.stack(patches).mean()
        else:
            features = tuple(self.backbone(view) for view in views)
            seen = tuple(teacher(view) for view in views if self.targets == "view")
        targets = torch.cat(seen) if self.targets == "view" else self._of_images(extras, len(views))
        predicted = _project(self.projector, torch.cat(features), targets.shape[1])
        terms["cosine"] = 1 - mean_cosine(predicted, targets)
        if self.similarity_weight:
            terms["similarity"] = similarity_loss(
                predicted, targets, self.anchors, self.temperature
            )
        loss: Any = sum(getattr(self, f"{name}_weight") * value for name, value in terms.items())
        return {"loss": loss, **(terms if len(terms) > 1 else {})}

    def _of_images(self, extras: dict[str, Any], views: int) -> Tensor:
        if self._features is None or "indices" not in extras:
            raise SelfsupError(
                "model.targets='image' needs selfsup's Runner and train_dataloader.dataset.indexed"
                "=True. With a data set of your own, set model.targets='view'."
            )
        return (self._features[extras["indices"]].float() - self.centre).repeat(views, 1)

    def _with_patches(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The student's and the teacher's pooled features, and the loss between their maps."""
        features, maps = self.backbone.features_and_maps(view)
        pooled, wanted = self._open_teacher().with_patches(view)
        size = maps[-self.levels].shape[2:]
        *own, wanted = (
            F.interpolate(each, size, mode="bilinear") for each in (*maps[-self.levels :], wanted)
        )
        cells, wanted = (
            each.permute(0, 2, 3, 1).flatten(0, 2) for each in (torch.cat(own, 1), wanted)
        )
        predicted = _project(self.patch_projector, cells, wanted.shape[1])
        # Centre the targets, so that the loss is about what differs between patches.
        return features, pooled, 1 - mean_cosine(predicted, wanted - wanted.mean(0))


def _project(layer: nn.Linear, rows: Tensor, width: int) -> Tensor:
    return F.linear(rows, layer.weight[:width], layer.bias[:width])
