"""Recognises what `--data` names, and reads it."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import warn_once
from selfsup.data import detection, segmentation
from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset
from selfsup.data.detection.splits import DetectionSplits, detection_format
from selfsup.data.fingerprints import digest, file_state
from selfsup.data.images import Chain, FileSet, ImageSet
from selfsup.data.names import (
    ARCHIVE_SUFFIXES,
    EXTENSIONS,
    SHARD_SUFFIXES,
    group_number,
    is_image_name,
    is_url,
    is_video_name,
)
from selfsup.data.parts import in_parts
from selfsup.data.pixels.dicom import is_dicom_file
from selfsup.data.readers import named
from selfsup.data.readers.custom import read_custom
from selfsup.data.readers.files import files_in, listing_once, subfolders
from selfsup.data.readers.folders import all_images, read_folder
from selfsup.data.readers.levels import with_class_folders, with_stated_levels
from selfsup.data.readers.lists.read import join_lists, read_stated_list
from selfsup.data.readers.lists.stated import checked
from selfsup.data.readers.shards import read_shards, read_url
from selfsup.data.readers.tables import UnclearTable, has_stated_table, with_tables
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits, _pool, _without, split_layout
from selfsup.data.store.packs import MANIFEST, read_pack
from selfsup.data.store.shard_names import expand
from selfsup.data.store.video import as_frames
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS, argument_names

DETECTION = "detection set"
SEGMENTATION = "segmentation set"
_NOT_WATCHED = (DETECTION, SEGMENTATION)

_READ_BY = ("max_pixels", "max_annotation_mb", "encoding", "columns", "tile", "frame_interval")
_LARGEST_DEFAULT_SIZE = 224
_SMALL_IMAGE = 64
_REMEMBERED = 4
_CLOCK_TICK = 2.0  # the coarsest that file systems keep time in

_recent: dict[tuple[object, ...], tuple[str, Dataset]] = {}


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


def open_dataset(source: Any, settings: DataSettings) -> Dataset:
    """Read a path, a set's name, a registered type's config, or an ImageSet or Dataset itself.

    A run asks several times, so the answer is kept until the files behind it change.
    """
    if source is None or (isinstance(source, str) and not source.strip()):
        raise SelfsupError("No data was given. Name a folder, list file or known set with --data.")
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(source)
        if not os.path.exists(source) and source in DATASETS.module_dict.keys() - named.NAMES:
            source = {"type": source}
    if isinstance(source, Mapping) and (masked := segmentation.mask_set_images(source, settings)):
        return _finished(Dataset(SEGMENTATION, *masked), str(source), settings)
    if isinstance(source, str):
        read, maker = functools.partial(_read_path, source, settings), None
    elif isinstance(source, Mapping) and "type" in source:
        read, maker = functools.partial(_build, source, settings), DATASETS.lookup(source["type"])
    else:
        return _finished(read_custom(source, settings.max_pixels), type(source).__name__, settings)
    context = (os.getcwd(), os.environ.get("SELFSUP_DATASETS"), os.environ.get("SELFSUP_CACHE"))
    key = (repr(source), maker, *context, *(repr(getattr(settings, name)) for name in _READ_BY))
    state, layout = _recent.pop(key, ("", None))
    if layout is None or state != _state(layout):
        started = time.time()
        layout = _finished(read(), str(source), settings)
        state = _state(layout)
        # Another change within the clock's tick would leave the times as they are.
        if layout.kind in _NOT_WATCHED or _changed_since(layout, started - _CLOCK_TICK):
            return layout
    if _is_plain(source):
        _recent[key] = state, layout
    while len(_recent) > _REMEMBERED:
        del _recent[next(iter(_recent))]
    return layout


def _is_plain(value: Any) -> bool:
    """Whether `repr` says everything about `value`."""
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | type | os.PathLike)


def _state(layout: Dataset) -> str:
    return digest(map(file_state, layout.watched))


def _changed_since(layout: Dataset, moment: float) -> bool:
    try:
        return any(os.stat(path).st_ctime > moment for path in layout.watched)
    except OSError:  # as for any URL, which is then asked each time
        return True


def _build(config: Mapping[str, Any], settings: DataSettings) -> Dataset:
    wants_settings = "settings" in (argument_names(DATASETS.lookup(config["type"])) or ())
    built = DATASETS.build(config, {"settings": settings} if wants_settings else None)
    return read_custom(built, settings.max_pixels)


def _finished(layout: Dataset, name: str, settings: DataSettings) -> Dataset:
    if not layout.splits:
        raise SelfsupError(f"{name} has no images. These types are read: {', '.join(EXTENSIONS)}.")
    layout = with_stated_levels(layout, checked(settings.columns))
    notes, faults, splits = list(layout.notes), list(layout.faults), {}
    for split, images in layout.splits.items():
        frames = as_frames(images, settings.frame_interval, faults, notes)
        splits[split] = parts = in_parts(frames, settings.tile, notes)
        if images.groups is None and parts.groups is not None:  # each split counts its files from 0
            parts.groups = parts.groups + group_number(split)
    if not any(map(len, splits.values())):
        raise SelfsupError(f"{name} has no images. {faults[-1]}")
    return dataclasses.replace(layout, splits=splits, notes=notes, faults=faults)


def _read_path(path: str, settings: DataSettings) -> Dataset:
    if os.path.isdir(path):
        with listing_once():
            return _read_directory(path, settings)
    if is_url(path):
        return read_url(path, settings)
    if path.lower().endswith(SHARD_SUFFIXES):
        shards = expand(path)
        if not shards or (shards == [path] and not os.path.exists(path)):
            raise _not_found(path)
        return read_shards(shards, settings)
    if not os.path.exists(path):
        name = named.canonical_name(path)
        if name is None:
            raise _not_found(path)
        return named.read_named(name)
    if is_image_name(path) or is_video_name(path) or is_dicom_file(path):
        images = FileSet([path], max_pixels=settings.max_pixels)
        return Dataset("image file", {UNSPLIT: images}, watched=[path])
    if path.lower().endswith(ARCHIVE_SUFFIXES):
        raise SelfsupError(
            f"{path} is compressed. Unpack it; only plain .tar shards are read as is."
        )
    if os.path.basename(path) == MANIFEST:
        return read_pack(os.path.dirname(path) or ".", settings.max_pixels)
    if path.lower().endswith((".json", ".yaml", ".yml")) or detection_format(path, settings):
        return _read_detection(path, settings)
    return _image_list(path, settings=settings)


def _not_found(path: str) -> SelfsupError:
    folder, name = os.path.split(path.rstrip("/"))
    beside = os.listdir(folder or ".") if os.access(os.path.join(folder, "."), os.R_OK) else []
    near = difflib.get_close_matches(name, [*beside, *(() if folder else named.NAMES)], n=1)
    hint = f"Did you mean '{os.path.join(folder, near[0])}'?" if near else None
    known = f"Give a folder, a list file or one of: {', '.join(named.NAMES)}."
    return SelfsupError(f"{path} does not exist. {hint or known}")


def _read_detection(path: str, settings: DataSettings) -> Dataset:
    """The images that a detector would train and validate on, without their boxes."""
    own = dataclasses.replace(settings, val_source=None)
    train, held = (detection.open_detection(path, split, own) for split in ("train", None))
    splits: dict[str, ImageSet] = {
        name: FileSet(part.paths, max_pixels=settings.max_pixels)
        for name, part in (("train", train), ("test" if held.split == "test" else "val", held))
    }
    splits["unlabelled"] = FileSet(train.unlabelled, max_pixels=settings.max_pixels)
    note = "This is a detection set: its boxes are not used here."
    return Dataset(DETECTION, splits, [note, *train.notes])


def annotated_with(source: Any, settings: DataSettings) -> str | None:
    """DETECTION or SEGMENTATION for such a set, unless a table's labels are asked for."""
    with listing_once():
        format = detection_format(source, settings)
        if format != "csv" and has_stated_table(source, settings):
            return None
        if format:
            return DETECTION
        return SEGMENTATION if segmentation.is_mask_set(source) else None


def detection_images(splits: DetectionSplits) -> dict[str, ImageSet]:
    """The images of each split of a detection set, as its files have them."""
    settings = splits.settings
    sets = {name: splits.read(name) for name in splits.layout.readers}
    files = {name: found.paths for name, found in sets.items()}
    if rest := sorted({file for found in sets.values() for file in found.unlabelled}):
        files["unlabelled"] = rest
    return {name: FileSet(own, max_pixels=settings.max_pixels) for name, own in files.items()}


def _read_directory(path: str, settings: DataSettings) -> Dataset:
    if os.path.isfile(os.path.join(path, MANIFEST)):
        return read_pack(path, settings.max_pixels)
    if name := named.name_of_folder(path):
        return named.read_named(name, path)
    kind = annotated_with(path, settings)
    if kind == DETECTION:
        return _read_detection(path, settings)
    if kind and (masked := segmentation.mask_set_images(path, settings)):
        return with_class_folders(Dataset(SEGMENTATION, *masked), path)
    layout = read_folder(path, settings)
    count = sum(map(len, layout.splits.values()))
    if count < 10:  # shards may come with a picture or two
        shards = [str(shard) for shard in files_in(Path(path), *SHARD_SUFFIXES, deep=True)]
        shards = [shard for shard in shards if os.path.basename(shard) != "metadata.parquet"]
        if len(shards) >= max(count, 1):
            return read_shards(shards, settings, str(Path(path)))
    if not count:
        for folder in map(str, subfolders(Path(path))):
            if name := named.name_of_folder(folder):
                return named.read_named(name, folder)
    return with_tables(path, layout, settings)


def open_splits(settings: DataSettings) -> Splits:
    layout = open_dataset(settings.source, settings)
    if settings.val_source is None:
        return split_layout(layout, settings)
    scored = split_layout(open_dataset(settings.val_source, settings), settings)
    notes = [*layout.notes, *scored.notes]
    pool = _pool(layout)
    if scored.query_split == "train":
        notes.append("--val-data has no labels, so only label-free scores are computed.")
        return Splits(_without(pool, scored.queries, notes), None, scored.queries, "val", notes)
    return dataclasses.replace(scored, train=_without(pool, scored.queries, notes), notes=notes)


def supervised_splits(settings: DataSettings) -> Splits:
    """The parts for a model that learns from labels, which it finds in `bank`.

    Where the first source has most classes of the second, it is trained on and the second only
    scored.
    """
    if settings.val_source is None or settings.val_source == settings.source:
        return open_splits(dataclasses.replace(settings, val_source=None))
    layout, other = (open_dataset(s, settings) for s in (settings.source, settings.val_source))
    own = layout.splits.get("train") or layout.splits.get(UNSPLIT)
    labelled = {name: part for name, part in other.splits.items() if part.labels is not None}
    name = next((name for name in (*HELD_OUT, "train", UNSPLIT) if name in labelled), "")
    classes = set(labelled[name].classes if name else ())
    if own is None or 2 * len(classes & set(own.classes)) <= len(classes):
        splits = open_splits(settings)
        note = "--data lacks the classes of --val-data, so only --val-data is trained on."
        return dataclasses.replace(splits, notes=[*splits.notes, note])
    queries = labelled[name]
    notes = [*layout.notes, *other.notes, "--data is trained on, and --val-data is only scored."]
    parts = {"train": _without(own, queries, notes), name if name in HELD_OUT else "val": queries}
    return split_layout(Dataset(layout.kind, parts, notes), settings)


def open_images(source: Any, settings: DataSettings | None = None) -> ImageSet:
    """Every image of a source, whatever its splits. The labels are kept if all have them."""
    settings = settings or DataSettings()
    if isinstance(source, list | tuple) and all(isinstance(s, str | os.PathLike) for s in source):
        if not source:
            raise SelfsupError("The list of images is empty.")
        if all(is_image_name(os.fspath(path)) for path in source):
            return in_parts(FileSet(source, max_pixels=settings.max_pixels), settings.tile, [])
        return Chain([open_images(path, settings) for path in source])
    parts, kind = None, annotated_with(source, settings)
    if kind == DETECTION:
        parts = detection_images(DetectionSplits(source, settings))
    elif kind and (masked := segmentation.mask_set_images(source, settings, hold_out=False)):
        parts = masked[0]
    if parts is not None:
        paths = dict.fromkeys(part.path(i) for part in parts.values() for i in range(len(part)))
        return in_parts(FileSet(paths, max_pixels=settings.max_pixels), settings.tile, [])
    try:
        layout = open_dataset(source, settings)
    except UnclearTable as error:
        if settings.columns:
            raise
        warn_once(f"The images are read without labels. {error}")
        return in_parts(all_images(os.path.expanduser(source), settings), settings.tile, [])
    if layout.partial:
        everything = in_parts(all_images(os.path.expanduser(source), settings), settings.tile, [])
        if len(everything) > sum(map(len, layout.splits.values())):
            return everything
    sets = list(layout.splits.values())
    images = sets[0] if len(sets) == 1 else Chain(sets)
    labels = [part.labels for part in sets if part.labels is not None]
    if len(labels) == len(sets) > 1:
        return images.relabelled(np.concatenate(labels), sets[0].classes)
    return images


def resolve_settings(settings: DataSettings) -> DataSettings:
    """`settings` with `image_size` and `crop_ratio` filled in from the images."""
    size, ratio = settings.image_size, settings.crop_ratio
    if size is None:
        layout = open_dataset(settings.source, settings)
        size = min(next(iter(layout.splits.values())).typical_side(), _LARGEST_DEFAULT_SIZE)
        if size > _SMALL_IMAGE:
            size -= size % 16  # whole patches for a ViT
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise SelfsupError(f"The image size must be a positive whole number, but is {size!r}.")
    if ratio is None:
        ratio = 1.0 if size <= _SMALL_IMAGE else 0.875
    if not isinstance(ratio, int | float) or not 0 < ratio <= 1:
        raise SelfsupError(f"data.crop_ratio must be above 0 and at most 1, but is {ratio!r}.")
    return dataclasses.replace(settings, image_size=size, crop_ratio=ratio)
