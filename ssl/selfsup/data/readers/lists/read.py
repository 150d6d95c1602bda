"""List files: `path`, `path label`, or a table with a header. Loads no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset, joined
from selfsup.data.images import ImageSet
from selfsup.data.names import is_url, split_name
from selfsup.data.pixels.decode import MAX_PIXELS
from selfsup.data.readers.lists.columns import find_columns, find_path
from selfsup.data.readers.lists.entries import Entries
from selfsup.data.readers.lists.places import Places
from selfsup.data.readers.lists.remote_places import RemotePlaces
from selfsup.data.readers.lists.stated import Stated, checked, named_columns
from selfsup.data.readers.lists.table import Table
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError


def read_list(
    path: str,
    root: str | None = None,
    max_pixels: int = MAX_PIXELS,
    max_mb: float = DataSettings.max_annotation_mb,
    encoding: str | None = None,
    columns: Stated | None = None,
) -> Dataset:
    """Read a list file. Only a few of its images are looked for; the rest, when they are loaded."""
    kind = RemotePlaces if is_url(path) or is_url(root or "") else Places
    stated, places = checked(columns), kind(path, root, Texts(max_mb, encoding))
    return read_table(open_list(places, stated), places, stated, max_pixels)


def read_stated_list(path: str, root: str | None, settings: DataSettings) -> Dataset:
    limits = settings.max_pixels, settings.max_annotation_mb
    return read_list(path, root, *limits, settings.encoding, settings.columns)


def open_list(places: Places, stated: Stated) -> Table:
    return places.open(
        words=any(name not in (0, 1) for name in named_columns(stated) if isinstance(name, int))
    )


def read_table(table: Table, places: Places, stated: Stated, max_pixels: int) -> Dataset:
    path = find_path(table, stated if table.width > 1 else {}, places.has)
    locate = places.settle(table, path)
    entries = Entries(table, find_columns(table, stated, path), locate)
    splits = entries.splits(places.images(entries.names, max_pixels))
    encodings = [note.replace(places.path, places.name) for note in places.texts.notes]
    notes = [*encodings, *places.notes, *table.notes, *entries.faults]
    used = {table.name: "lists"}
    return Dataset("list file", splits, notes, [table.name], faults=entries.faults, used=used)


def as_split(layout: Dataset, name: str) -> Dataset:
    """A list that stands for one split. One with a split column of its own stays as it is."""
    if UNSPLIT not in layout.splits:
        return layout
    splits, notes = {**layout.splits}, layout.notes
    if name in HELD_OUT and "unlabelled" in splits:
        del splits["unlabelled"]
        notes = [note.replace("are only pretrained on", "are left out") for note in notes]
    splits[name] = splits.pop(UNSPLIT)
    return dataclasses.replace(layout, splits=splits, notes=notes)


def join_lists(lists: Mapping[str, Dataset]) -> Dataset:
    """Lists by the split that each stands for."""
    splits: dict[str, ImageSet] = {}
    parts = []
    for key, layout in lists.items():
        name = split_name(key)
        parts.append(part := as_split(layout, name or UNSPLIT))
        others = set(map(split_name, lists)) - {name, "unlabelled"}
        if name is None or others.intersection(part.splits):
            file = layout.watched[0]
            raise SelfsupError(f"{file} must list one split, under the key train, val or test.")
        for split, images in part.splits.items():
            splits[split] = joined([splits[split], images]) if split in splits else images
    return Dataset.of_parts("list files", splits, parts)
