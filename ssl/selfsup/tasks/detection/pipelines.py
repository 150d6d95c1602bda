"""The steps before and after a detector's graph. No torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.data import geometry
from selfsup.data.targets.detections import in_original_pixels
from selfsup.errors import SelfsupError
from selfsup.tasks.detection import decoding
from selfsup.tasks.foreign import detr_ports
from selfsup.tasks.pipeline import Frame, Pipeline, Result, Size, is_mask

_DETR_LONGEST = 1333 / 800


class DetectorPipeline(Pipeline):
    """Our detectors: the longer side is resized to `image_size`, then padded."""

    def follows_pictures(self, size: int | Size | None) -> bool:
        return not isinstance(size, tuple)

    def resized_size(self, size: Size) -> Size:
        longer = self.preprocessing.image_size
        if self.canvas:  # a tall picture must fit a wide canvas too
            room = (max(size) * outer // side for outer, side in zip(self.canvas, size))
            longer = min(longer, *room)
        return geometry.fitted_size(size, longer)

    def resize(self, image: np.ndarray) -> np.ndarray:
        return geometry.resize(image, self.resized_size((image.shape[0], image.shape[1])))

    def finish(self, outputs: Mapping[str, Any], frames: Sequence[Frame]) -> list[Result]:
        return [
            in_original_pixels(self.decode(outputs, index, seen), seen[::-1], size[::-1])
            for index, (size, seen) in enumerate(frames)
        ]

    def decode(self, outputs: Mapping[str, Any], index: int, size: Size) -> decoding.Found:
        """One image's final detections in input pixels, whichever steps the graph left out."""
        found = {name: values[index] for name, values in outputs.items()}
        stage, spec = self.description.postprocess, self.description.decoding
        if stage != "none":
            found = decoding.select(found, found["labels"] >= 0)
        elif spec["family"] == "queries":
            found = _best_queries(found, spec)
        elif spec["family"] == "rcnn":
            found = decoding.region_candidates(found, size, spec)
        else:
            found = decoding.dense_candidates(found, size, spec)
        if stage == "full":
            return found
        return decoding.suppress(found, spec["nms_threshold"], spec["max_detections"])


def _best_queries(found: decoding.Found, spec: Mapping[str, Any]) -> decoding.Found:
    """The best pairs of query and class. A softmax's last class means no object."""
    logits, is_softmax = found["class_logits"], spec["scores"] == "softmax"
    scores = decoding.softmax(logits)[:, :-1] if is_softmax else decoding.sigmoid(logits)
    best = np.argsort(-scores.ravel(), kind="stable")[: spec["max_detections"]]
    rows, labels = np.divmod(best, scores.shape[1])
    return {"boxes": found["query_boxes"][rows], "scores": scores[rows, labels], "labels": labels}


class DetrPipeline(Pipeline):
    """DETR-style models from elsewhere: pictures are stretched, and boxes are shares of the input.

    The original DETR, if it takes any size, gets the shorter side at `image_size` instead.
    """

    def follows_pictures(self, size: int | Size | None) -> bool:
        return self.description.detr == "softmax" and not isinstance(size, tuple)

    def resized_size(self, size: Size) -> Size:
        if self.canvas:
            return self.canvas
        side = self.preprocessing.image_size
        scale = min(side / min(size), side * _DETR_LONGEST / max(size))
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def size_range(self) -> tuple[Size, Size]:
        side = self.preprocessing.image_size
        return (min(32, side),) * 2, (round(side * _DETR_LONGEST),) * 2

    def prepare(self, images: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[Any]]:
        sizes = {self.resized_size((image.shape[0], image.shape[1])) for image in images}
        if len(sizes) > 1 and not any(is_mask(port) for port in self.signature.inputs):
            raise SelfsupError(
                "This model has no mask input, so pictures of different shapes cannot share a "
                "batch. Use --batch-size 1, or one size such as --image-size 800x800."
            )
        return super().prepare(images)

    def finish(self, outputs: Mapping[str, Any], frames: Sequence[Frame]) -> list[Result]:
        ports, rule = detr_ports(self.signature, by_shape=True), self.description.detr
        assert ports is not None and rule is not None
        boxes, logits = (outputs[port.name] for port in ports)
        results, named = [], len(self.description.classes)
        for index, (size, _) in enumerate(frames):
            found = decoding.detr_detections(boxes[index], logits[index], rule)
            if named:  # many such models have spare logits after their last class
                found = decoding.select(found, found["labels"] < named)
            results.append(in_original_pixels(found, (1, 1), size[::-1]))
        return results
