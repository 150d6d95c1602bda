"""Recognises a set of boxes in any of its formats, and makes it a Dataset."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.data.dataset import BOXES, Dataset, LazySplits, split_title
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.readers import files
from selfsup.data.readers.boxes import box_tables, coco, cvat, labelme, voc, yolo
from selfsup.data.readers.boxes.files import Recognised, shown_size
from selfsup.data.readers.lists.stated import checked
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import EMPTY, DataSettings
from selfsup.data.targets.boxes import Boxes, LabelledImage, with_ids_from_names

Finder = Callable[[Path, Texts], Recognised | None]

_FINDERS = (yolo.find_described, coco.find, voc.find, yolo.find, cvat.find, labelme.find)
_MOST_WRAPPERS = 8


def _find(path: Any, finders: list[Finder], texts: Texts) -> Recognised | None:
    for _ in range(_MOST_WRAPPERS):
        if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
            break
        for find in finders:
            if found := find(Path(os.path.abspath(path)), texts):
                return found
        path = files.wrapped(os.fspath(path))
    return None


@files.listing_once()
def read_boxes(path: Any, settings: DataSettings, only_tables: bool = False) -> Dataset | None:
    """The set in a folder or in one annotation file. Each split is read when it is first used."""
    texts = Texts.of(settings)
    in_table: Finder = partial(box_tables.find, stated=checked(settings.columns))
    if (found := _find(path, [in_table] if only_tables else [*_FINDERS, in_table], texts)) is None:
        return None
    notes: list[str] = list(found.notes)
    used: dict[str, str] = {}

    def read(name: str) -> ImageSet:
        boxes = replace(found.read(name), name=split_title(path, name))
        boxes = _with_missing(boxes, name, settings.missing_annotations)
        notes.extend(note for note in (*boxes.notes, *texts.notes) if note not in notes)
        used.update(dict.fromkeys(texts.opened, "annotations"))
        boxes = replace(boxes, pages=settings.pages or boxes.pages)
        images = FileSet(boxes.paths, max_pixels=settings.max_pixels).with_pages(boxes.pages)
        images.targets = boxes
        if boxes.images and boxes.images[0].group is not None:
            images.groups = np.array([image.group for image in boxes.images])
        return images

    splits = LazySplits(found.splits, read)
    return Dataset(f"{found.format} detection set", splits, notes, targets=BOXES, used=used)


def _with_missing(boxes: Boxes, split: str, stated: str | None) -> Boxes:
    """Take the images that have no annotation file for empty, or for unlabelled."""
    images, unlabelled = list(boxes.images), list(boxes.unlabelled)
    missing = [image.path for image in images if not image.has_file]
    share, notes = len(missing) / max(len(images), 1), list(boxes.notes)
    if split == "test" and share == 1:  # published without its answers, to be predicted
        return boxes
    if stated == EMPTY and unlabelled:
        empty = [LabelledImage.of(p, Path(p).stem, shown_size(p), []) for p in unlabelled]
        images, unlabelled = images + with_ids_from_names(empty), []
    elif stated != EMPTY and (stated or boxes.format != "yolo"):
        images, unlabelled = [image for image in images if image.has_file], missing + unlabelled
    elif missing:
        notes.append(f"{len(missing):,} images have no label file and count as having no objects.")
    if unlabelled:
        notes.append(
            f"{len(unlabelled):,} images have no annotation, and so are unlabelled. If they show "
            "no object, state data.missing_annotations=empty."
        )
    return replace(
        boxes, images=images, unlabelled=tuple(unlabelled), notes=tuple(notes), missing_share=share
    )
