"""The tables in a set's folder: which there are, and which of them the set is read by."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import quoted
from selfsup.data import names
from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.names import stem_of
from selfsup.data.readers import files
from selfsup.data.readers.joins import labelled_by, split_by
from selfsup.data.readers.lists.cells import LABEL_TITLES
from selfsup.data.readers.lists.columns import UnclearLabel
from selfsup.data.readers.lists.places import Places
from selfsup.data.readers.lists.read import as_split, join_lists, table_dataset
from selfsup.data.readers.lists.stated import Stated, checked, fits, line_to_paste, named_columns
from selfsup.data.readers.lists.table import NoList, Table, has_suffix
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

# Names that tools and well-known sets give their tables, and the columns of those without titles.
_KNOWN: dict[str, dict[str, Any]] = {
    **{stem: {} for stem in ("metadata", "labels", "_classes", "list_attr_celeba")},
    "val_annotations": dict(path=0, label=1),  # Tiny ImageNet
    "list_eval_partition": dict(path=0, split=1, val=1, test=2),  # CelebA
}
OF_LABELS = re.compile(r"label|metadata|ground.?truth", re.I)
OUTPUTS = re.compile(r"submission|prediction|^classes$|^LOC_.*_solution$", re.I)
_TABLES = (*names.TABLE_SUFFIXES, ".parquet")
_UNREAD = (".xlsx", ".xls", ".ods", ".mat")
_MOST_IN_A_FOLDER = 64
NO_LIST = "a table or text that names no image of this set"


class UnclearTable(SelfsupError):
    """A folder's images are there, but how its tables split or label them is not clear."""


def _has_usual_name(path: str) -> bool:
    return stem_of(path) in _KNOWN or bool(names.split_name(stem_of(path)))


def find_tables(root: str, suffixes: tuple[str, ...] = _TABLES) -> list[str]:
    """Those beside the images' folders, in folders such as `meta/`, and in each split's own."""
    homes = [root]
    while len(homes) < 8 and len(inner := files.look_into(homes[-1]).folders) == 1:
        homes.append(os.path.join(homes[-1], inner[0]))
    for name in files.look_into(last := homes[-1]).folders:
        if names.is_table_folder(name) or names.is_image_folder(name) or names.split_word(name):
            homes.append(os.path.join(last, name))
        if names.is_table_folder(name):  # Kaggle unpacks to `meta/meta/`
            homes.append(os.path.join(last, name, name))
    found = []
    for home in homes:
        listed = files.look_into(home).files
        tables = [n for n in listed if n.lower().endswith(suffixes) and not names.is_document(n)]
        captioned = {stem_of(name) for name in listed if has_suffix(name)} if tables else set()
        tables = [name for name in tables if stem_of(name) not in captioned]
        if len(tables) > _MOST_IN_A_FOLDER:
            tables = list(filter(_has_usual_name, tables))
        found += [os.path.join(home, name) for name in tables]
    return found


class _TableFile:
    """A table that lies in a set's folder.

    Attributes:
        split: The split that its name says. `train/metadata.csv` only labels its folder.
        is_stated: It has the columns that `data.columns` names.
        dataset: What it reads as alone, after `read`. Empty if there is an `error`.
    """

    def __init__(self, path: str, settings: DataSettings) -> None:
        self.path, self.stem, self.settings = path, stem_of(path), settings
        self.dataset, self.stated = Dataset("", {}), checked(settings.columns)
        self.table: Table | None = None
        self.error: SelfsupError | None = None
        self.split = names.split_name(self.stem) or names.split_word(self.stem)
        is_of_all = {"train", "test"} <= set(re.split(r"[^a-z]+", self.stem.lower()))
        in_split = names.split_name(os.path.basename(os.path.dirname(path)))
        if is_of_all or (in_split and self.stem in _KNOWN):
            self.split = None
        self.places = Places(path, None, Texts.of(settings), urls=False)
        try:
            self.table = self.places.open({**self.stated, **_KNOWN.get(self.stem, {})})
        except SelfsupError as error:  # any text may lie about, such as a log
            is_list = not path.endswith(".txt") or _has_usual_name(path)
            self.error = error if is_list else NoList(str(error))
        self.is_stated = self._has(self.stated)

    def _has(self, stated: Stated) -> bool:
        table = self.table
        return bool(table and named_columns(stated) and table.width > 1 and fits(table, stated))

    def has_title(self, *titles: str) -> bool:
        return bool(self.table and self.table.titled(titles))

    @property
    def says_labels(self) -> bool:
        """Whether the user, its name or its header says that it holds labels."""
        is_named = self.stem in _KNOWN or bool(OF_LABELS.search(self.stem))
        return self.is_stated or is_named or self.has_title(*LABEL_TITLES)

    def read(self, another_is_stated: bool) -> None:
        if self.table is None:
            return
        stated = self.stated
        if named_columns(stated) and not self.is_stated:  # it may still list a split
            shared = {r: stated.get(r) for r in ("path", "group") if another_is_stated}
            stated = {role: name for role, name in shared.items() if self._has({role: name})}
            stated |= {"label": None} if another_is_stated and "label" in self.stated else {}
        stated = _KNOWN.get(self.stem, {}) | stated
        read = partial(table_dataset, self.table, self.places, max_pixels=self.settings.max_pixels)
        try:
            try:
                self.dataset = read(stated)
            except UnclearLabel:
                if self.split != "test":
                    raise
                # A competition's test table has the other columns, without the answers.
                self.dataset = read(stated | {"label": None})
        except SelfsupError as error:
            if self.is_stated:
                raise UnclearTable(str(error)) from None
            self.error = error
        # Roboflow writes a column for each class, also where every image has exactly one.
        if self.stem == "_classes":
            self.dataset = self.dataset.map(_with_one_label)


def _with_one_label(images: ImageSet) -> ImageSet:
    flags = images.labels
    if flags is None or flags.ndim == 1 or (np.abs(flags).sum(axis=1) != 1).any():
        return images
    return images.relabelled(np.argmax(flags, 1), images.classes)


def _open_tables(root: str, settings: DataSettings) -> list[_TableFile]:
    return [_TableFile(p, settings) for p in find_tables(root) if not OUTPUTS.search(stem_of(p))]


def has_stated_table(root: Any, settings: DataSettings) -> bool:
    """Whether `data.columns` names the labels or the masks of a table in a folder."""
    stated = checked(settings.columns)
    if not (
        (stated.get("label") or stated.get("mask"))
        and isinstance(root, str | os.PathLike)
        and os.path.isdir(root)
    ):
        return False
    return any(table.is_stated for table in _open_tables(os.fspath(root), settings))


def with_tables(root: str, folders: Dataset, settings: DataSettings) -> Dataset:
    """The set that `folders` found, with the splits and labels that its tables give."""
    columns, is_complete = named_columns(checked(settings.columns)), _is_complete(folders)
    tables = _open_tables(root, settings) if columns or not is_complete else []
    any_stated = any(table.is_stated for table in tables)
    if columns and not any_stated and settings.val_source is None:
        found = [str(table.error or table.path) for table in tables[:8]]
        raise UnclearTable(
            f"No table in {root} has the columns {columns} that data.columns names. Its tables: "
            f"{', '.join(found) or 'none'}"
        )
    if is_complete and not any_stated:
        tables = []
    for table in tables:
        table.read(any_stated)
    if masked := [table for table in tables if table.dataset.lists_masks]:
        return _mask_tables(masked)
    lists = _cub_lists(tables, settings) or _split_lists(tables)
    is_labelled = any(own.classes and "train" in own.splits for own in lists)
    labels = [] if is_labelled else _label_tables(tables, folders)
    dataset = labelled_by(folders, labels) if labels else folders
    dataset = split_by(dataset, lists) if lists else dataset
    if dataset.classes:  # from a table, so the folders no longer matter
        dataset.doubts.pop("classes", None)
    _note_unused(root, dataset, tables)
    return dataset


def _mask_tables(tables: list[_TableFile]) -> Dataset:
    """One table of images and masks, or one for each split."""
    by_split = {
        table.split or names.split_name(Path(table.path).parent.name): table.dataset
        for table in tables
    }
    if len(tables) == 1:
        return tables[0].dataset
    if None in by_split or len(by_split) < len(tables):
        paths = ", ".join(table.path for table in tables[:6])
        raise UnclearTable(f"Several tables list images and masks: {paths}. Give one as the data.")
    return join_lists({str(split): dataset for split, dataset in by_split.items()})


def _is_complete(folders: Dataset) -> bool:
    """Whether class folders label both `train/` and a held-out split."""
    train = folders.splits.get("train")
    if train is None or train.labels is None:
        return False
    held = (folders.splits[name].labels for name in HELD_OUT if name in folders.splits)
    return any(labels is not None and np.isin(labels, train.labels).any() for labels in held)


def _meant(tables: list[_TableFile]) -> list[_TableFile]:
    """Of several tables for one job: the stated one, else the one with the usual name for it."""
    tables = [table for table in tables if table.is_stated] or tables
    usual = [table for table in tables if _has_usual_name(table.path)]
    loses_labels = any(t.dataset.classes for t in tables) > any(t.dataset.classes for t in usual)
    return usual if usual and not loses_labels else tables


def _split_lists(tables: list[_TableFile]) -> list[Dataset]:
    by_split: dict[str, list[_TableFile]] = defaultdict(list)
    for table in tables:
        if table.split and (table.stem == "train" or not isinstance(table.error, NoList)):
            by_split[table.split].append(table)
    found = [table for own in by_split.values() for table in own]
    is_named = any(t.error or t.dataset.classes or _has_usual_name(t.path) for t in found)
    if len(by_split) < 2 and not is_named:  # `train_small.txt` alone is a selection, not a split
        parted = [t.dataset for t in tables if len(t.dataset.splits) > 1 and not t.dataset.classes]
        return parted if len(parted) == 1 else []  # a table of only names and their splits
    if "trainval" in by_split:
        by_split.setdefault("train", by_split.pop("trainval"))
    lists = []
    for split, own in by_split.items():
        table, *rivals = _meant(own)
        if rivals:
            paths = ", ".join(each.path for each in [table, *rivals[:5]])
            source = f"dict(type='ImageList', path=dict({split}={table.path!r}, ...))"
            raise UnclearTable(
                f"Several lists could be the {split} split: {paths}. Name one for each split: "
                f"--cfg-options {quoted(f'data.source={source}')}"
            )
        if table.error:
            raise UnclearTable(f"{table.error}\nTo go by the folders alone, rename the lists.")
        lists.append(as_split(table.dataset, split))
    return lists


def _cub_lists(tables: list[_TableFile], settings: DataSettings) -> list[Dataset]:
    """CUB-200 numbers its images in one file, and marks those for training in another."""
    found = {os.path.basename(table.path): table.path for table in tables}
    paths = [found[name] for name in ("images.txt", "train_test_split.txt") if name in found]
    if len(paths) < 2:
        return []
    texts, root = Texts.of(settings), os.path.join(os.path.dirname(paths[0]), "images")
    images, marks = (dict(line.partition(" ")[::2] for _, line in texts.lines(p)) for p in paths)
    splits: dict[str, Any] = {
        split: FileSet([name for n, name in images.items() if marks.get(n) == mark], root)
        for split, mark in (("train", "1"), ("test", "0"))
    }
    return [Dataset("list files", splits, used=dict.fromkeys(paths, "lists"))]


def _label_tables(tables: list[_TableFile], folders: Dataset) -> list[Dataset]:
    """At most one from each folder. Beside class folders, a title `label` is not enough."""
    by_folder: dict[str, list[_TableFile]] = defaultdict(list)
    for table in tables:
        has_splits = bool(table.dataset.splits.keys() & {*HELD_OUT})
        is_sure = table.is_stated or table.stem in _KNOWN or has_splits
        counts = is_sure or (table.says_labels and not folders.classes)
        if counts and table.dataset.classes and not table.split:
            by_folder[os.path.dirname(table.path)].append(table)
    chosen = list(map(_meant, by_folder.values()))
    for own in chosen:
        if len(own) > 1:
            paths = ", ".join(table.path for table in own[:6])
            _add_doubt(folders, f"Several tables could hold the labels: {paths}. Give one as data.")
    return [own[0].dataset for own in chosen if len(own) == 1]


def _add_doubt(dataset: Dataset, text: str) -> None:
    dataset.doubts["unused"] = text
    dataset.notes.append(text)


def _note_unused(root: str, dataset: Dataset, tables: list[_TableFile]) -> None:
    for table in (table for table in tables if table.path not in dataset.used):
        may_label = not dataset.classes and (table.says_labels or not table.path.endswith(".txt"))
        may_split = table.has_title("split") and UNSPLIT in dataset.splits
        if isinstance(table.error, NoList):
            dataset.unused[table.path] = NO_LIST
        elif table.error and (may_label or may_split):
            dataset.unused[table.path] = "a table that is not clear"
            _add_doubt(dataset, f"Not used: {table.error}")
        elif table.table and table.dataset.classes and not (dataset.classes or table.says_labels):
            example = line_to_paste(label=table.table.key(table.table.width - 1))
            raise UnclearTable(
                f"Nothing says whether {table.path} holds the labels. Name their column, or None "
                f"if it does not, as in: {example}"
            )
    if rest := [p for p in find_tables(root, (*_TABLES, *_UNREAD)) if p not in dataset.used]:
        more = f" and {len(rest) - 6:,} more" if len(rest) > 6 else ""
        dataset.notes.append(
            f"Tables that are not used: {', '.join(rest[:6])}{more}. To read one, give it as the "
            "data" + (", saved as CSV." if any(p.endswith(_UNREAD) for p in rest) else ".")
        )
    if dataset.used and UNSPLIT in dataset.splits:
        dataset.kind = "images with a table"
