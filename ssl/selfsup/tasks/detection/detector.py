"""What the detectors share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FeaturePyramidNetwork

from selfsup.errors import SelfsupError
from selfsup.models.freeze import checked_thaw
from selfsup.models.model import Model
from selfsup.tasks.detection.pyramid import Pyramid

Target = dict[str, Tensor]


class Anchors(AnchorGenerator):
    """torchvision's anchors at the pyramid's true strides, always in fp32.

    The stock generator divides the image's size by the grid's, which moves the anchors of levels
    that do not divide it, and follows the features into half precision.
    """

    def __init__(
        self, strides: Sequence[int], scales: Sequence[float], ratios: Sequence[float]
    ) -> None:
        sizes = tuple(tuple(stride * scale for scale in scales) for stride in strides)
        super().__init__(sizes, (tuple(ratios),) * len(strides))
        self.strides = tuple(strides)

    def forward(self, image_list: ImageList, feature_maps: list[Tensor]) -> list[Tensor]:
        self.cell_anchors = [a.to(feature_maps[0].device) for a in self.cell_anchors]  # type: ignore[has-type]
        grids = [level.shape[-2:] for level in feature_maps]
        anchors = torch.cat(self.grid_anchors(grids, [(s, s) for s in self.strides]))
        return [anchors] * len(image_list.image_sizes)


class NoBackbone(nn.Identity):
    """A placeholder for a torchvision detector's backbone. The real one is `Detector.backbone`."""

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels


class BoxModel(Model):
    """What every detector has. Subclasses write `loss` and `predict` as `Detector` describes them.

    Inputs come resized, and padded at the bottom and right. `sizes` gives each image's (height,
    width) within the batch; what lies outside it is set to the mean colour.

    Args:
        classes, category_ids: Names and original ids of the classes, filled in from the data.
    """

    task_name = "detection"

    has_masks = False
    size_divisor = 32

    def __init__(
        self, *, classes: Sequence[str], category_ids: Sequence[int] | None = None, **model: Any
    ) -> None:
        super().__init__(**model)
        self.classes = tuple(classes)
        self.category_ids = tuple(category_ids or range(1, len(self.classes) + 1))
        if not self.classes or len(self.category_ids) != len(self.classes):
            raise SelfsupError("A detector needs classes, and one category id for each.")

    def limit_detections(self, count: int) -> None:
        """Keep up to `count` detections in each image, instead of the recipe's number."""
        raise NotImplementedError

    def _image_list(self, images: Tensor, sizes: Sequence[Sequence[int]] | None) -> ImageList:
        height, width = images.shape[-2:]
        shapes = [(int(h), int(w)) for h, w in sizes or [(height, width)] * len(images)]
        images = F.pad(images, (0, -width % self.size_divisor, 0, -height % self.size_divisor))
        for image, (rows, columns) in zip(images, shapes):
            image[:, rows:] = 0
            image[:, :, columns:] = 0
        return ImageList(images, shapes)


class Detector(BoxModel):
    """A backbone, a pyramid, and the heads of a torchvision detector in `network`.

    Args:
        channels: Width of the pyramid and the heads.
        strides: The pyramid's levels.
        thaw: The share of the run before the backbone begins to learn. A step without it takes
            under half the time, and a new head needs many steps.
    """

    network: Any
    extra_levels = "conv"
    fusion: type[nn.Module] = FeaturePyramidNetwork

    def __init__(
        self,
        *,
        channels: int = 256,
        strides: Sequence[int] = (8, 16, 32, 64, 128),
        thaw: float = 0.0,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        self.thaw = checked_thaw(thaw)
        if channels < 32 or channels % 32:
            raise SelfsupError(f"model.channels must be a multiple of 32, not {channels}.")
        self.channels = channels
        self.pyramid = Pyramid(
            self.backbone.channels,
            self.backbone.strides,
            channels=channels,
            strides=strides,
            extra=self.extra_levels,
            fusion=self.fusion,
        )
        self.strides = self.pyramid.strides
        self.size_divisor = self.pyramid.size_divisor

    def pyramid_features(self, images: Tensor) -> list[Tensor]:
        """One map for each stride, from normalised images whose sides `size_divisor` divides."""
        return self.pyramid(self.feature_maps(self.pyramid.scale_input(images)))

    def limit_detections(self, count: int) -> None:
        getattr(self.network, "roi_heads", self.network).detections_per_img = count

    def loss(
        self, inputs: Tensor, labels: Any = None, sizes: Any = None, **extras: Any
    ) -> dict[str, Tensor]:
        """`labels` has, for each image, `boxes` (xyxy), `labels` (from 0) and perhaps `masks`."""
        if self.has_masks and "masks" not in labels[0]:
            raise SelfsupError("Mask R-CNN needs train_dataloader.dataset.masks=True.")
        images = self._image_list(inputs, sizes)
        targets = [{k: v.to(inputs.device) for k, v in target.items()} for target in labels]
        terms = self._terms(images, targets)
        logged = {name: value.detach() for name, value in terms.items()}
        return {"loss": torch.stack(list(terms.values())).sum(), **logged}

    def predict(self, inputs: Tensor, sizes: Any = None, **extras: Any) -> list[Target]:
        """For each image: `boxes` (xyxy, input pixels), `scores` and `labels` (from 0).

        Mask R-CNN adds `masks`: (K, 28, 28) probabilities, each spanning its box.
        """
        images = self._image_list(inputs, sizes)
        return self.detect(images, self.pyramid_features(images.tensors))

    def _terms(self, images: ImageList, targets: list[Target]) -> Mapping[str, Tensor]:
        return self.loss_terms(images, self.pyramid_features(images.tensors), targets)

    def loss_terms(
        self, images: ImageList, features: list[Tensor], targets: list[Target]
    ) -> Mapping[str, Tensor]:
        raise NotImplementedError

    def detect(self, images: ImageList, features: list[Tensor]) -> list[Target]:
        raise NotImplementedError
