"""List files: `path`, `path label`, or a table with a header. Loads no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset, joined
from selfsup.data.images import ImageSet
from selfsup.data.names import is_url, split_name
from selfsup.data.readers.lists.columns import find_columns, find_path
from selfsup.data.readers.lists.entries import Entries
from selfsup.data.readers.lists.places import Places, RemotePlaces, file_name
from selfsup.data.readers.lists.stated import Stated, checked
from selfsup.data.readers.lists.table import Table
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError


def read_stated_list(path: str, root: str | None, settings: DataSettings) -> Dataset:
    """Read a list file. Only a few of its images are looked for; the rest, when they are loaded."""
    kind = RemotePlaces if is_url(path) or is_url(root or "") else Places
    stated, places = checked(settings.columns), kind(path, root, Texts.of(settings))
    return table_dataset(places.open(stated), places, stated, settings.max_pixels)


def table_dataset(table: Table, places: Places, stated: Stated, max_pixels: int) -> Dataset:
    path = find_path(table, stated, places)
    locate = places.settle(table, path)
    columns, of_masks = find_columns(table, stated, path), places.of_masks()
    has_masks = columns.mask is not None and any(table.column(columns.mask))
    locate_mask = of_masks.settle(table, columns.mask or 0) if has_masks else file_name
    entries = Entries(table, columns, locate, locate_mask)
    images = places.images(entries.names, max_pixels)
    masks = of_masks.images(entries.mask_names, max_pixels)
    if any(masks.path(row) == images.path(row) for row in range(len(masks))):
        raise SelfsupError(
            f"{table.name} names an image as its own mask. Write each mask's folder."
        )
    splits = entries.splits(images, masks)
    encodings = [note.replace(places.path, places.name) for note in places.texts.notes]
    notes = [*encodings, *places.notes, *table.notes, *entries.faults]
    used = {table.name: "lists"}
    return Dataset("list file", splits, notes, faults=entries.faults, used=used)


def as_split(dataset: Dataset, name: str) -> Dataset:
    """A list that stands for one split. One with a split column of its own stays as it is."""
    if UNSPLIT not in dataset.splits:
        return dataset
    labelled = {name: dataset.splits[UNSPLIT]}
    rest = {} if name in HELD_OUT else {s: p for s, p in dataset.splits.items() if s != UNSPLIT}
    return dataclasses.replace(dataset, splits=rest | labelled)


def join_lists(lists: Mapping[str, Dataset]) -> Dataset:
    """Lists by the split that each stands for."""
    splits: dict[str, ImageSet] = {}
    parts = []
    for key, dataset in lists.items():
        name = split_name(key)
        parts.append(part := as_split(dataset, name or UNSPLIT))
        others = set(map(split_name, lists)) - {name, "unlabelled"}
        if name is None or others.intersection(part.splits):
            file = next(iter(dataset.used))
            raise SelfsupError(f"{file} must list one split, under the key train, val or test.")
        for split, images in part.splits.items():
            splits[split] = joined([splits[split], images]) if split in splits else images
    return Dataset.of_parts("list files", splits, parts)
