"""The tables in a set's folder: which there are, and which of them the set is read by."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from selfsup.data import names
from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset
from selfsup.data.images import FileSet
from selfsup.data.readers import files
from selfsup.data.readers.joins import labelled_by, split_by
from selfsup.data.readers.lists.places import Places
from selfsup.data.readers.lists.read import as_split, open_list, read_table
from selfsup.data.readers.lists.stated import Stated, checked, fits, listed, named_columns
from selfsup.data.readers.lists.table import NoList, Table, has_ending
from selfsup.data.readers.lists.titles import LABEL_TITLES
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

# Names that tools and well-known sets give their tables, and the columns of those without titles.
_KNOWN: dict[str, dict[str, Any]] = {
    **{stem: {} for stem in ("metadata", "labels", "_classes", "list_attr_celeba")},
    "val_annotations": dict(path=0, label=1),  # Tiny ImageNet
    "list_eval_partition": dict(path=0, split=1, val=1, test=2),  # CelebA
}
_OUTPUTS = re.compile(r"submission|prediction|^classes$|^LOC_.*_solution$", re.I)
_TABLES = (*names.TABLE_SUFFIXES, ".parquet")
_UNREAD = (".xlsx", ".xls", ".ods", ".mat")
_MOST_IN_A_FOLDER = 64


class UnclearTable(SelfsupError):
    """A folder's images are there, but how its tables split or label them is not clear."""


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def find_tables(root: str, suffixes: tuple[str, ...] = _TABLES) -> list[str]:
    """Those beside the images' folders, in folders such as `meta/`, and in each split's own."""
    homes = [root]
    while len(homes) < 8 and len(inner := files.look_into(homes[-1]).folders) == 1:
        homes.append(os.path.join(homes[-1], inner[0]))
    for name in files.look_into(last := homes[-1]).folders:
        if names.is_table_folder(name) or names.is_image_folder(name) or names.split_word(name):
            homes.append(os.path.join(last, name))
        if names.is_table_folder(name):
            homes.append(os.path.join(last, name, name))
    found = []
    for home in dict.fromkeys(homes):
        listed = files.look_into(home).files
        tables = [n for n in listed if n.lower().endswith(suffixes) and not names.is_paper(n)]
        captioned = {_stem(name) for name in listed if has_ending(name)} if tables else set()
        tables = [name for name in tables if _stem(name) not in captioned]
        if len(tables) > _MOST_IN_A_FOLDER:
            tables = [n for n in tables if _stem(n) in _KNOWN or names.split_name(_stem(n))]
        found += [os.path.join(home, name) for name in tables]
    return found


def _fits(table: Table, stated: Stated) -> bool:
    return bool(named_columns(stated)) and table.width > 1 and fits(table, stated)


def has_stated_table(root: Any, settings: DataSettings) -> bool:
    """Whether `data.columns` names the labels of a table in a folder."""
    stated = checked(settings.columns)
    if not (stated.get("label") and isinstance(root, str | os.PathLike) and os.path.isdir(root)):
        return False
    return bool(_Tables(os.fspath(root), settings).fitting())


@dataclass
class _Tables:
    """The tables of one folder.

    Attributes:
        read: Those that name images, as each reads alone.
        failed: Why the others do not read.
        titled: Those whose name or header says that they hold labels.
        parted: Those with a column titled `split`.
    """

    root: str
    settings: DataSettings
    read: dict[str, Dataset] = field(default_factory=dict)
    failed: dict[str, SelfsupError] = field(default_factory=dict)
    titled: set[str] = field(default_factory=set)
    parted: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.stated = checked(self.settings.columns)
        self.paths = [path for path in find_tables(self.root) if not _OUTPUTS.search(_stem(path))]

    def _open(self, path: str, stated: Stated) -> tuple[Table, Places]:
        places = Places(path, None, Texts.of(self.settings), urls=False)
        return open_list(places, stated), places

    def fitting(self) -> list[str]:
        found = []
        for path in self.paths if named_columns(self.stated) else ():
            try:
                found += [path] if _fits(self._open(path, self.stated)[0], self.stated) else []
            except SelfsupError:
                continue  # said when it is read
        return found

    def load(self, fitting: list[str]) -> None:
        for path in self.paths:
            try:
                self.read[path] = self._read(path, fitting)
            except SelfsupError as error:
                if path in fitting:
                    raise UnclearTable(str(error)) from None
                self.failed[path] = error

    def _read(self, path: str, fitting: list[str]) -> Dataset:
        stated = _KNOWN.get(_stem(path), {})
        if path in fitting or not named_columns(self.stated):
            stated = {**stated, **self.stated}
        try:
            table, places = self._open(path, stated)
        except SelfsupError as error:  # any text may lie about, such as a log
            is_list = not path.endswith(".txt") or names.split_name(_stem(path))
            raise error if is_list else NoList(str(error)) from None
        if fitting and path not in fitting:  # it may still list a split
            own = {r: n for r in ("path", "group") for n in listed(self.stated.get(r))}
            stated = {**stated, **{r: n for r, n in own.items() if _fits(table, {r: n})}}
            stated |= {"label": None} if "label" in self.stated else {}
        if path in fitting or _stem(path) in _KNOWN or {*table.titles} & {*LABEL_TITLES}:
            self.titled.add(path)
        if "split" in table.titles:
            self.parted.add(path)
        try:
            layout = read_table(table, places, stated, self.settings.max_pixels)
        except SelfsupError as error:
            if _split_of(path) != "test" or "is the label" not in str(error):
                raise
            # A competition's test table has the other columns, without the answers.
            layout = read_table(table, places, {**stated, "label": None}, self.settings.max_pixels)
        return _one_label(layout) if _stem(path) == "_classes" else layout


def _one_label(layout: Dataset) -> Dataset:
    """Roboflow writes a column for each class, also where an image has exactly one."""
    for name, images in layout.splits.items():
        flags = images.labels
        if flags is not None and flags.ndim == 2 and (np.abs(flags).sum(axis=1) == 1).all():
            layout.splits[name] = images.relabelled(flags.argmax(axis=1), images.classes)
    return layout


def _split_of(path: str) -> str | None:
    """The split that a list's name says. A table inside a split's folder only labels that."""
    stem, folder = _stem(path), os.path.basename(os.path.dirname(path))
    word = names.split_name(stem) or names.split_word(stem)
    is_of_all = {"train", "test"} <= set(re.split(r"[^a-z]+", stem.lower()))
    return None if is_of_all or (names.split_name(folder) and stem in _KNOWN) else word


def _is_complete(layout: Dataset) -> bool:
    train = layout.splits.get("train")
    if train is None or train.labels is None:
        return False
    held = (layout.splits[name].labels for name in HELD_OUT if name in layout.splits)
    return any(labels is not None and np.isin(labels, train.labels).any() for labels in held)


def with_tables(root: str, folders: Dataset, settings: DataSettings) -> Dataset:
    """Lists of splits and tables of labels say more than the folders do."""
    tables = _Tables(root, settings)
    fitting = tables.fitting()
    if named_columns(tables.stated) and not fitting and settings.val_source is None:
        tables.load([])
        why = next((str(e) for e in tables.failed.values() if "data.columns" not in str(e)), "")
        raise UnclearTable(
            f"No table in {root} has the columns {named_columns(tables.stated)} that data.columns "
            f"names. Its tables: {', '.join(tables.paths[:8]) or 'none'}. {why}".strip()
        )
    layout, chosen = folders, []
    if fitting or not _is_complete(folders):
        tables.load(fitting)
        lists = _cub_lists(tables) or _split_lists(tables)
        labels = _label_tables(tables, folders, bool(fitting), lists)
        if labels:
            layout = labelled_by(folders, labels)
        if lists:
            layout = split_by(layout, lists)
        chosen = [path for part in (*labels, *lists) for path in part.used]
    _name_the_rest(layout, tables, chosen)
    return layout


def _choose(paths: list[str]) -> list[str]:
    """Of several tables for one job, those with the usual name for it."""
    usual = [p for p in paths if _stem(p) in _KNOWN or names.split_name(_stem(p))]
    return usual or paths


def _split_lists(tables: _Tables) -> list[Dataset]:
    by_split: dict[str, list[str]] = {}
    for path in tables.paths:
        error = tables.failed.get(path)
        if (split := _split_of(path)) and (not isinstance(error, NoList) or _stem(path) == "train"):
            by_split.setdefault(split, []).append(path)
    if len(by_split) == 1:  # `train_small.txt` alone is someone's selection, and no split
        ((split, paths),) = by_split.items()
        bare = [p for p in paths if p in tables.read and not tables.read[p].classes]
        if bare == paths and not any(names.split_name(_stem(path)) for path in paths):
            by_split = {}
    if "trainval" in by_split:
        by_split.setdefault("train", by_split.pop("trainval"))
    lists = []
    for split, paths in by_split.items():
        paths = _choose([p for p in paths if p in tables.titled] or paths)
        if len(paths) > 1 and all(path in tables.read for path in paths):
            paths = [p for p in paths if tables.read[p].classes] or paths
        if len(paths) > 1:
            source = f"dict(type='ImageList', path=dict({split}={paths[0]!r}, ...))"
            raise UnclearTable(
                f"Several lists could be the {split} split: {', '.join(paths[:6])}. Name one for "
                f'each split: --cfg-options "data.source={source}"'
            )
        if paths[0] in tables.failed:
            every = " and ".join(own[0] for own in by_split.values())
            raise UnclearTable(
                f"{tables.failed[paths[0]]}\nThis set is read by {every}. To go by the folders "
                "alone, rename the lists."
            )
        lists.append(as_split(tables.read[paths[0]], split))
    if not lists:  # a table of nothing but names and their splits
        parted = [own for own in tables.read.values() if len(own.splits) > 1 and not own.classes]
        return parted if len(parted) == 1 else []
    return lists


def _cub_lists(tables: _Tables) -> list[Dataset]:
    """CUB-200 numbers its images in one file, and marks those for training in another."""
    found = {os.path.basename(path): path for path in tables.paths}
    paths = [found[name] for name in ("images.txt", "train_test_split.txt") if name in found]
    if len(paths) < 2:
        return []
    texts, root = Texts.of(tables.settings), os.path.join(os.path.dirname(paths[0]), "images")
    rows = ([line.partition(" ")[::2] for _, line in texts.lines(path)] for path in paths)
    images, marks = map(dict, rows)
    splits: dict[str, Any] = {
        split: FileSet([name for n, name in images.items() if marks.get(n) == mark], root)
        for split, mark in (("train", "1"), ("test", "0"))
    }
    return [Dataset("list files", splits, watched=paths, used=dict.fromkeys(paths, "lists"))]


def _label_tables(
    tables: _Tables, folders: Dataset, stated: bool, lists: list[Dataset]
) -> list[Dataset]:
    """At most one from each folder."""
    if any(own.classes and "train" in own.splits for own in lists):
        return []
    images = sum(map(len, folders.splits.values()))
    by_folder: dict[str, list[str]] = {}
    for path, layout in tables.read.items():
        is_sure = stated or _stem(path) in _KNOWN or bool(layout.splits.keys() & {*HELD_OUT})
        covers = 2 * sum(map(len, layout.splits.values())) >= images
        is_likely = not folders.classes and (covers or path in tables.titled)
        if layout.classes and not _split_of(path) and (is_sure or is_likely):
            by_folder.setdefault(os.path.dirname(path), []).append(path)
    chosen = [_choose([p for p in own if p in tables.titled] or own) for own in by_folder.values()]
    for paths in chosen:
        if len(paths) > 1:
            problem = f"Several tables could hold the labels: {', '.join(paths[:6])}."
            folders.faults.append(f"{problem} Give one of them as the data.")
            folders.notes.append(folders.faults[-1])
    return [tables.read[paths[0]] for paths in chosen if len(paths) == 1]


def _name_the_rest(layout: Dataset, tables: _Tables, chosen: list[str]) -> None:
    layout.watched += [*tables.paths, *{os.path.dirname(path) for path in tables.paths}]
    rest = find_tables(tables.root, (*_TABLES, *_UNREAD))
    rest = [path for path in rest if path not in chosen]
    for path in rest:
        error = tables.failed.get(path)
        may_label = not layout.classes and (not path.endswith(".txt") or path in tables.titled)
        if isinstance(error, NoList):
            layout.unused[path] = "a table or text that names no image of this set"
        elif error and (may_label or (path in tables.parted and UNSPLIT in layout.splits)):
            layout.unused[path] = "a table that is not clear"
            layout.faults.append(f"Not used: {error}")
            layout.notes.append(layout.faults[-1])
    if rest:
        more = f" and {len(rest) - 6:,} more" if len(rest) > 6 else ""
        layout.notes.append(
            f"Tables that are not used: {', '.join(rest[:6])}{more}. To read one, give it as the "
            "data" + (", saved as CSV." if any(p.endswith(_UNREAD) for p in rest) else ".")
        )
    if chosen and UNSPLIT in layout.splits:
        layout.kind = "images with a table"
