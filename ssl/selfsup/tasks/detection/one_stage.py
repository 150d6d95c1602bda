"""FCOS (Tian et al., 2019) and RetinaNet (Lin et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import fcos, retinanet
from torchvision.models.detection.image_list import ImageList

from selfsup.errors import SelfsupError
from selfsup.registry import MODELS
from selfsup.tasks.detection.detector import Anchors, Detector, NoBackbone, Target


class _OneStage(Detector):
    def _widen_groups(self) -> None:
        """Give each GroupNorm group two channels or more: a single value cannot be normalised."""
        for module in self.network.modules():
            if isinstance(module, nn.GroupNorm):
                module.num_groups = min(module.num_groups, self.channels // 2)

    def cell_anchors(self) -> list[Tensor]:
        return self.network.anchor_generator.cell_anchors

    def level_outputs(self, images: Tensor) -> list[tuple[Tensor, Target]]:
        """Each level of the pyramid, with the head's outputs for it."""
        return [(level, self.network.head([level])) for level in self.pyramid_features(images)]

    def _outputs(self, features: list[Tensor]) -> dict[str, Tensor]:
        # Losses and box coordinates need fp32 under autocast.
        return {name: value.float() for name, value in self.network.head(features).items()}

    def _anchors_per_level(self, features: list[Tensor]) -> list[int]:
        per_cell = self.network.anchor_generator.num_anchors_per_location()[0]
        return [level.shape[2] * level.shape[3] * per_cell for level in features]

    def detect(self, images: ImageList, features: list[Tensor]) -> list[Target]:
        counts = self._anchors_per_level(features)
        outputs = {name: list(x.split(counts, 1)) for name, x in self._outputs(features).items()}
        anchors = [list(a.split(counts)) for a in self.network.anchor_generator(images, features)]
        return self.network.postprocess_detections(outputs, anchors, images.image_sizes)


@MODELS.register_module()
class FCOS(_OneStage):
    """Anchor-free. Its score is the geometric mean of the class score and the centredness."""

    def __init__(
        self,
        *,
        head_convs: int = 4,
        center_radius: float = 1.5,
        score_threshold: float = 0.2,
        nms_threshold: float = 0.6,
        max_detections: int = 100,
        **detector: Any,
    ) -> None:
        super().__init__(**detector)
        head = fcos.FCOSHead(self.channels, 1, len(self.classes), head_convs)
        # Distances pass a ReLU. From zero, half of them would start without a gradient.
        nn.init.ones_(head.regression_head.bbox_reg.bias)
        self.network = fcos.FCOS(
            NoBackbone(self.channels),
            len(self.classes),
            anchor_generator=Anchors(self.strides, (1,), (1.0,)),
            head=head,
            center_sampling_radius=center_radius,
            score_thresh=score_threshold,
            nms_thresh=nms_threshold,
            detections_per_img=max_detections,
        )
        self._widen_groups()

    def loss_terms(
        self, images: ImageList, features: list[Tensor], targets: list[Target]
    ) -> dict[str, Tensor]:
        anchors = self.network.anchor_generator(images, features)
        counts = self._anchors_per_level(features)
        terms = self.network.compute_loss(targets, self._outputs(features), anchors, counts)
        return {
            "class": terms["classification"],
            "box": terms["bbox_regression"],
            "centerness": terms["bbox_ctrness"],
        }


@MODELS.register_module()
class RetinaNet(_OneStage):
    """A cell has an anchor for each of `anchor_scales` (times its stride) and `anchor_ratios`."""

    def __init__(
        self,
        *,
        head_convs: int = 4,
        head_norm: bool = False,
        anchor_scales: Sequence[float] = (4, 4 * 2 ** (1 / 3), 4 * 2 ** (2 / 3)),
        anchor_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        score_threshold: float = 0.05,
        nms_threshold: float = 0.5,
        max_detections: int = 100,
        **detector: Any,
    ) -> None:
        super().__init__(**detector)
        if not 0 <= head_convs <= 4:
            raise SelfsupError(f"RetinaNet's head_convs is 0 to 4, not {head_convs}.")
        head = retinanet.RetinaNetHead(
            self.channels,
            len(anchor_scales) * len(anchor_ratios),
            len(self.classes),
            norm_layer=partial(nn.GroupNorm, 32) if head_norm else None,
        )
        for tower in (head.classification_head, head.regression_head):
            tower.conv = tower.conv[:head_convs]
        self.network = retinanet.RetinaNet(
            NoBackbone(self.channels),
            len(self.classes),
            anchor_generator=Anchors(self.strides, anchor_scales, anchor_ratios),
            head=head,
            score_thresh=score_threshold,
            nms_thresh=nms_threshold,
            detections_per_img=max_detections,
        )
        self._widen_groups()

    def loss_terms(
        self, images: ImageList, features: list[Tensor], targets: list[Target]
    ) -> dict[str, Tensor]:
        anchors = self.network.anchor_generator(images, features)
        terms = self.network.compute_loss(targets, self._outputs(features), anchors)
        return {"class": terms["classification"], "box": terms["bbox_regression"]}
