"""The base of everything that trains: pretraining methods, classifiers and detectors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import torch
from mmengine.model import BaseModel
from torch import Tensor

from selfsup.backbones.base import Backbone
from selfsup.backbones.unused import tie_to_graph
from selfsup.models.build import build_backbone
from selfsup.models.training_data import TrainingData
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.seen import Seen


class Model(BaseModel):
    """A backbone and whatever trains it. Subclasses write `loss`.

    Whatever the loss depends on between steps must be a parameter or a buffer, equal on all
    processes: checkpoints hold the first process's `state_dict` and nothing else of the model.
    The engine seeds torch's generator before each step from (seed, process, iteration).

    Attributes:
        progress: The share of training that is done, 0 to 1, set before each step.
        thaw: The share of the run before the backbone learns. See `engine/thawing.py`.
        seen_images: What it learns from, and what its start and its teacher did.
        task_name: The registered `Task` that says how this kind of model is fed and scored.
        result_key: The submodule that is validated and exported.
    """

    task_name = "features"
    result_key = "backbone"
    thaw = 0.0
    seen_images: Seen = Seen()
    mean: Tensor
    inverse_std: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone | Mapping[str, Any] | str,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone if isinstance(backbone, Backbone) else build_backbone(backbone)
        self.preprocessing = Preprocessing.from_dict(preprocessing or {})
        self.progress = 0.0
        mean, gain = map(torch.from_numpy, self.preprocessing.affine())
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("inverse_std", gain, persistent=False)

    @property
    def result(self) -> Backbone:
        return cast(Backbone, self.get_submodule(self.result_key))

    def init_weights(self) -> None:
        """Nothing: constructors initialise, and mmengine's pass would undo pretrained weights."""

    def normalize(self, images: Tensor) -> Tensor:
        """uint8 or uint16 images as normalised floats. Floats are taken as normalised already."""
        if images.is_floating_point():
            return images
        mean, scale = self.mean, self.inverse_std
        if images.is_cpu and not torch.jit.is_tracing():
            # A whole row of them: broadcast over channels-last, the inner loop has 3 elements.
            rows = (value.expand(1, -1, 1, images.shape[-1]) for value in (mean, scale))
            mean, scale = (row.contiguous(memory_format=torch.channels_last) for row in rows)
        floats = images.to(mean.dtype)
        return (floats.div_(257) if images.dtype == torch.uint16 else floats).sub_(mean).mul_(scale)

    def forward(  # type: ignore[override]
        self, inputs: Any, labels: Any = None, mode: str = "tensor", **extras: Any
    ) -> Any:
        """Run a batch: `inputs` is one (N, C, H, W) tensor, or a list with one for each view."""
        if isinstance(inputs, Tensor):
            inputs = self.normalize(inputs)
        else:
            inputs = [self.normalize(view) for view in inputs]
        if mode == "loss":
            return self.loss(inputs, labels, **extras)
        if mode == "tensor":
            return self.extract_feat(inputs)
        if mode == "test":
            return self.test(inputs)
        if mode == "predict":
            return self.predict(inputs, **extras)
        raise ValueError(f"mode must be 'loss', 'tensor', 'test' or 'predict', not {mode!r}")

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        """The objective under `loss`. Other keys hold scalars that are only logged."""
        raise NotImplementedError

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """The backbone's maps. No gradient reaches it before the share `thaw` of the run."""
        if not self.training or self.progress >= self.thaw:
            return self.backbone.feature_maps(images)
        with torch.no_grad():
            maps = self.backbone.feature_maps(images)
        return tie_to_graph(maps, self.backbone)

    def extract_feat(self, images: Tensor) -> Tensor:
        return self.result(images)

    def test(self, images: Tensor) -> dict[str, Tensor]:
        """What ValidateHook hands to a data set's `evaluate`."""
        return {"features": self.extract_feat(images)}

    def predict(self, inputs: Any, **extras: Any) -> Any:
        return self.test(inputs)

    def rate_factor(self, name: str) -> float:
        """What the learning rate of the parameter `name` is multiplied by."""
        return 1.0

    def full_rate_iters(self) -> int:
        """A run of fewer iterations learns at that share of the rate."""
        return 0

    def after_loading_weights(self) -> None:
        """Called once pretrained weights are in `backbone`. Teachers copy them here."""

    def initialize_from_data(self, data: TrainingData) -> None:
        """Called on all processes before the model is wrapped, in a resumed run too.

        Work on the whole set belongs here, such as a head that starts in closed form.
        """

    def before_training(self) -> None:
        """Called on the training device before the first step, in a resumed run too."""

    def after_step(self) -> None:
        """Called without gradients after each optimiser step. Teachers move here."""

    def after_training(self) -> None:
        """Called once after the last step, for checks."""
