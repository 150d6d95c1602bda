"""The plain data that a task hands back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.evaluation import names
from selfsup.evaluation.outcomes import Measured
from selfsup.storage.outputs import Output, final_path
from selfsup.tasks.pipeline import Result

Table = list[list[str]]
RunPictures = Callable[[list[np.ndarray]], list[Result]]


class Scores(Measured):
    """Scores by name. KEY_low and KEY_high are the 95% interval of KEY.

    Attributes:
        about: What was scored, in words.
        class_scores: One score for each class, which a report charts. `class_metric` names it.
    """

    about = class_metric = ""
    class_scores: Mapping[str, float] = {}

    def tables(self) -> list[Table]:
        """What the command prints."""
        return [self.rows(list(self))]

    def rows(self, keys: Sequence[str], digits: int = 2) -> Table:
        """A row for each of `keys`, with its interval beside it."""
        printed = names.printed_keys(self)
        return [
            [names.with_key(key), f"{self[key]:.{digits}f}", self.interval(key, digits)]
            for key in keys
            if key in printed
        ]

    def interval(self, key: str, digits: int = 2) -> str:
        if f"{key}_low" not in self:
            return ""
        return f"95%: {self[f'{key}_low']:.{digits}f} to {self[f'{key}_high']:.{digits}f}"

    def plot(self, folder: str | Path) -> list[Path]:
        """Write the pictures that explain these scores, and return their paths."""
        with Output(folder, "plots").draft() as draft:
            return [final_path(path) for path in self.write_plots(draft)]

    def write_plots(self, folder: Path) -> list[Path]:
        return []


@dataclass(frozen=True)
class Predictions:
    """What `predict` wrote.

    Attributes:
        path: The results file, or the folder of masks.
        images, skipped: How many were predicted, and how many could not be read.
        summary: What was found, as a sentence.
        objects: Of a detector, how many scored over the threshold.
    """

    path: Path
    images: int = 0
    skipped: int = 0
    summary: str = ""
    objects: int | None = None


@dataclass(frozen=True)
class Example:
    """A held-out image as (H, W, 3) uint8 RGB, with the prediction drawn in or given beside it.

    Attributes:
        boxes: (K, 4) x1, y1, x2, y2 in `pixels`, each with a score and a label. A true box has
            the score NaN.
        wrong: The places in `boxes` of the mistakes: true boxes missed, and false ones found.
    """

    name: str
    pixels: np.ndarray
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))
    labels: Sequence[str] = ()
    wrong: Sequence[int] = ()


@dataclass(frozen=True)
class Showcase:
    """A model's predictions for a report, and a score from 0 to `full` for each class."""

    examples: Sequence[Example]
    class_scores: Mapping[str, float] = field(default_factory=dict)
    caption: str = ""
    full: float = 100


@dataclass(frozen=True)
class TransferData:
    """The data of a comparison. On resuming, the digests show whether images or labels changed.

    Attributes:
        source, split: What each run is scored on, as `evaluate` takes them.
        name: That part in a word: the split, or `val-data`.
    """

    source: str
    split: str | None
    name: str
    scored_digest: str
    training_digest: str


@dataclass
class Workload:
    """The pictures that `bench` times.

    Attributes:
        score: Gives flat scores from the pipeline's result for each picture. It is also handed a
            function that runs further pictures, and their batch size. None: they are only timed.
        sizes: Each picture's (height, width), where that decides which may share a batch.
    """

    images: ImageSet
    score: Callable[[list[Result], RunPictures, int], Mapping[str, Any]] | None = None
    sizes: Sequence[tuple[int, int]] = ()

    def __post_init__(self) -> None:
        if not len(self.images):
            raise SelfsupError("--data has no images to measure on.")
        self.sizes = self.sizes or [(1, 1)] * len(self.images)

    @property
    def is_scored(self) -> bool:
        return self.score is not None
