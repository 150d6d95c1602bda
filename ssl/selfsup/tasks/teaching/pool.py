"""The images that a detector or a segmenter may give pseudo-labels to."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from selfsup.console import logger
from selfsup.data.batches.annotated import AnnotatedBatches
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.pictures import first_readable
from selfsup.data.dataset import Dataset
from selfsup.data.geometry import FIT
from selfsup.data.groups import with_path_groups
from selfsup.data.identity import image_keys, mixed
from selfsup.data.images import Chain, ImageSet
from selfsup.data.names import is_image_name
from selfsup.data.opening import open_dataset, open_images
from selfsup.data.parts import in_parts
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.readers.lists.stated import checked, folder_level
from selfsup.data.settings import DataSettings
from selfsup.data.splits import held_out_parts, without_held_out
from selfsup.errors import SelfsupError
from selfsup.tasks.base import Task
from selfsup.tasks.teaching.settings import Teaching

_PROBED = 32


def add_pool(dataset: BatchSet, task: Task, data: DataSettings, teaching: Teaching | None) -> None:
    """Give `dataset` the images of `--pool`, and those of `--data` whose targets it lacks."""
    if not isinstance(dataset, AnnotatedBatches):
        if teaching is None:
            return
        raise SelfsupError(
            "--pool is for detectors and segmenters that train on DetectionDataset or "
            "SegmentationDataset. For class labels: selfsup train selftrain --data POOL "
            "--val-data LABELLED."
        )
    splits = task.splits(data)
    if teaching is None:
        if count := len(splits.train.unannotated()):
            logger.info(f"{count:,} images have no annotation. --pool DATA learns from them too.")
        return
    parts = [splits.train.unannotated(), splits.train.annotated()]
    sets = [each for each in (data.source, data.val_source) if isinstance(each, Dataset)]
    for images, own in _open(teaching.pool, data):
        parts.append(images)
        sets += own
    held = [splits.queries, *(part for each in sets for part in held_out_parts(each).values())]
    pool: ImageSet = Chain([_outside_groups(part, held, data) for part in parts if len(part)])
    pool = without_held_out(pool, also=held)
    left_out = sum(map(len, parts)) - len(pool)
    keys, rows = np.unique(image_keys(pool), return_index=True)
    new = ~np.isin(keys, image_keys(dataset.images))
    if not new.any():
        raise SelfsupError(
            "The pool has no image that is not annotated or held out. Give --pool a folder of "
            "further images, or leave out --pool and --teacher."
        )
    pool = pool.subset(rows[new][np.argsort(mixed(keys[new], data.split_seed))])
    note = f" {left_out:,} more are held out, or copies of such, or in their groups."
    logger.info(f"The pool has {len(pool):,} images without annotations.{note if left_out else ''}")
    if data.tile and getattr(dataset, "scale", FIT) != FIT:  # a segmenter that takes crops
        tiles = in_parts(pool, data.tile, [], data.pages)
        pool = tiles.subset(np.random.default_rng(data.split_seed).permutation(len(tiles)))
    dataset.pool = pool.in_format(dataset.images.pixels)
    _require_readable(dataset.pool)


def _open(source: Any, data: DataSettings) -> list[tuple[ImageSet, list[Dataset]]]:
    """The images of each source, and the set whose val and test splits stay out of the pool."""
    plain = dataclasses.replace(data.plain(), columns=None, tile=None)
    if source is None:
        return []
    if isinstance(source, list | tuple):
        if all(is_image_name(str(each)) for each in source):
            return [(open_images(source, plain), [])]
        return [found for each in source for found in _open(each, data)]
    is_data = isinstance(data.source, Dataset) and data.source.is_from(source)
    dataset = open_dataset(source, data if is_data else plain, None)
    return [(open_images(dataset, plain), [dataset])]


def _outside_groups(images: ImageSet, held: list[ImageSet], data: DataSettings) -> ImageSet:
    """`images` without targets, less those whose folder is named as a held-out group is.

    Only annotated images come with their groups, so those of the others are read from the paths.
    """
    images = images.with_targets(None)
    named = [part.groups[part.groups >= 0] for part in held if part.groups is not None]
    if not named:
        return images
    level = folder_level(checked(data.columns).get("group"))
    groups = with_path_groups(images.grouped(None), level, by_subject=True).groups
    if groups is None:
        return images
    return images.subset(np.flatnonzero(~np.isin(groups, np.concatenate(named))))


def _require_readable(pool: ImageSet) -> None:
    """The first round comes halfway through a run, which is too late to find this out."""
    count = min(len(pool), _PROBED)
    try:
        first_readable(pool.load, 0, count, [])
    except UnreadableImage as error:
        raise SelfsupError(
            f"None of {count} images drawn from the pool can be read as the annotated ones are. "
            f"{error}"
        ) from None
