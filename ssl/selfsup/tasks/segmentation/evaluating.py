"""A segmenter in any runtime, scored at the resolution of each true mask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from selfsup.console import logger, progress, warn_once
from selfsup.data.batches.base import Moment
from selfsup.data.batches.masks import MaskedPictures
from selfsup.data.dataset import HELD_OUT
from selfsup.data.images import ImageSet
from selfsup.data.segmentation import SegmentationSplits
from selfsup.data.settings import DataSettings
from selfsup.data.targets.masks import SegmentationSet
from selfsup.errors import SelfsupError
from selfsup.evaluation.outcomes import with_intervals
from selfsup.evaluation.overlap import MeanIoU, Overlaps, count_pixels
from selfsup.tasks.description import Description
from selfsup.tasks.loaded import LoadedModel, in_batches
from selfsup.tasks.pipeline import Result
from selfsup.tasks.results import Example, RunPictures, Scores, Showcase, Table, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.segmentation.drawing import overlay
from selfsup.tasks.segmentation.windows import MaskPredictor, Windows

if TYPE_CHECKING:
    from selfsup.tasks.detection.slicing import Slicing

_EXAMPLES, _EXAMPLE_SIDE = 6, 320


class MaskScores(Scores):
    """Percentages. `per_class[name]` has `IoU`, `Dice` and the true `pixels`."""

    per_class: dict[str, dict[str, float]] = {}

    def tables(self) -> list[Table]:
        lines = [
            [name, f"{own['pixels']:,}", f"{own['IoU']:.2f}", f"{own['Dice']:.2f}"]
            for name, own in self.per_class.items()
        ]
        means = self.rows(["mIoU", "mDice", "pixel_accuracy"])
        return [means, [["class", "pixels", "IoU", "Dice"], *lines]]


def overlaps_of(counts: Sequence[np.ndarray], truth: SegmentationSet) -> Overlaps:
    if not any(each.any() for each in counts):
        raise SelfsupError(
            f"{truth.name} has no pixel to score: none can be read, or all have the value of "
            "data.ignore_index. Try `selfsup check`."
        )
    return Overlaps(np.stack(counts), truth.classes)


def _scores(counts: Sequence[np.ndarray], truth: SegmentationSet) -> MaskScores:
    overlaps = overlaps_of(counts, truth)
    scores = MaskScores(with_intervals(MeanIoU()(overlaps)))
    scores.about, scores.per_class = f"{len(counts):,} images of {truth.name}", overlaps.per_class()
    return scores


def true_masks(data: ScoredSplit, model: Description) -> SegmentationSet:
    """The split that `data` names, in the model's classes."""
    settings = data.settings
    if settings.ignore_index == DataSettings.ignore_index:  # an export has no run to ask
        settings = replace(settings, ignore_index=model.decoding["ignore_index"])
    splits = SegmentationSplits(data.data, settings)
    truth = splits.open(data.split) if data.held_out else splits.as_given(data.split)
    if truth.split not in HELD_OUT and data.split in (None, "holdout", *HELD_OUT):
        pool = splits.as_given(splits.training_name())
        if places := data.own_hold_out(pool.paths):
            truth = pool.subset(places, split="holdout")
    for note in truth.notes:
        logger.info(note)
    data.warn_of_training_images(truth.split)
    return truth.for_model(model.classes, model.preprocessing.pixels)


def _predicted(
    predictor: MaskPredictor, truth: SegmentationSet, order: Iterable[int], skip_unreadable: bool
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Each image's index, picture, true mask and predicted mask."""
    source, masks = MaskedPictures(truth, skip_unreadable), {}

    def pictures() -> Iterator[tuple[int, np.ndarray]]:
        for index in order:
            one = source.batch([index], Moment())
            for path, reason in one["skipped"]:
                warn_once(f"Skipping unreadable image {path}: {reason}")
            if one["inputs"]:
                masks[index] = one["labels"][0]
                yield index, one["inputs"][0]

    for index, picture, found in in_batches(predictor, pictures(), predictor.batch_size):
        yield index, picture, masks.pop(index), found


def evaluate(
    model: LoadedModel,
    data: ScoredSplit,
    *,
    slicing: Slicing | None = None,
    batch_size: int | None = None,
) -> MaskScores:
    predictor = MaskPredictor(model, slicing, batch_size)
    truth = true_masks(data, model.description)
    order = progress(range(len(truth)), "segmenting", len(truth))
    pairs = _predicted(predictor, truth, order, data.settings.skip_unreadable_val)
    classes = len(truth.classes)
    return _scores([count_pixels(mask, found, classes) for *_, mask, found in pairs], truth)


def showcase(model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]) -> Showcase:
    truth = SegmentationSplits(data.source, data).validation()
    truth = truth.for_model(model.classes, model.preprocessing.pixels)
    order = np.random.default_rng(0).permutation(len(truth)).tolist()
    counts: list[np.ndarray] = []
    examples: list[Example] = []
    for index, picture, *masks in _predicted(MaskPredictor(model, None, 1), truth, order, True):
        counts.append(count_pixels(masks[0], masks[1], len(truth.classes)))
        if len(examples) < _EXAMPLES:
            shown = model.preprocessing.pixels.picture(picture)
            left, right = (overlay(shown, m, model.classes, _EXAMPLE_SIDE) for m in masks)
            both = np.hstack([left, np.full_like(left[:, :4], 255), right])
            examples.append(Example(f"{Path(truth.paths[index]).name}: true, predicted", both))
        if enough(len(counts)):
            break
    each = {name: own["IoU"] for name, own in overlaps_of(counts, truth).per_class().items()}
    caption = f"IoU in percent on {len(counts):,} of the {len(truth):,} validation images."
    return Showcase(examples, each, caption)


class _Pieces(ImageSet):
    """Every window of every image, in order."""

    def __init__(self, images: ImageSet, sizes: list[tuple[int, int]], windows: Windows) -> None:
        self.regions = [(n, at) for n, size in enumerate(sizes) for at, _ in windows.cut(size)]
        self._images, self.pixels, self._last = images, images.pixels, (-1, np.zeros(0))

    def __len__(self) -> int:
        return len(self.regions)

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        number, region = self.regions[index]
        if number != self._last[0]:
            self._last = number, self._images.load(number)
        return self._last[1][region]


class MaskWorkload(Workload):
    """`bench` times single windows, and scores the masks that they add up to."""

    is_scored = True

    def __init__(self, truth: SegmentationSet, model: Description) -> None:
        self._truth, self._sizes, self._windows = truth, truth.sizes(), Windows.of(model)
        self._pieces = _Pieces(truth.images, self._sizes, self._windows)
        super().__init__(self._pieces)

    def sizes(self) -> list[tuple[int, int]]:
        return [(y.stop - y.start, x.stop - x.start) for _, (y, x) in self._pieces.regions]

    def score(self, results: list[Result], run: RunPictures, batch_size: int) -> dict[str, Any]:
        truth, parts = self._truth, (result["mask"] for result in results)
        counts = [
            count_pixels(truth.mask(index), self._windows.join(size, parts), len(truth.classes))
            for index, size in enumerate(self._sizes)
        ]
        facts = {"split": truth.split, "images": len(truth), "windows": len(results)}
        return facts | _scores(counts, truth)
