"""Labels and groups that are the names of the folders above each image."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from selfsup.data.dataset import Dataset
from selfsup.data.groups import folder_above, with_path_groups
from selfsup.data.images import ImageSet
from selfsup.data.names import class_order, split_word
from selfsup.data.readers.folders import class_name
from selfsup.data.readers.lists.stated import Stated, folder_level


def _folders(images: ImageSet, level: int) -> list[str]:
    return [folder_above(path, level) for path in images.paths()]


def _labelled(images: ImageSet, names: Sequence[str]) -> ImageSet:
    places = {name: place for place, name in enumerate(class_order(names))}
    return images.relabelled(np.array([places[name] for name in names], np.int64), tuple(places))


def with_stated_levels(layout: Dataset, stated: Stated) -> Dataset:
    """Apply a `label` or `group` of `data.columns` such as '..' or '../..'."""
    label, group = (folder_level(stated.get(role)) for role in ("label", "group"))
    if not (label or group):
        return layout
    splits = {}
    for name, images in layout.splits.items():
        if group:
            images = with_path_groups(images, group)
        if label and name != "unlabelled":
            folders = _folders(images, label)
            is_flat = len(set(folders)) == 1 and split_word(folders[0]) is not None
            images = images.relabelled(None) if is_flat else _labelled(images, folders)
        splits[name] = images
    kind = layout.kind.replace("unlabelled images", "class folders") if label else layout.kind
    return dataclasses.replace(layout, kind=kind, splits=splits)


def with_class_folders(layout: Dataset, root: str) -> Dataset:
    """Label a mask set by its top folders, such as `benign/` and `malignant/`."""

    def top(path: str) -> str:
        folders = os.path.relpath(path, root).split("/")[:-1]
        return class_name(next((name for name in folders if not split_word(name)), ""))

    tops = {s: [top(own.path(i)) for i in range(len(own))] for s, own in layout.splits.items()}
    counts = Counter(name for own in tops.values() for name in own)
    if len(counts) < 2 or not all(name and not any(map(str.isdigit, name)) for name in counts):
        return layout
    splits = {split: _labelled(layout.splits[split], own) for split, own in tops.items()}
    return dataclasses.replace(layout, splits=splits)
