"""Faster R-CNN (Ren et al., 2015) and Mask R-CNN (He et al., 2017), on a feature pyramid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from selfsup.registry import MODELS
from selfsup.tasks.detection.detector import Anchors, Detector, NoBackbone, Target

_TERMS = {
    "loss_objectness": "rpn_class",
    "loss_rpn_box_reg": "rpn_box",
    "loss_classifier": "class",
    "loss_box_reg": "box",
    "loss_mask": "mask",
}


def _in_fp32(module: Any, inputs: Any, output: Any) -> Any:
    """A forward hook: torchvision computes losses and boxes in whatever type a head returns."""
    if isinstance(output, Tensor):
        return output.float()
    return type(output)(_in_fp32(module, inputs, item) for item in output)


@MODELS.register_module()
class FasterRCNN(Detector):
    """Region proposals, then a box head on features pooled inside each.

    Args:
        hidden: Width of the box head's two layers.
        proposals: Kept for each image, in training and at test time.
        sampled: Proposals of each image that the box head trains on.
    """

    extra_levels = "pool"

    def __init__(
        self,
        *,
        strides: Sequence[int] = (4, 8, 16, 32, 64),
        anchor_scales: Sequence[float] = (8,),
        anchor_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        hidden: int = 1024,
        proposals: Sequence[int] = (2000, 1000),
        sampled: int = 512,
        score_threshold: float = 0.05,
        nms_threshold: float = 0.5,
        max_detections: int = 100,
        **detector: Any,
    ) -> None:
        super().__init__(strides=strides, **detector)
        in_training, in_testing = proposals
        self.network = faster_rcnn.FasterRCNN(
            NoBackbone(self.channels),
            rpn_anchor_generator=Anchors(self.strides, anchor_scales, anchor_ratios),
            rpn_pre_nms_top_n_train=in_training,
            rpn_post_nms_top_n_train=in_training,
            rpn_pre_nms_top_n_test=in_testing,
            rpn_post_nms_top_n_test=in_testing,
            box_roi_pool=self._pooler(7),
            box_head=faster_rcnn.TwoMLPHead(self.channels * 7**2, hidden),
            box_predictor=faster_rcnn.FastRCNNPredictor(hidden, len(self.classes) + 1),
            box_batch_size_per_image=sampled,
            box_score_thresh=score_threshold,
            box_nms_thresh=nms_threshold,
            box_detections_per_img=max_detections,
        )
        self.network.rpn.head.register_forward_hook(_in_fp32)
        self.network.roi_heads.box_predictor.register_forward_hook(_in_fp32)

    def _pooler(self, size: int) -> MultiScaleRoIAlign:
        strides = [stride for stride in self.strides if stride <= 32]
        pooler = MultiScaleRoIAlign([str(i) for i in range(len(strides))], size, sampling_ratio=2)
        # Left alone it guesses the strides from the first batch, wrongly if that is mostly padding.
        pooler.scales = [1 / stride for stride in strides]
        pooler.map_levels = LevelMapper(int(math.log2(strides[0])), int(math.log2(strides[-1])))
        return pooler

    def _run(
        self, images: ImageList, features: list[Tensor], targets: list[Target] | None
    ) -> tuple[list[Target], dict[str, Tensor]]:
        levels = {str(index): level for index, level in enumerate(features)}
        proposals, first = self.network.rpn(images, levels, targets)
        levels = {name: level.float() for name, level in levels.items()}
        found, second = self.network.roi_heads(levels, proposals, images.image_sizes, targets)
        return found, {**first, **second}

    def loss_terms(
        self, images: ImageList, features: list[Tensor], targets: list[Target]
    ) -> dict[str, Tensor]:
        # In torchvision's R-CNN heads, class 0 is the background.
        targets = [{**target, "labels": target["labels"] + 1} for target in targets]
        return {_TERMS[k]: v for k, v in self._run(images, features, targets)[1].items()}

    def detect(self, images: ImageList, features: list[Tensor]) -> list[Target]:
        found, _ = self._run(images, features, None)
        for item in found:
            item["labels"] = item["labels"] - 1
            if "masks" in item:
                item["masks"] = item["masks"][:, 0]
        return found


@MODELS.register_module()
class MaskRCNN(FasterRCNN):
    """Faster R-CNN with a head of `mask_convs` convolutions that draws a mask in each box."""

    has_masks = True

    def __init__(self, *, mask_convs: int = 4, **detector: Any) -> None:
        super().__init__(**detector)
        heads, width = self.network.roi_heads, self.channels
        heads.mask_roi_pool = self._pooler(14)
        heads.mask_head = mask_rcnn.MaskRCNNHeads(width, (width,) * mask_convs, 1)
        heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(width, width, len(self.classes) + 1)
        heads.mask_predictor.register_forward_hook(_in_fp32)
