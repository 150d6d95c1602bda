"""Makes a Dataset of masks, from mask files or from the polygons of a set of boxes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.data.dataset import MASKS, Dataset, split_title
from selfsup.data.groups import with_path_groups
from selfsup.data.images import Chain, FileSet, ImageSet
from selfsup.data.parts import PartSet, find_stack, in_parts
from selfsup.data.pixels.raster import BANDS
from selfsup.data.readers.masks.class_files import find_class_file
from selfsup.data.readers.masks.legend import find_legend
from selfsup.data.readers.masks.pairing import find_pairs
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import EMPTY, DataSettings
from selfsup.data.targets.boxes import LabelledImage
from selfsup.data.targets.mask_files import Stored
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError


def read_masks(source: Any, settings: DataSettings, twins: bool = True) -> Dataset | None:
    """A folder's images and their mask files. `twins`: `a.png` may be the mask of `a.jpg`."""
    if (pairs := find_pairs(source, settings, twins)) is None:
        return None
    splits: dict[str, ImageSet] = {}
    for name, own in pairs.splits.items():
        images = FileSet(own, max_pixels=settings.max_pixels)
        files = FileSet((mask or "" for mask in own.values()), max_pixels=settings.max_pixels)
        splits[name] = images.with_targets(Masks.of_files(images, files, own.values()))
    found = Dataset(
        "",
        splits,
        [*pairs.texts.notes, *pairs.notes],
        faults=[f"{path} is a mask of no image." for path in pairs.orphans],
        used=dict.fromkeys(pairs.texts.opened, "lists"),
        unused=pairs.unused | dict.fromkeys(pairs.orphans, "a mask of no image"),
    )
    if pairs.orphans:
        found.notes.append(f"{len(pairs.orphans):,} mask(s) have no image, as {pairs.orphans[0]}.")
    return as_mask_set(found, source, settings, pairs.homes)


def as_mask_set(
    dataset: Dataset, source: Any, settings: DataSettings, homes: Sequence[Path] = ()
) -> Dataset:
    """A set whose images have mask files. The classes are only found by the result's `complete`.

    Finding them reads the masks and may fail, and pretraining does not need them.

    Args:
        homes: The folders in which a class file may lie. By default, those of the set's tables.
    """
    notes, used = list(dataset.notes), dict(dataset.used)
    splits: dict[str, ImageSet] = {}
    for name, images in dataset.splits.items():
        masks = images.targets
        masks = masks if isinstance(masks, Masks) else Masks.of_files(images, images, ())
        sources = list(masks.sources)
        if settings.missing_annotations == EMPTY and (name != "test" or any(sources)):
            sources = [own or LabelledImage.of("", 0, (0, 0), []) for own in sources]
        if bare := [image.path for image, own in zip(masks.images, sources) if own is None]:
            notes.append(
                f"{len(bare):,} image(s) of {name} have no mask, such as {bare[0]}, and so are "
                "unlabelled. If they are all background, state data.missing_annotations=empty."
            )
        used |= {own.path: "masks" for own in sources if isinstance(own, Stored)}
        masks = replace(masks, sources=sources, name=split_title(source, name))
        splits[name] = _in_slices(
            images.with_targets(masks), len(splits) + 1, settings.pages, notes
        )
    homes = homes or [Path(os.path.dirname(table)) for table in dataset.used]
    found = replace(dataset, splits=splits, notes=notes, used=used, targets=MASKS, partial=False)
    return replace(found, kind="segmentation set", complete=partial(_with_classes, homes))


def _in_slices(images: ImageSet, number: int, pages: str | None, notes: list[str]) -> ImageSet:
    """Each slice of a stack, with the same page of its mask. `number` is that of the split."""
    if pages == BANDS or not find_stack(images, pages):
        return images.with_pages(pages)
    files = with_path_groups(images, by_subject=True)
    if not isinstance(parts := in_parts(files, None, notes, pages), PartSet):
        return images
    if files.groups is None and parts.groups is not None:  # each split counts its files from 0
        parts.groups = parts.groups - (number << 32)
    sources = [
        own._replace(page=page, pages=count) if isinstance(own, Stored) else own
        for own, (page, count) in zip(parts.masks.sources, parts.frames())
    ]
    slices = [Stored(parts, row) for row in range(len(parts))]
    return parts.with_targets(replace(parts.masks, images=slices, sources=sources))


def masks_beside(boxes: Dataset, settings: DataSettings) -> Dataset | None:
    """The mask files of a set of boxes. If they are unclear, only a segmenter is stopped."""
    try:
        return read_masks(boxes.opened_from, settings)
    except SelfsupError:
        return None


def _with_classes(homes: Sequence[Path], dataset: Dataset, settings: DataSettings) -> Dataset:
    sources = (own for images in dataset.splits.values() for own in images.masks.sources)
    files, texts = [own for own in sources if isinstance(own, Stored)], Texts.of(settings)
    legend, notes = find_legend(files, find_class_file(homes), texts, settings)

    def with_legend(images: ImageSet) -> ImageSet:
        return images.with_targets(replace(images.masks, legend=legend, settings=settings.plain()))

    notes = list(dict.fromkeys([*notes, *texts.notes, *dataset.notes]))
    used = dict.fromkeys(texts.opened, "lists") | dataset.used
    return replace(dataset.map(with_legend), notes=notes, used=used, complete=None)


def drawn_masks(dataset: Dataset, settings: DataSettings) -> Dataset:
    """A set of boxes as one of masks, in which each object fills its polygon or else its box."""

    def drawn(images: ImageSet) -> ImageSet:
        masks = Masks.of_objects(images, images.boxes, settings.plain())
        if not len(bare := images.unannotated()):
            return images.with_targets(masks)
        more = Masks.of_files(bare, bare, ())
        both = replace(
            masks, images=[*masks.images, *more.images], sources=[*masks.sources, *more.sources]
        )
        return Chain([images, bare]).with_targets(both)

    return replace(dataset.map(drawn), targets=MASKS)
