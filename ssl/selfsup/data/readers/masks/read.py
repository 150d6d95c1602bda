"""Makes a Dataset of masks, from mask files or from the polygons of a set of boxes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from selfsup.data.dataset import MASKS, Dataset, split_title
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.readers.masks.legend import find_legend
from selfsup.data.readers.masks.pairing import Pairs, find_pairs
from selfsup.data.settings import DataSettings
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError


def read_masks(source: Any, settings: DataSettings) -> Dataset | None:
    """The images and their mask files. The classes are only found by the result's `complete`.

    Finding them reads the masks and may fail, and pretraining does not need them.
    """
    if (pairs := find_pairs(source, settings)) is None:
        return None
    splits: dict[str, ImageSet] = {}
    notes = list(pairs.texts.notes)
    for name, own in pairs.splits.items():
        splits[name] = images = FileSet(own, max_pixels=settings.max_pixels)
        images.targets = Masks(list(own), list(own.values()), split_title(source, name))
        if bare := [image for image, mask in own.items() if mask is None]:
            notes.append(f"{len(bare):,} image(s) of {name} have no mask, such as {bare[0]}.")
    if pairs.orphans:
        notes.append(f"{len(pairs.orphans):,} mask(s) have no image, such as {pairs.orphans[0]}.")
    return Dataset(
        "segmentation set",
        splits,
        notes + pairs.notes,
        targets=MASKS,
        faults=[f"{path} is a mask of no image." for path in pairs.orphans],
        used=dict.fromkeys(pairs.masks, "masks"),
        unused=dict.fromkeys(pairs.orphans, "a mask of no image"),
        complete=partial(_with_classes, pairs),
    )


def masks_beside(boxes: Dataset, settings: DataSettings) -> Dataset | None:
    """The mask files of a set of boxes. If they are unclear, only a segmenter is stopped."""
    try:
        return read_masks(boxes.opened_from, settings)
    except SelfsupError:
        return None


def _with_classes(pairs: Pairs, dataset: Dataset, settings: DataSettings) -> Dataset:
    legend = find_legend(pairs, settings)

    def with_legend(images: ImageSet) -> ImageSet:
        return images.with_targets(replace(images.masks, legend=legend, settings=settings.plain()))

    notes = list(dict.fromkeys([*legend.notes, *pairs.texts.notes, *dataset.notes]))
    used = dict.fromkeys(pairs.texts.opened, "lists") | dataset.used
    return replace(dataset.map(with_legend), notes=notes, used=used, complete=None)


def drawn_masks(dataset: Dataset, settings: DataSettings) -> Dataset:
    """A set of boxes as one of masks, in which each object fills its polygon or else its box."""

    def drawn(images: ImageSet) -> ImageSet:
        return images.with_targets(Masks.of_objects(images.boxes, settings.plain()))

    return replace(dataset.map(drawn), targets=MASKS)
