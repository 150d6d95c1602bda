"""Groups that follow from the images' paths: stated folders, patient folders, shared sources."""

from __future__ import annotations

import os
import re

import numpy as np

from selfsup.data.images import ImageSet, unnamed
from selfsup.data.names import group_number
from selfsup.data.readers.folders import OF_ONE_SUBJECT, class_name

_SAMPLE = 256
# The source in Roboflow's `NAME.rf.HASH.jpg`, and in the name of a frame or tile that was picked.
_SOURCE = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+$|([^/]+\.\w{3,5})_(?:t|x|frame)_\d[^/]*$")


def with_path_groups(
    images: ImageSet, level: int | None = None, by_subject: bool = False
) -> ImageSet:
    """`images` in the groups of their folders `level` up, or else in those that paths show.

    Args:
        by_subject: Whether folders such as `patient_07` count. The reader of class folders has
            decided that already.
    """
    if not level and images.groups is not None:
        return images
    sample = [images.path(index) for index in images.sample_indices(_SAMPLE)]
    if level := level or (_subject_level(sample) if by_subject else None):
        names = (folder_above(path, level) for path in images.paths())
        return images.grouped(np.array(list(map(group_number, names)), np.int64))
    if not any(map(_source, sample)):
        return images
    # Names such as `1_jpg` recur in every project, so these groups have no name.
    sources, groups = np.unique([_source(p) or p for p in images.paths()], return_inverse=True)
    return images.grouped(unnamed(groups)) if 1 < len(sources) < len(groups) else images


def _source(path: str) -> str | None:
    folder, name = os.path.split(path)
    found = _SOURCE.match(name)
    return found and (found[2] or os.path.join(folder, found[1]))


def folder_above(path: str, level: int) -> str:
    """The name of the folder `level` up from the file."""
    return class_name(["", *os.path.abspath(path).rsplit("/", level + 1)][-level - 1])


def _subject_level(paths: list[str]) -> int | None:
    """The highest of the four folders above the images that names several subjects."""
    for level in (4, 3, 2, 1):
        folders = {folder_above(path, level) for path in paths}
        if len(folders) > 1 and all(map(OF_ONE_SUBJECT.fullmatch, folders)):
            return level
    return None
