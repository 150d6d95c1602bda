"""Which images of a segmentation set train, and which are scored."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from selfsup.data.detection.splits import DetectionSplits, is_detection_set
from selfsup.data.holdout import checked_share
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.names import split_name
from selfsup.data.readers.masks.legend import find_legend
from selfsup.data.readers.masks.pairing import STATED, Pairs, find_pairs
from selfsup.data.settings import DataSettings
from selfsup.data.targets.legend import Legend
from selfsup.data.targets.masks import SegmentationSet
from selfsup.errors import SelfsupError, suggest


class SegmentationSplits:
    """The splits of a set with mask files, or with COCO or YOLO polygons.

    Args:
        boxes: Also take a set that has only boxes, which are then filled.
    """

    def __init__(self, source: Any, settings: DataSettings, boxes: bool = False) -> None:
        self.source, self.settings, self._boxes = source, settings, boxes
        self.pairs = find_pairs(source, settings)
        self._objects = None
        if self.pairs is None and not is_detection_set(source):
            missing = isinstance(source, str | os.PathLike) and not os.path.exists(source)
            raise SelfsupError(
                f"No such file or folder: {source}"
                if missing
                else f"{source} is not a segmentation set. Expected images/ beside masks/, a.jpg "
                "beside a_mask.png, or COCO or YOLO polygons: see docs/segmentation.md. For other "
                f"folders, set data.source=dict(type='{STATED}', images=..., masks=...)."
            )
        if self.pairs is None:
            self._objects = DetectionSplits(source, settings)

    @property
    def names(self) -> list[str]:
        if self._objects is not None:
            return list(self._objects.layout.readers)
        assert self.pairs is not None
        return sorted(self.pairs.splits, key=("all", "train", "val", "test").index)

    @cached_property
    def legend(self) -> Legend:
        assert self.pairs is not None
        return find_legend(self.pairs, self.settings)

    def read(self, name: str) -> SegmentationSet:
        """A split as the files have it."""
        if self._objects is not None:
            return self._drawn(self._objects.read(name))
        assert self.pairs is not None
        masks = {image: mask for image, mask in self.pairs.splits[name].items() if mask}
        bare = tuple(image for image in self.pairs.splits[name] if image not in masks)
        notes = [*self.legend.notes, *pairing_notes(self.pairs)]
        if bare:
            notes.append(f"{len(bare):,} image(s) of {name} have no mask, such as {bare[0]}.")
        files = list(masks), list(masks.values()), self.legend, self.settings
        return SegmentationSet(*files, str(self.source), name, tuple(notes), bare)

    def _drawn(self, found: Any) -> SegmentationSet:
        if not self._boxes and found.class_counts().any() and not found.has_masks:
            raise SelfsupError(
                f"{found.name} has boxes but no polygons. Label polygons, or train a detector."
            )
        drawn = SegmentationSet.of_objects(found, self.settings)
        bare = sum(mask is None for image in found.images for mask in image.masks)
        note = f"{bare:,} objects have no polygon, so their whole box is taken as one."
        return replace(drawn, notes=(*drawn.notes, note)) if bare else drawn

    def training(self) -> SegmentationSet:
        """What a segmenter learns from. It never includes a validation image."""
        if self._objects is not None and not self._scored_elsewhere():
            return self._drawn(self._objects.training())
        pool = self.read(self.training_name())
        held = set(map(os.path.realpath, self.validation().paths))
        kept = [row for row, path in enumerate(pool.paths) if os.path.realpath(path) not in held]
        if not kept:
            raise SelfsupError(f"{self.source} has no image with a mask left to train on.")
        note = f"{len(pool) - len(kept):,} of {len(pool):,} images are held out for validation."
        notes = (*pool.notes, note) if len(kept) < len(pool) else pool.notes
        return pool.subset(kept, split="train", notes=notes)

    def validation(self) -> SegmentationSet:
        """`data.val_source`, else `val`, else `test`, else a seeded share of the training set."""
        if self._scored_elsewhere():
            own = replace(self.settings, val_source=None)
            return SegmentationSplits(self.settings.val_source, own, self._boxes).as_given(None)
        if self._objects is not None:
            return self._drawn(self._objects.validation())
        name = self._validation_name()
        if name is None:
            return self._hold_out()
        return self.read(name)

    def open(self, split: str | None) -> SegmentationSet:
        """A split of the set that a model was trained on."""
        name = _usual_name(split)
        if name is None or (name == "val" and name not in self.names):
            return self.validation()
        if name == "train":
            return self.training()
        if name == "holdout":
            return self._drawn(self._objects.open(name)) if self._objects else self._hold_out()
        return self.as_given(split)

    def as_given(self, split: str | None) -> SegmentationSet:
        """For a set that was not trained on: that split, else its validation split, else all."""
        if self._objects is not None:
            return self._drawn(self._objects.as_given(split))
        name = _usual_name(split) or self._validation_name() or self.training_name()
        if name == "holdout":
            return self._hold_out()
        if name not in self.names:
            raise SelfsupError(f"{self.source} has no split '{split}'. {suggest(name, self.names)}")
        if not len(found := self.read(name)):
            raise SelfsupError(f"No image of {found.name} has a mask.")
        return found

    def images_of(self, split: str) -> list[str]:
        """The images of a split, with or without masks."""
        name = _usual_name(split) or split
        if self.pairs is not None and name in self.pairs.splits:
            return list(self.pairs.splits[name])
        return list(self.as_given(split).paths)

    def _scored_elsewhere(self) -> bool:
        return _is_another(self.settings.val_source, self.source)

    def training_name(self) -> str:
        for name in ("train", "trainval", "all"):
            if name in self.names:
                return name
        raise SelfsupError(f"{self.source} has no train split, only: {', '.join(self.names)}.")

    def _validation_name(self) -> str | None:
        assert self.pairs is not None
        return _validation_name(self.pairs)

    def _hold_out(self) -> SegmentationSet:
        pool = self.read(self.training_name())
        return pool.subset(_held_rows(len(pool), self.settings), split="holdout")


def has_masks(settings: DataSettings) -> bool:
    """Whether the set that is validated on has mask files or polygons, for two images or more."""
    source, own = settings.val_source or settings.source, replace(settings, val_source=None)
    if (pairs := find_pairs(source, own)) is not None:
        held = _validation_name(pairs) is not None or settings.holdout > 0
        trained = pairs.splits.get("train") or pairs.splits.get("all") or {}
        return held and any(trained.values()) and len(pairs.masks) > 1
    return is_detection_set(source) and DetectionSplits(source, own).validation().has_masks


def _usual_name(split: str | None) -> str | None:
    name = split and (split_name(split) or split)
    return "val" if name == "valid" else name or None


def _is_another(val_source: Any, source: Any) -> bool:
    if all(isinstance(each, str | os.PathLike) for each in (val_source, source)):
        return os.path.realpath(val_source) != os.path.realpath(source)
    return val_source not in (None, source)


def _validation_name(pairs: Pairs) -> str | None:
    return next((n for n in ("val", "test") if any(pairs.splits.get(n, {}).values())), None)


def _held_rows(count: int, settings: DataSettings) -> list[int]:
    share = checked_share(settings.holdout)
    held = min(max(round(share * count), int(share > 0)), max(count - 1, 0))
    return sorted(np.random.default_rng(settings.split_seed).permutation(count)[:held].tolist())


def pairing_notes(pairs: Pairs) -> list[str]:
    notes = pairs.texts.notes
    if pairs.orphans:
        notes.append(f"{len(pairs.orphans):,} mask(s) have no image, such as {pairs.orphans[0]}.")
    if pairs.shared:
        notes.append(
            f"{len(pairs.shared):,} image(s) listed for val or test are left out of train."
        )
    if pairs.unused:
        more = f" and {len(pairs.unused) - 5:,} more" if len(pairs.unused) > 5 else ""
        notes.append(f"Not used: {', '.join(pairs.unused[:5])}{more}.")
    return notes


def mask_set_images(
    source: Any, settings: DataSettings, hold_out: bool = True
) -> tuple[dict[str, ImageSet], list[str]] | None:
    """The images of a mask set by split, without their masks, and notes. None for other data.

    With `hold_out`, a set without a validation split gets the one that a segmenter would use.
    """
    pairs = find_pairs(source, settings)
    if pairs is None:
        return None
    splits: dict[str, Sequence[str]] = {name: list(own) for name, own in pairs.splits.items()}
    name = "all" if "all" in splits else "train"
    notes = ["This is a segmentation set: its masks are not taken as images."]
    own_turn = hold_out and not _is_another(settings.val_source, source)
    if own_turn and name in splits and _validation_name(pairs) is None:
        masked = [image for image, mask in pairs.splits[name].items() if mask]
        if held := {masked[row] for row in _held_rows(len(masked), settings)}:
            splits["train"] = [image for image in splits.pop(name) if image not in held]
            splits["val"] = [image for image in masked if image in held]
            notes.append(f"{len(held):,} of {len(masked):,} images with masks are held out.")
    sets: dict[str, ImageSet] = {
        split: FileSet(paths, max_pixels=settings.max_pixels) for split, paths in splits.items()
    }
    return sets, notes + pairing_notes(pairs)


def label_subset(images: SegmentationSet, fraction: float, seed: int) -> SegmentationSet:
    """A seeded share of the images. Smaller shares lie within larger ones."""
    if not 0 < fraction <= 1:
        raise SelfsupError(f"data.label_fraction must be above 0 and at most 1, not {fraction}.")
    order = np.random.default_rng([seed, 1]).permutation(len(images))
    return images.subset(sorted(order[: max(1, round(fraction * len(images)))].tolist()))
