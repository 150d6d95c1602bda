"""Recognises what a source is, and hands it to its reader."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.data.dataset import UNSPLIT, Dataset
from selfsup.data.images import FileSet
from selfsup.data.names import (
    ARCHIVE_SUFFIXES,
    SHARD_SUFFIXES,
    is_image_name,
    is_url,
    is_video_name,
)
from selfsup.data.pixels.dicom import is_dicom_file
from selfsup.data.readers import named
from selfsup.data.readers.boxes.read import read_boxes
from selfsup.data.readers.custom import read_custom
from selfsup.data.readers.files import files_in, listing_once, subfolders
from selfsup.data.readers.folders import TWIN_MASKS, read_folder
from selfsup.data.readers.lists.read import join_lists, read_stated_list
from selfsup.data.readers.masks.read import as_mask_set, read_masks
from selfsup.data.readers.shards import read_shards, read_url
from selfsup.data.readers.tables import has_stated_table, with_tables
from selfsup.data.settings import DataSettings
from selfsup.data.store.packs import MANIFEST, read_pack
from selfsup.data.store.shard_names import expand
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS, argument_names


def _register_named(name: str) -> None:
    @DATASETS.register_module(name)
    def read(root: str | None = None) -> Dataset:
        return named.read_named(name, root)


for _name in named.NAMES:
    _register_named(_name)


@DATASETS.register_module("ImageList")
def _image_list(
    path: str | Mapping[str, str],
    root: str | None = None,
    columns: Mapping[str, Any] | None = None,
    settings: DataSettings | None = None,
) -> Dataset:
    """A list file, or one for each split, whose names are relative to `root`."""
    settings = settings or DataSettings()
    if isinstance(path, Mapping):
        return join_lists(
            {k: _image_list(file, root, columns, settings) for k, file in path.items()}
        )
    own = dataclasses.replace(settings, columns=columns or settings.columns)
    return read_stated_list(os.fspath(path), root and os.fspath(root), own)


def read_source(source: Any, settings: DataSettings) -> Dataset:
    """Read a path, a set's name, a registered type's config, or a user's own object."""
    dataset = _read(source, settings)
    return as_mask_set(dataset, source, settings) if dataset.lists_masks else dataset


def _read(source: Any, settings: DataSettings) -> Dataset:
    if isinstance(source, str):
        if os.path.exists(source) or source not in DATASETS.module_dict.keys() - named.NAMES:
            with listing_once():
                return _read_path(source, settings)
        source = {"type": source}
    if isinstance(source, Mapping) and "type" in source:
        if masks := read_masks(source, settings):
            return masks
        wants_settings = "settings" in (argument_names(DATASETS.lookup(source["type"])) or ())
        source = DATASETS.build(source, {"settings": settings} if wants_settings else None)
    return read_custom(source, settings.max_pixels)


def _read_path(path: str, settings: DataSettings) -> Dataset:
    if os.path.isdir(path):
        return _read_directory(path, settings)
    if is_url(path):
        return read_url(path, settings)
    if path.lower().endswith(SHARD_SUFFIXES):
        shards = expand(path)
        if not shards or (shards == [path] and not os.path.exists(path)):
            raise _not_found(path)
        return read_shards(shards, settings)
    if not os.path.exists(path):
        if (name := named.canonical_name(path)) is None:
            raise _not_found(path)
        return named.read_named(name)
    if is_image_name(path) or is_video_name(path) or is_dicom_file(path):
        return Dataset("image file", {UNSPLIT: FileSet([path], max_pixels=settings.max_pixels)})
    if path.lower().endswith(ARCHIVE_SUFFIXES):
        raise SelfsupError(
            f"{path} is compressed. Unpack it; only plain .tar shards are read as is."
        )
    if os.path.basename(path) == MANIFEST:
        return read_pack(os.path.dirname(path) or ".", settings.max_pixels)
    if boxes := read_boxes(path, settings):
        return boxes
    if path.lower().endswith((".yaml", ".yml")):
        raise SelfsupError(f"{path} does not describe a YOLO set: add `names` and `train`.")
    return _image_list(path, settings=settings)


def _not_found(path: str) -> SelfsupError:
    folder, name = os.path.split(path.rstrip("/"))
    beside = os.listdir(folder or ".") if os.access(os.path.join(folder, "."), os.R_OK) else []
    near = difflib.get_close_matches(name, [*beside, *(() if folder else named.NAMES)], n=1)
    hint = f"Did you mean '{os.path.join(folder, near[0])}'?" if near else None
    known = f"Give a folder, a list file or one of: {', '.join(named.NAMES)}."
    return SelfsupError(f"{path} does not exist. {hint or known}")


def _read_directory(path: str, settings: DataSettings) -> Dataset:
    if os.path.isfile(os.path.join(path, MANIFEST)):
        return read_pack(path, settings.max_pixels)
    if name := named.name_of_folder(path):
        return named.read_named(name, path)
    # Where data.columns names the labels of a table, that table goes before other annotations.
    stated = has_stated_table(path, settings)
    if boxes := read_boxes(path, settings, only_tables=stated):
        return boxes
    if not stated and (masks := read_masks(path, settings, twins=False)):
        return masks
    dataset = read_folder(path, settings)
    count = sum(map(len, dataset.splits.values()))
    if count < 10:  # shards may come with a picture or two
        shards = [str(shard) for shard in files_in(Path(path), *SHARD_SUFFIXES, deep=True)]
        shards = [shard for shard in shards if os.path.basename(shard) != "metadata.parquet"]
        if len(shards) >= max(count, 1):
            return read_shards(shards, settings, str(Path(path)))
    if not count:
        for folder in map(str, subfolders(Path(path))):
            if name := named.name_of_folder(folder):
                return named.read_named(name, folder)
    dataset = with_tables(path, dataset, settings)
    # Labels go before masks that differ from their images only in the extension.
    has_twins = not (dataset.classes or dataset.used) and TWIN_MASKS in dataset.unused.values()
    return (has_twins and read_masks(path, settings)) or dataset
