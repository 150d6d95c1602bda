"""Recognising a detection set, and choosing the images to train and to validate on."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.data.holdout import checked_share, draw
from selfsup.data.names import split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes import box_tables, coco, cvat, labelme, voc, yolo
from selfsup.data.readers.boxes.files import Recognised
from selfsup.data.readers.lists.stated import checked
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Boxes
from selfsup.errors import SelfsupError, suggest

_MOST_WRAPPERS = 8


def _find(path: Any, texts: Texts, columns: Any = None) -> Recognised | None:
    if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
        return None
    finders: list[Callable[[Path, Texts], Recognised | None]] = [
        *(yolo.find_described, coco.find, voc.find, yolo.find, cvat.find, labelme.find),
        partial(box_tables.find, stated=checked(columns)),
    ]
    with files.listing_once():
        for _ in range(_MOST_WRAPPERS):
            for find in finders:
                if found := find(Path(os.path.abspath(path)), texts):
                    return found
            if (path := files.wrapped(os.fspath(path))) is None:
                break
    return None


def detection_format(path: Any, settings: DataSettings | None = None) -> str | None:
    """The format of a set of boxes, given as its folder or its one annotation file."""
    settings = settings or DataSettings()
    found = _find(path, Texts.of(settings), settings.columns)
    return None if found is None else found.format


def is_detection_set(path: Any, settings: DataSettings | None = None) -> bool:
    return detection_format(path, settings) is not None


def split_names(path: str | Path) -> list[str]:
    """The splits that the set comes with, or `all` if it has none."""
    return list(DetectionSplits(path).layout.readers)


def open_detection(
    path: str | Path, split: str | None = None, settings: DataSettings | None = None
) -> Boxes:
    """One split of a detection set.

    `train` is what training sees, which never includes a validation image. None is the split to
    validate on: `val`, else `test`, else `holdout`, a seeded share of the training images.
    """
    return DetectionSplits(path, settings).open(split)


def _usual_name(split: str | None) -> str | None:
    return (split_word(split) if split and split.isalpha() else None) or split


class DetectionSplits:
    """The splits of one set. Each is read at most once."""

    def __init__(self, path: Any, settings: DataSettings | None = None) -> None:
        self.settings = settings or DataSettings()
        self.texts = Texts.of(self.settings)
        layout = _find(path, self.texts, self.settings.columns)
        if layout is None:
            if not isinstance(path, str | os.PathLike):
                raise SelfsupError("Name a COCO, VOC or YOLO set with --data.")
            if not os.path.exists(path):
                raise SelfsupError(f"No such file or folder: {path}")
            if str(path).lower().endswith(".json"):
                coco.read(Path(path), self.texts)  # says what is wrong
            raise SelfsupError(
                f"{path} is not a detection set. Expected COCO, VOC, YOLO, LabelMe or CVAT "
                "files, or a CSV of boxes, in one of the layouts in docs/detection.md."
            )
        self.path, self.layout = str(path), layout
        self._read: dict[str, Boxes] = {}

    def open(self, split: str | None) -> Boxes:
        name = _usual_name(split)
        if name is None:
            return self.validation()
        if name == "train":
            return self.training()
        if name == "holdout" or (name == "val" and self._validation_name() is None):
            return self._hold_out()[1]
        if name == "all" and len(self.layout.readers) == 1:
            (name,) = self.layout.readers
        if name not in self.layout.readers:
            hint = suggest(name, self.layout.readers)
            raise SelfsupError(f"{self.path} has no split '{split}'. {hint}")
        return self.read(name)

    def as_given(self, split: str | None) -> Boxes:
        """For a set that was not trained on: nothing is held out unless `split` asks for it."""
        if not split:
            return self.whole()
        if _usual_name(split) == "train" and self._own_validation() is None:
            return self.read(self._training_name())
        return self.open(split)

    def read(self, name: str) -> Boxes:
        """A split as the files have it."""
        if name not in self._read:
            found = self.layout.readers[name]()
            notes = (*self.layout.notes, *found.notes, *self.texts.notes)
            self._read[name] = replace(found, source=self.path, split=name, notes=notes)
        return self._read[name]

    def whole(self) -> Boxes:
        """For a set that was not trained on: its validation split, or else all of it."""
        return self.read(self._validation_name() or self._training_name())

    def _training_name(self) -> str:
        for name in ("train", "trainval", "all"):
            if name in self.layout.readers:
                return name
        raise SelfsupError(
            f"{self.path} has no train split, only: {', '.join(self.layout.readers) or 'none'}."
        )

    def _validation_name(self) -> str | None:
        for name in ("val", "test"):
            images = self.read(name).images if name in self.layout.readers else []
            # A test split without labels, as COCO and VOC2012 have, cannot validate.
            if any(name == "val" or len(image.boxes) for image in images):
                return name
        return None

    def _unseen(self, validation: Boxes) -> Boxes:
        pool = self.read(self._training_name())
        held = set(validation.paths)
        kept = [index for index, path in enumerate(pool.paths) if path not in held]
        note = f"{len(pool) - len(kept)} validation images are left out of the training split."
        return pool.subset(
            kept, split="train", notes=pool.notes + (note,) * (len(kept) < len(pool))
        )

    def _elsewhere(self) -> Boxes | None:
        if self.settings.val_source is None:
            return None
        return DetectionSplits(
            self.settings.val_source, replace(self.settings, val_source=None)
        ).whole()

    def _own_validation(self) -> Boxes | None:
        """None if there is no such split, or if it is the training split over again."""
        name = self._validation_name()
        if name is None:
            return None
        trains = self.layout.readers.keys() & {"train", "trainval", "all"}
        return None if trains and not len(self._unseen(self.read(name))) else self.read(name)

    def training(self) -> Boxes:
        # For pretraining, the other set may be class folders, which share no split with this one.
        source = self.settings.val_source
        if source is not None and not is_detection_set(source, self.settings):
            return self.read(self._training_name())
        validation = self._elsewhere() or self._own_validation()
        if validation is not None and len(unseen := self._unseen(validation)):
            return unseen
        return self._hold_out()[0]

    def validation(self) -> Boxes:
        other = self._elsewhere()
        if other is not None and len(self._unseen(other)):
            return other
        return self._own_validation() or self._hold_out()[1]

    def _hold_out(self) -> tuple[Boxes, Boxes]:
        pool, share = self.read(self._training_name()), checked_share(self.settings.holdout)
        count = min(max(round(share * len(pool)), int(share > 0)), max(len(pool) - 1, 0))
        order = np.random.default_rng(self.settings.split_seed).permutation(len(pool)).tolist()
        boxed = [index for index in order if pool.images[index].counted.any()]
        if count and len(boxed) > 1:  # each side needs an image with a box
            order = [boxed[0], *(i for i in order if i not in (boxed[0], boxed[-1])), boxed[-1]]
        if pool.images and pool.images[0].group is not None:
            groups = np.array([image.group for image in pool.images])
            held = draw(np.zeros(len(pool), np.int64), groups, share, self.settings.split_seed)
            order, count = np.argsort(~held).tolist(), int(held.sum())
        note = f"No separate validation split: {count} of {len(pool)} images are held out."
        return (
            pool.subset(sorted(order[count:]), split="train", notes=(*pool.notes, note)),
            pool.subset(sorted(order[:count]), split="holdout", notes=()),
        )


def label_subset(images: Boxes, fraction: float, seed: int) -> Boxes:
    """A seeded share of the images. Smaller shares lie within larger ones."""
    if not 0 < fraction <= 1:
        raise SelfsupError(f"data.label_fraction must be above 0 and at most 1, not {fraction}.")
    if fraction == 1:
        return images
    # An image of each class goes first, so that a small share does not lose the rare ones.
    seen: set[int] = set()
    first: list[int] = []
    rest: list[int] = []
    for index in np.random.default_rng([seed, 1]).permutation(len(images)).tolist():
        labels = set(images.images[index].labels[images.images[index].counted].tolist())
        (rest if labels <= seen else first).append(index)
        seen |= labels
    return images.subset(sorted((first + rest)[: max(1, round(fraction * len(images)))]))


Splits = DetectionSplits
