"""transformers' DETR, RT-DETR and D-FINE over any backbone, with the library's own losses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert, clip_boxes_to_image

from selfsup.backbones.base import Backbone
from selfsup.backbones.unused import tie_to_graph
from selfsup.console import logger, progress
from selfsup.data.batches.base import Moment
from selfsup.data.batches.boxes import DetectionDataset
from selfsup.errors import SelfsupError
from selfsup.models.fuse import for_inference
from selfsup.models.training_data import TrainingData
from selfsup.ops.device import device_of
from selfsup.ops.precision import Precision, exempt_from_autocast, full_precision, quick_precision
from selfsup.registry import MODELS
from selfsup.tasks.detection import box_ops, class_fit
from selfsup.tasks.detection.detector import BoxModel, Target
from selfsup.weights.detectors import build_network, detector_config, detector_values, strides_of

_LOGGED = ("loss_ce", "loss_vfl", "loss_bbox", "loss_giou")
_FIT_IMAGES = 400
_CLASS_LAYER = "network.class_labels_classifier."
# The first steps blur a trained head's boxes, the more so at a higher rate, and it takes hundreds
# to recover. So a run that is too short for that learns more slowly.
_TRAINED_RATE, _RECOVERY_ITERS = 0.3, 1000


class _Maps(nn.Module):
    """Stands where the library's backbone would, and gives it the maps of ours.

    With `strides`, each comes from the nearest map, which is resampled if need be, as a ViT's is.
    Without, the last map is given as it is.
    """

    def __init__(self, backbone: Backbone, strides: Sequence[int]) -> None:
        super().__init__()
        self._backbone = [backbone]  # in a list, so that its tensors are not saved twice
        self.strides = tuple(strides or backbone.strides[-1:])
        distances = np.abs(np.log2(np.divide.outer(self.strides, backbone.strides)))
        self.levels: list[int] = distances.argmin(1).tolist()
        self.channels = [backbone.channels[level] for level in self.levels]

    def forward(self, images: Tensor, _: Tensor) -> list[tuple[Tensor, Tensor]]:
        (backbone,) = self._backbone
        maps, chosen = backbone.feature_maps(images), []
        for level, stride in zip(self.levels, self.strides):
            size = [side // stride for side in images.shape[2:]]
            same = backbone.strides[level] == stride
            chosen.append(
                maps[level] if same else F.interpolate(maps[level], size, mode="bilinear")
            )
        return [(each, torch.ones_like(each[:, 0], dtype=torch.bool)) for each in chosen]


@MODELS.register_module()
class DETR(BoxModel):
    """A detector of transformers in `network`. Padding is seen as part of the image.

    Args:
        head: WEIGHTS whose neck and head it starts from, or a name in `DETECTORS` for a new one.
        config: transformers' config, filled in from that head.
        options: Keys that replace those of `config`.
        trained: Whether it starts from a whole trained head, and so learns at a lower rate.

    Attributes:
        earlier_classes: The class layers of a head that knew other classes, until `fit_classes`.
    """

    def __init__(
        self,
        *,
        head: str | None = None,
        config: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        trained: bool = False,
        max_detections: int = 100,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        values = detector_values(head, config, options)
        self.has_background = values["model_type"] == "detr"  # its softmax ends with "no object"
        strides = strides_of(values)
        maps = _Maps(self.backbone, strides)
        self.network = build_network(detector_config(values, self.classes, maps.channels))
        self.network.model.backbone = maps
        self.network.loss_function = full_precision(self.network.loss_function)
        for name, module in self.network.named_modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()  # the library's scales start near 0, and learn slowly
            elif ("bbox" in name and hasattr(module, "layers")) or name.endswith(".integral"):
                exempt_from_autocast([module])  # bfloat16 has only 256 steps across an image
        self.trained, self.max_detections = trained, max_detections
        self.earlier_classes: class_fit.ClassLayers | None = None
        # RT-DETR picks its queries among the cells of its maps, so it needs that many cells.
        cells = sum((self.size_divisor / stride) ** 2 for stride in strides)
        blocks = np.sqrt(self.network.config.num_queries / cells) if cells else 0
        self._least_side = self.size_divisor * int(np.ceil(blocks))
        self.train()

    def rate_factor(self, name: str) -> float:
        return _TRAINED_RATE if self.trained else 1.0

    def full_rate_iters(self) -> int:
        return _RECOVERY_ITERS if self.trained else 0

    def limit_detections(self, count: int) -> None:
        self.max_detections = count

    def _padded(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """`images` at no less than the smallest size, and their width, height, width, height."""
        if self._least_side:
            lacking = [self._least_side - side for side in images.shape[2:]]
            rows, columns = ((n + abs(n)) // 2 for n in lacking)  # max(n, 0) would not trace
            images = F.pad(images, (0, columns, 0, rows))
        ones = torch.ones_like(images[0, 0])
        return images, torch.stack([ones[0].sum(), ones[:, 0].sum()] * 2)

    def queries(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's logits, and its box as xyxy in pixels. `size_divisor` divides the sides."""
        images, sides = self._padded(images)
        outputs = self.network(pixel_values=images)
        centres, half = outputs.pred_boxes[..., :2].float(), outputs.pred_boxes[..., 2:].float() / 2
        return outputs.logits.float(), torch.cat([centres - half, centres + half], 2) * sides

    def best(self, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, scores and labels of the best pairs of query and class."""
        scores = logits.softmax(2)[..., :-1] if self.has_background else logits.sigmoid()
        scores, places = box_ops.best(scores.flatten(1), self.max_detections)
        rows, labels = box_ops.divide(places, len(self.classes))
        return box_ops.take(boxes, rows), scores, labels

    def predict(self, inputs: Tensor, sizes: Any = None, **extras: Any) -> list[Target]:
        """For each image: `boxes` (xyxy, input pixels), `scores` and `labels` (from 0)."""
        images = self._image_list(inputs, sizes)
        found = zip(*self.best(*self.queries(images.tensors)), images.image_sizes)
        return [
            {"boxes": clip_boxes_to_image(boxes, size), "scores": scores, "labels": labels}
            for boxes, scores, labels, size in found
        ]

    def loss(
        self, inputs: Tensor, labels: Any = None, sizes: Any = None, **extras: Any
    ) -> dict[str, Tensor]:
        """`labels` has, for each image, `boxes` (xyxy) and `labels` (from 0)."""
        images, sides = self._padded(self._image_list(inputs, sizes).tensors)
        targets = [
            {
                "boxes": box_convert(target["boxes"].to(sides.device) / sides, "xyxy", "cxcywh"),
                "class_labels": target["labels"].to(sides.device, torch.long),
            }
            for target in labels
        ]
        outputs = self.network(pixel_values=images, labels=targets)
        terms = outputs.loss_dict
        logged = {key.removeprefix("loss_"): terms[key].detach() for key in _LOGGED if key in terms}
        return {"loss": tie_to_graph([outputs.loss], self)[0], **logged}

    def initialize_from_data(self, data: TrainingData) -> None:
        if self.earlier_classes is None or not isinstance(data.dataset, DetectionDataset):
            return
        # The fit gains more than steps do, so it may take half of a short budget on one core.
        allowed = (data.seconds or math.inf) / (1.5 if data.dtype is None else 0.5)
        batches = _plain_batches(data.dataset, int(np.clip(allowed, 16, _FIT_IMAGES)))
        self.fit_classes(batches, Precision(data.device.type, data.dtype))
        if self.has_background:  # the library's loss gives "no object" less weight than the fit
            shift = math.log(max(self.network.config.eos_coefficient, 1e-3))
            self.network.class_labels_classifier.bias.data[-1] += shift

    def fit_classes(
        self, batches: Iterable[Mapping[str, Any]], precision: Precision | None = None
    ) -> None:
        """Fit the class layers to labelled batches, in one pass and without a gradient step.

        A batch has the `inputs`, `labels` and perhaps `sizes` that `forward` takes. A model whose
        head was trained on these same classes stays as it is.
        """
        if self.earlier_classes is not None:
            for state in self._fitted(self.earlier_classes, batches, precision):
                self.load_state_dict(state, strict=False)
        self.earlier_classes = None

    def refitted(
        self, dataset: DetectionDataset, count: int, precision: Precision
    ) -> dict[str, Tensor]:
        """The original DETR's class layer, corrected on `count` training images."""
        own = self.network.class_labels_classifier.state_dict(prefix=_CLASS_LAYER)
        layers = class_fit.ClassLayers(self.classes, {key: own[key].cpu() for key in own})
        return self._fitted(layers, _plain_batches(dataset, count), precision)[0]

    def _fitted(
        self,
        earlier: class_fit.ClassLayers,
        batches: Iterable[Mapping[str, Any]],
        precision: Precision | None,
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """All class layers, and then the final one again."""
        # The pass runs with the earlier classes, by which RT-DETR also picks its queries.
        device, model = device_of(self), for_inference(self)
        calls: dict[str, Any] = {}
        for key, rows in earlier.state.items():
            name, _, part = key.rpartition(".")
            setattr(model.get_submodule(name), part, nn.Parameter(rows.to(device).float()))
            model.get_submodule(name).register_forward_pre_hook(
                lambda _, inputs, name=name: calls.update(final=name, features=inputs[0])
            )
        images: list[class_fit.Queries] = []
        with torch.no_grad(), (precision or quick_precision(device)).autocast():
            for batch in batches:
                inputs = self.normalize(batch["inputs"].to(device))
                logits, boxes = model.queries(self._image_list(inputs, batch.get("sizes")).tensors)
                features = calls["features"].reshape(*logits.shape[:2], -1)
                parts = (part.float().cpu() for part in (features, logits, boxes))
                images += map(class_fit.Queries, *parts, batch["labels"])
        if not images:
            raise SelfsupError("The class layer cannot be fitted without labelled images.")
        fitted = class_fit.fitted_layers(
            earlier, self.classes, calls["final"], images, self.has_background
        )
        # RT-DETR's layers have two names each, and only one of them has the corrected values.
        return fitted, {key: fitted[key] for key in fitted if key.startswith(f"{calls['final']}.")}


def _plain_batches(dataset: DetectionDataset, count: int) -> Iterable[Mapping[str, Any]]:
    plain = dataset.unaugmented()
    chosen = np.random.default_rng(0).permutation(len(plain))[:count].tolist()
    logger.info(f"Fitting the class layer to the boxes of {len(chosen)} images.")
    parts = [chosen[start : start + 4] for start in range(0, len(chosen), 4)]
    return progress((plain.batch(part, Moment()) for part in parts), "fitting classes", len(parts))
