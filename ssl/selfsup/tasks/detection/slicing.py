"""Detection in images too large to see at once: overlapping slices, merged afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from selfsup.data.geometry import Windows, overlaps
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError

Detect = Callable[[Sequence[np.ndarray]], list[Detections]]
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
        cuts = Windows((self.size, self.size), self.overlap).cut((height, width))
        return [(x.start, y.start, x.stop, y.stop) for (y, x), _ in cuts]


class SlicedPredictor:
    """Runs a detector on the slices of each picture, and merges what it finds."""

    def __init__(self, predictor: Detect, slicing: Slicing) -> None:
        self.predictor, self.slicing = predictor, slicing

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
