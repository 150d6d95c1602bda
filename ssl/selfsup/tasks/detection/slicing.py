"""Detection in images too large to see at once: overlapping slices, merged afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfsup.console import logger
from selfsup.data.detection import Detections
from selfsup.data.detection.geometry import overlaps
from selfsup.data.targets import shapes as masks
from selfsup.errors import SelfsupError
from selfsup.tasks.detection.predictor import BoxPredictor, LoadedPredictor
from selfsup.tasks.loaded import LoadedModel

Window = tuple[int, int, int, int]
# A box that ends at a slice's inner edge is probably part of an object. In merging it ranks as if
# its score were this much lower, so that the neighbouring slice's whole box is the one that stays.
_CUT_RANK = 0.5
_EDGE = 0.01  # share of the slice's side within which a box touches its edge


@dataclass(frozen=True)
class Slicing:
    """How to cut an image and merge the results.

    Attributes:
        size: Side of a slice in the image's pixels. The detector resizes it as it would an image.
        overlap: Least share of a slice that its neighbour also sees.
        merge: `nms` keeps the best of the boxes that match across slices; `concat` keeps all.
        metric: Boxes match by `iou`, or by intersection over the smaller box, `ios`.
        threshold: Overlap above which they match.
        full_image: Also detect in the whole image, for objects larger than a slice.
        batch_size: Slices in one forward pass.
    """

    size: int
    overlap: float = 0.2
    merge: str = "nms"
    metric: str = "ios"
    threshold: float = 0.5
    full_image: bool = False
    batch_size: int = 8

    def __post_init__(self) -> None:
        rules = [
            (self.size >= 1, f"The slice size must be positive, not {self.size}"),
            (0 <= self.overlap < 1, f"The slice overlap must be 0 to below 1, not {self.overlap}"),
            (self.merge in ("nms", "concat"), f"Slices merge by nms or concat, not {self.merge}"),
            (self.metric in ("iou", "ios"), f"The merge metric is iou or ios, not {self.metric}"),
            (0 <= self.threshold <= 1, f"The merge threshold is 0 to 1, not {self.threshold}"),
            (self.batch_size >= 1, f"The batch size must be positive, not {self.batch_size}"),
        ]
        for holds, message in rules:
            if not holds:
                raise SelfsupError(message + ".")

    def windows(self, width: int, height: int) -> list[Window]:
        """Equally large, evenly spread slices (left, top, right, bottom) that cover the image."""
        step = max(1, int(self.size * (1 - self.overlap)))

        def spans(length: int) -> list[tuple[int, int]]:
            spare = max(length - self.size, 0)
            starts = np.linspace(0, spare, math.ceil(spare / step) + 1).round().astype(int)
            return [(start, min(start + self.size, length)) for start in starts.tolist()]

        return [(x1, y1, x2, y2) for y1, y2 in spans(height) for x1, x2 in spans(width)]


class SlicedPredictor:
    """A `BoxPredictor` that runs another on slices."""

    def __init__(self, predictor: BoxPredictor, slicing: Slicing) -> None:
        self.predictor, self.slicing = predictor, slicing
        self.classes, self.category_ids = predictor.classes, predictor.category_ids

    def __call__(self, images: Sequence[np.ndarray]) -> list[Detections]:
        return [self._detect(image) for image in images]

    def _detect(self, image: np.ndarray) -> Detections:
        height, width = image.shape[:2]
        windows = self.slicing.windows(width, height)
        if len(windows) == 1:
            return self.predictor([image])[0]
        if self.slicing.full_image:
            windows.append((0, 0, width, height))
        parts: list[Detections] = []
        for start in range(0, len(windows), self.slicing.batch_size):
            batch = windows[start : start + self.slicing.batch_size]
            parts += self.predictor([image[y1:y2, x1:x2] for x1, y1, x2, y2 in batch])

        origins = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        frames = np.array(windows)[origins]
        found = Detections(
            np.concatenate([part.boxes for part in parts]) + frames[:, [0, 1, 0, 1]],
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.labels for part in parts]),
        )
        rows = np.arange(len(found))
        if self.slicing.merge == "nms":
            at_edge = np.abs(found.boxes - frames) <= _EDGE * self.slicing.size
            cut = (at_edge & (frames != (0, 0, width, height))).any(1)
            rows = self._survivors(found, origins, found.scores * np.where(cut, _CUT_RANK, 1))
        rows = rows[np.argsort(-found.scores[rows], kind="stable")]
        placed = None
        if parts[0].masks is not None:
            codes = [code for part in parts for code in part.masks or ()]
            placed = [
                masks.paste(masks.decode(codes[i]), frames[i, 0], frames[i, 1], (width, height))
                for i in rows
            ]
        return Detections(found.boxes[rows], found.scores[rows], found.labels[rows], placed)

    def _survivors(self, found: Detections, origins: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Greedy NMS within each class, between slices only: the detector did its own in each."""
        by_left = np.argsort(found.boxes[:, 0], kind="stable")
        lefts = found.boxes[by_left, 0]
        widest = (found.boxes[:, 2] - found.boxes[:, 0]).max(initial=0)
        undecided = np.ones(len(found), bool)
        kept = []
        for row in np.argsort(-ranks, kind="stable"):
            if not undecided[row]:
                continue
            undecided[row] = False
            kept.append(row)
            box = found.boxes[row]
            start, stop = np.searchsorted(lefts, (box[0] - widest, box[2]))
            near = by_left[start:stop]
            rivals = (found.labels[near] == found.labels[row]) & (origins[near] != origins[row])
            near = near[rivals & undecided[near]]
            overlap = overlaps(box[None], found.boxes[near], self.slicing.metric)[0]
            undecided[near[overlap > self.slicing.threshold]] = False
        return np.array(kept, np.int64)


def predictor_of(
    model: LoadedModel, slicing: Slicing | None = None, max_detections: int | None = None
) -> BoxPredictor:
    """`model` with the options that `predict` and `evaluate` share."""
    if max_detections is not None:
        if max_detections < 1:
            raise SelfsupError(f"--max-detections must be positive, not {max_detections}.")
        if model.module is None:
            logger.info("An ONNX detector keeps the detection limit that it was exported with.")
        else:
            model.module.limit_detections(max_detections)
    predictor = LoadedPredictor(model)
    return predictor if slicing is None else SlicedPredictor(predictor, slicing)
