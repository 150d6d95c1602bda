"""The rows of a table once read, and the image sets that they make."""

from __future__ import annotations

from array import array
from operator import itemgetter

import numpy as np

from selfsup.data.dataset import HELD_OUT, UNSPLIT
from selfsup.data.images import ImageSet
from selfsup.data.names import NameTable, group_number
from selfsup.data.readers.lists import labels
from selfsup.data.readers.lists.cells import BadCell, clean, is_missing, plain
from selfsup.data.readers.lists.columns import SPLIT_TITLES, Columns
from selfsup.data.readers.lists.places import Locate
from selfsup.data.readers.lists.stated import line_to_paste
from selfsup.data.readers.lists.table import Table, not_an_image
from selfsup.data.targets.masks import Masks

_REMEMBERED_CELLS = 100_000


class Entries:
    """Every row of a table, in flat buffers, since there may be millions."""

    def __init__(
        self, table: Table, columns: Columns, locate: Locate, locate_mask: Locate = str
    ) -> None:
        self.table, self.columns, self.names = table, columns, NameTable()
        self.mask_names = NameTable()  # empty where an image has no mask
        self._lines, self._hashes, self._value_ids, self._groups = (array("q") for _ in range(4))
        self._split_ids = array("b")
        self._splits: dict[str, int] = {}
        self._values: dict[labels.Value, int] = {}  # each distinct label once
        self._value_lines: list[int] = []
        parsed: dict[object, int] = {}
        label_cells = itemgetter(*columns.labels) if columns.labels else lambda cells: None
        missing = []
        for number, cells in table.full_rows():
            if (name := locate(cells[columns.path])) is None:
                missing.append(self._missing(number, clean(cells[columns.path])))
                continue
            try:
                if (value_id := parsed.get(key := label_cells(cells))) is None:
                    own = [cells[column] for column in columns.labels]
                    value_id = self._value_id(labels.parse(own, columns, table.declared), number)
                    if len(parsed) * len(own) < _REMEMBERED_CELLS:
                        parsed[key] = value_id
                if columns.split is not None:
                    split = columns.split_of(cells[columns.split])
                    if split == "unlabelled" and columns.mask is not None:
                        split, cells[columns.mask] = "train", ""
                    self._split_ids.append(self._splits.setdefault(split, len(self._splits)))
            except BadCell as error:
                raise table.mistake(number, str(error)) from None
            if columns.mask is not None:
                mask = "" if is_missing(cell := cells[columns.mask]) else locate_mask(cell)
                if mask is None:
                    raise table.mistake(number, not_an_image(cell))
                self.mask_names.append(mask)
            if columns.group is not None:
                group = cells[columns.group]
                self._groups.append(group_number(name if is_missing(group) else plain(group)))
            self.names.append(name)
            self._lines.append(number)
            self._hashes.append(hash(name))
            self._value_ids.append(value_id)
        self.faults = [
            f"Left out {len(missing):,} row(s) of {table.name} with no image, such as {row}."
            for row in missing[:1]
        ]

    def _missing(self, number: int, cell: str) -> str:
        """Describe an id that has no file. In a list of file names, such a row is a mistake."""
        is_id = "." not in self.table.column(self.columns.path)[0][-5:]
        if not (is_id and cell) or cell.lower() == "total":
            raise self.table.mistake(number, not_an_image(cell))
        return f"'{cell}' on line {number}"

    def _value_id(self, value: labels.Value, line: int) -> int:
        if value not in self._values:
            self._value_lines.append(line)
        return self._values.setdefault(value, len(self._values))

    def splits(self, images: ImageSet, masks: ImageSet | None = None) -> dict[str, ImageSet]:
        """`images` and `masks` have one for each row. The table's notes say what became of them."""
        table, columns, keep = self.table, self.columns, self._first_mentions()
        ids, values = np.asarray(self._value_ids), list(self._values)
        blank = np.zeros(len(ids), dtype=bool)
        if columns.classes:
            images = images.relabelled(labels.read_flags(table, values, ids), columns.classes)
        elif columns.labels:
            found, classes = labels.read_names(table, columns, values, ids, self._value_lines)
            images = images.relabelled(found, classes)
            is_bracketed = all(cell.startswith("[") for cell in table.column(columns.labels[0]))
            if found is None:
                table.notes.append(f"The label column of {table.name} is empty.")
            # In a column of tags, an empty cell means that none applies. Elsewhere: not labelled.
            elif found.ndim == 1 or not (columns.separator or is_bracketed):
                blank = ids == self._values.get((), -1)
        elif masks is not None and any(self.mask_names):
            images = images.with_targets(Masks.of_files(images, masks, self.mask_names))
        if self._groups:
            images = images.grouped(np.asarray(self._groups))
        rows = {name: keep & (np.asarray(self._split_ids) == i) for name, i in self._splits.items()}
        is_meant = "split" in columns.stated or columns.split in table.titled(("", *SPLIT_TITLES))
        if len(rows) == 1 and not is_meant:
            table.notes.append(f"All of {table.name} is {rows.popitem()[0]}, so it is not split.")
        return self._parts(images, rows or {UNSPLIT: keep}, blank)

    def _parts(
        self, images: ImageSet, rows: dict[str, np.ndarray], blank: np.ndarray
    ) -> dict[str, ImageSet]:
        """Each split's images. Those without a label join pretraining, unless they are held out."""
        for split, mask in list(rows.items()):
            if split == "unlabelled" or not 0 < (count := (mask & blank).sum()) < mask.sum():
                continue
            if self.table.header is None:
                raise self.table.mistake(
                    self._lines[int(np.argmax(mask & blank))],
                    "this image has no label, though others do. Label it, or add a header such "
                    "as `path,label`: then images without a label are only pretrained on.",
                )
            self.table.notes.append(
                f"{count:,} of {mask.sum():,} images of {self.table.name} have no label. They are "
                "only pretrained on, or left out if their split is held out."
            )
            rows[split] = mask & ~blank
            if split not in HELD_OUT:
                rows["unlabelled"] = rows.get("unlabelled", False) | (mask & blank)
        parts = {}
        for split, mask in rows.items():
            part = images if mask.all() else images.subset(np.flatnonzero(mask))
            is_bare = split == "unlabelled" or blank[mask].all()
            parts[split] = part.relabelled(None) if is_bare else part
        return parts

    def _first_mentions(self) -> np.ndarray:
        """False for repeats of an image, which could land on both sides of a hold-out."""
        hashes = np.asarray(self._hashes) ^ (np.asarray(self._split_ids) if self._splits else 0)
        order = np.argsort(hashes, kind="stable")
        keep = np.ones(len(hashes), dtype=bool)
        ids, values = self._value_ids, list(self._values)
        # From the last mention back, so that the first one gathers the labels of all.
        for place in np.flatnonzero(np.diff(hashes[order]) == 0)[::-1].tolist():
            earlier, later = order[place : place + 2].tolist()
            keep[later] = self.names[earlier] != self.names[later]
            if not keep[later] and len(masks := self.mask_names) and masks[earlier] != masks[later]:
                problem = f"'{self.names[later]}' has another mask on line {self._lines[earlier]}."
                raise self.table.mistake(self._lines[later], f"{problem} Join them in one file.")
            if keep[later] or ids[earlier] == ids[later]:
                continue
            if not self.columns.stated.get("separator") or self.columns.classes:
                advice = line_to_paste(label=self.table.key(self.columns.labels[0]), separator=";")
                raise self.table.mistake(
                    self._lines[later],
                    f"'{self.names[later]}' has another label on line {self._lines[earlier]}. Keep "
                    f"one. If an image has a row for each of its labels, state: {advice}",
                )
            both = tuple(sorted({*values[ids[earlier]], *values[ids[later]]}))
            if both not in self._values:
                values.append(both)
            ids[earlier] = self._value_id(both, self._lines[earlier])
        if not keep.all():
            self.table.notes.append(
                f"{int((~keep).sum()):,} row(s) of {self.table.name} repeat an image, which is "
                f"kept once, as on line {self._lines[int(np.argmin(keep))]}."
            )
        return keep
