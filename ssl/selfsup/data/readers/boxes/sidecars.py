"""Layouts with one annotation file for each image, as VOC and LabelMe have."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from selfsup.data.names import IMAGE_SUFFIXES
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import MOST_TRIED, start_of
from selfsup.errors import SelfsupError

_ANNOTATION_FOLDERS = ("Annotations", "labels", "xml", "xmls")
_IMAGE_FOLDERS = ("JPEGImages", "images", "PNGImages")


@dataclass(frozen=True)
class Part:
    """A folder of annotation files, that of their images, and any list that picks some of them.

    `deep`: the annotations have a folder of their own, whose subfolders count too.
    """

    annotations: Path
    images: Path
    deep: bool
    listing: Path | None = None

    @cached_property
    def pictures(self) -> dict[str, list[Path]]:
        found = files.files_in(self.images, *IMAGE_SUFFIXES, deep=self.deep)
        return files.by_stem(found, self.images)

    def annotation_files(self, suffix: str) -> dict[str, Path]:
        found = files.files_in(self.annotations, suffix, deep=self.deep)
        return {str(path.relative_to(self.annotations).with_suffix("")): path for path in found}

    def image(self, stem: str, named: str = "") -> Path:
        """The image with an annotation's stem, else the one it names, which may be out of date."""
        found = self.pictures.get(stem, [])
        if len(found) > 1:
            found = [path for path in found if path.name in files.tails(named)] or found
        if len(found) > 1:
            raise SelfsupError(f"{found[0]} and {found[1]} have one name. Rename or remove one.")
        if found:
            return found[0]
        return files.locate(named, [self.annotations, self.images]) or self.images / named


def find_part(folder: Path, suffix: str, marker: re.Pattern[str]) -> Part | None:
    """Where `folder` keeps the files with `suffix` that `marker` identifies."""
    images = files.subfolder(folder, *_IMAGE_FOLDERS) or folder
    own = (files.subfolder(folder, name) for name in _ANNOTATION_FOLDERS)
    places = dict.fromkeys(filter(None, own), True) | {folder: False, images: False}
    for place, deep in places.items():
        tried = files.files_in(place, suffix, deep=deep)[:MOST_TRIED]
        if any(marker.search(start_of(path)) for path in tried):
            return Part(place, images, deep)
    return None


def find_splits(folder: Path, suffix: str, marker: re.Pattern[str]) -> dict[str, list[Part]]:
    """The parts of each split. Split folders may lie above or below those of a part."""
    splits: dict[str, list[Part]] = {}
    if part := find_part(folder, suffix, marker):
        for split, folders in files.split_folders(part.annotations).items() if part.deep else ():
            splits[split] = [
                Part(inner, files.subfolder(part.images, inner.name) or part.images, deep=True)
                for inner in folders
            ]
        return splits or {"all": [part]}
    for home in filter(None, (files.subfolder(folder, *_IMAGE_FOLDERS), folder)):
        for split, folders in files.split_folders(home).items():
            if parts := [part for f in folders if (part := find_part(f, suffix, marker))]:
                splits[split] = parts
    return splits
