"""Finds a table, annotations or masks in a set's folder that name its images and were not read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from selfsup.data.dataset import BOXES, LABELS, MASKS, UNSPLIT, Dataset
from selfsup.data.images import FileSet
from selfsup.data.names import TABLE_SUFFIXES, is_document, is_image_folder, is_image_name
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import PREDICTIONS, start_of
from selfsup.data.readers.boxes.label_studio import unread_export
from selfsup.data.readers.folders import OF_MASKS
from selfsup.data.readers.lists.cells import LABEL_TITLES, title
from selfsup.data.readers.lists.columns import GROUP_TITLE
from selfsup.data.readers.masks.matching import MASK_FILE, MASK_FOLDER, unmarked
from selfsup.data.readers.tables import NO_LIST, OF_LABELS, OUTPUTS, find_tables
from selfsup.data.settings import DataSettings, unopened
from selfsup.data.targets.mask_files import PLAIN, mask_likeness

_MOST_FOLDERS, _MOST_TABLES, _FEWEST_NAMED = 200, 20, 3
_OUR_OUTPUTS = {PREDICTIONS, "legend.json", "run.json", "auto.json"}
_SHAPES = re.compile(r'"(points|bbox|polygons?|shapes|segmentation|coordinates)"|<bndbox|\A\s*\Z')
_NUMBERS = re.compile(r"([\d.]+[ ,]+){3}[\d.]")
_NO_TARGETS = re.compile(r"caption|checksum|md5|sha\d", re.I)
_UPLOADED = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's prefix
_ARRAYS = (".mat", ".npz", ".nii", ".gz", ".h5", ".hdf5", ".nrrd", ".mha", ".pkl", ".pt")
_SEE_DOCS = "Save them in a format of docs/detection.md or docs/segmentation.md."


def unread_annotations(dataset: Dataset, settings: DataSettings) -> str | None:
    """Only what could give the set something that it lacks counts."""
    dataset = dataset.original or dataset
    if not (isinstance(root := dataset.opened_from, str) and os.path.isdir(root)):
        return None
    search = _Search(dataset, root, "label" in (settings.columns or {}))
    for other in map(unopened, (settings.source, settings.val_source)):  # a set inside this one
        if isinstance(other, str | os.PathLike) and not dataset.is_from(other):
            search.known.add(os.path.abspath(other))
    for folder, names in search.folders():
        if search.is_bare and (found := unread_export(Path(folder), names)):
            return found
        if found := search.table(folder, names) or search.file_for_each_image(folder, names):
            return found
    return None


def _stem(name: str) -> str:
    return os.path.basename(name).partition("#")[0].removesuffix(".gz").rpartition(".")[0]


class _Search:
    def __init__(self, dataset: Dataset, root: str, label_stated: bool) -> None:
        self.dataset, self.root, self.label_stated = dataset, root, label_stated
        # The reader of folders has judged the tables in the usual places itself.
        judged = find_tables(root) if dataset.targets == LABELS else []
        judged = [path for path in judged if dataset.unused.get(path) != NO_LIST]
        self.is_bare = dataset.targets == LABELS and not dataset.classes
        left = [path for path, reason in dataset.unused.items() if reason == OF_MASKS]
        if self.is_bare and any(map(is_image_folder, files.look_into(root).folders)):
            left = []  # masks beside `images/` that could not be paired
        self.known = set(map(os.path.abspath, [*dataset.used, *judged, *left]))
        self.tables_left = _MOST_TABLES

    def folders(self) -> Iterator[tuple[str, list[str]]]:
        """The upper folders, with their files that no reader has accounted for."""
        queue = [os.path.abspath(self.root)]
        for folder in queue:
            names, inner = files.look_into(folder)
            if folder not in self.known and (folder == queue[0] or _OUR_OUTPUTS.isdisjoint(names)):
                queue += [f"{folder}/{name}" for name in inner[: _MOST_FOLDERS - len(queue)]]
                yield folder, [name for name in names if f"{folder}/{name}" not in self.known]

    @cached_property
    def paths(self) -> set[str]:
        parts = self.dataset.splits.values()
        return {os.path.abspath(p.partition("#")[0]) for images in parts for p in images.paths()}

    @cached_property
    def stems(self) -> set[str]:
        return set(map(_stem, self.paths))

    @cached_property
    def wanting(self) -> set[str]:
        """The stems of the images that have no target."""
        dataset, name = self.dataset, self.dataset.training_split
        if dataset.targets == LABELS:
            return set() if dataset.classes else self.stems
        splits = dataset.splits if dataset.targets == MASKS else filter(None, [name])
        return {_stem(path) for own in splits for path in dataset.splits[own].unannotated().paths()}

    def table(self, folder: str, names: list[str]) -> str | None:
        suffixes = (
            (".csv", ".tsv") if self.dataset.targets != LABELS else (*TABLE_SUFFIXES, ".json")
        )
        tables = [name for name in names if name.lower().endswith(suffixes)]
        for name in tables if len(tables) <= self.tables_left else ():
            self.tables_left -= 1
            if is_document(name) or OUTPUTS.search(_stem(name)) or _NO_TARGETS.search(name):
                continue
            text = start_of(path := Path(folder, name))
            words = set(re.findall(r"[^\s,;|\"'/\\:\[\]{}]+", text))
            if lack := self._lack_filled_by(name, text):
                # Small numbers are in every table, so they name no image.
                ids = {word for word in words if len(word) > 3 or not word.isdecimal()}
                ids |= {_stem(word) for word in words if is_image_name(word)}
                ids |= {_UPLOADED.sub("", word) for word in ids}
                if len(ids & self.stems) >= _FEWEST_NAMED:
                    remedy = _SEE_DOCS if name.endswith(".json") else "Give that file as the data."
                    return (
                        f"{path} names these images and may hold {lack}, but is not read. {remedy}"
                    )
        return None

    def _lack_filled_by(self, name: str, text: str) -> str | None:
        """What the set lacks and this table may have."""
        dataset, cells = self.dataset, re.split("[,;\t|\n]", "\n".join(text.splitlines()[:3]))
        titles = set(map(title, cells))
        if UNSPLIT in dataset.splits and "split" in titles:
            return "their splits"
        if dataset.targets != LABELS and any(map(GROUP_TITLE.match, titles - self.stems)):
            has_groups = any(images.groups is not None for images in dataset.splits.values())
            return None if has_groups or UNSPLIT not in dataset.splits else "their groups"
        if self.label_stated or dataset.targets == BOXES or "lists" in dataset.used.values():
            return None
        is_titled = not titles.isdisjoint(LABEL_TITLES)
        if dataset.targets == MASKS or dataset.classes:
            is_named = OF_LABELS.search(name) and "mask" not in titles
            is_output = any(own.startswith("pred") for own in titles)
            return "their labels" if (is_titled or is_named) and not is_output else None
        return "their labels" if re.search(r"\S[,;\t |:]+\S", text) else None

    def file_for_each_image(self, folder: str, names: list[str]) -> str | None:
        named = list(filter(self._names_an_image, names)) if self.wanting else []
        paths = [path for name in named if (path := f"{folder}/{name}") not in self.paths]
        for suffix in sorted({os.path.splitext(path)[1].lower() for path in paths}):
            own = [path for path in paths if path.lower().endswith(suffix)]
            if len(own) >= _FEWEST_NAMED and (remedy := self._remedy(own[len(own) // 2], suffix)):
                return f"{len(own):,} files such as {own[0]} are named like images, but {remedy}"
        return None

    def _names_an_image(self, name: str) -> bool:
        """A mask's name may add its class, as `a_crack.png` does."""
        stem = unmarked(_stem(name))
        return stem in self.wanting or (self.is_bare and stem.rpartition("_")[0] in self.wanting)

    def _remedy(self, path: str, suffix: str) -> str | None:
        """None if such a file is no annotation."""
        if suffix in (".json", ".xml", ".geojson") and self.dataset.targets != MASKS:
            if _SHAPES.search(start_of(Path(path))):
                return f"are empty or in a format that is not read. {_SEE_DOCS}"
        elif self.dataset.targets == BOXES:
            return None
        elif suffix == ".txt" and self.is_bare and MASK_FOLDER.search(Path(path).parent.name):
            if _NUMBERS.search(start_of(Path(path))):  # such as KITTI's and DOTA's boxes
                return f"are in a format that is not read. {_SEE_DOCS}"
        elif suffix in _ARRAYS:
            if MASK_FILE.search(path) or MASK_FOLDER.search(Path(path).parent.name):
                return f"{suffix} masks are not read. Save them as PNG, TIFF or .npy."
        elif is_image_name(path) and mask_likeness(FileSet([path]), 0) >= PLAIN:
            return "are not read as their masks. List both in a table, as `path` and `mask`."
        return None
