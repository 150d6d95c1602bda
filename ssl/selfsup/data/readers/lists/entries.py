"""The rows of a table once read, and the image sets that they make."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from operator import itemgetter

import numpy as np

from selfsup.data.dataset import HELD_OUT, UNSPLIT
from selfsup.data.images import ImageSet
from selfsup.data.names import NameTable, group_number
from selfsup.data.readers.lists import labels
from selfsup.data.readers.lists.cells import BadCell, clean, is_missing, plain
from selfsup.data.readers.lists.columns import Columns
from selfsup.data.readers.lists.stated import line_to_paste
from selfsup.data.readers.lists.table import Table, not_an_image
from selfsup.data.readers.lists.titles import SPLIT_TITLES
from selfsup.errors import SelfsupError

_REMEMBERED_CELLS = 100_000


class Entries:
    """Every row of a table, in flat buffers.

    Args:
        locate: The file that a path cell stands for, or None.
    """

    def __init__(self, table: Table, columns: Columns, locate: Callable[[str], str | None]) -> None:
        self.table, self.columns = table, columns
        self.names = NameTable()
        self._lines, self._hashes, self._value_ids, self._groups = (array("q") for _ in range(4))
        self._split_ids = array("b")
        self._values: dict[labels.Value, int] = {}  # each distinct label once
        self._splits: dict[str, int] = {}
        self._collect(locate)

    def _collect(self, locate: Callable[[str], str | None]) -> None:
        table, columns, width = self.table, self.columns, self.table.width
        parsed: dict[object, int] = {}
        label_cells = itemgetter(*columns.labels) if columns.labels else lambda cells: None
        missing = []
        for number, cells in table.rows():
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            name = locate(cells[columns.path])
            if name is None:
                if not self._is_header(cells):  # files joined end to end repeat theirs
                    missing.append(self._missing(number, cells))
                continue
            if len(cells) > width:
                advice = (
                    "Quote a cell that holds the separator, and give each row the same columns."
                )
                raise table.mistake(number, f"this row has more cells than the others. {advice}")
            key = label_cells(cells)
            if (value_id := parsed.get(key)) is None:
                value_id = self._value_id(number, cells)
                if len(parsed) * len(columns.labels) < _REMEMBERED_CELLS:
                    parsed[key] = value_id
            if columns.split is not None:
                self._split_ids.append(self._split_id(number, cells[columns.split]))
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

    def _is_header(self, cells: list[str]) -> bool:
        return " ".join(map(clean, cells)).split() == " ".join(self.table.header or "-").split()

    def _missing(self, number: int, cells: list[str]) -> str:
        """In a list of ids, a row that names no file may only lack its image."""
        cell = clean(cells[self.columns.path])
        is_id = "." not in self.table.column(self.columns.path)[0][-5:]
        if not (is_id and cell) or cell.lower() in ("total", "sum", "count"):
            raise self.table.mistake(number, not_an_image(cell))
        return f"'{cell}' on line {number}"

    def _value_id(self, number: int, cells: list[str]) -> int:
        try:
            own = [cells[column] for column in self.columns.labels]
            value = labels.parse(own, self.columns, self.table.declared)
        except BadCell as error:
            raise self.table.mistake(number, str(error)) from None
        return self._values.setdefault(value, len(self._values))

    def _split_id(self, number: int, cell: str) -> int:
        if (split := self.columns.split_of(cell)) is None:
            assert self.columns.split is not None
            advice = line_to_paste(split=self.table.key(self.columns.split), val=clean(cell))
            raise self.table.mistake(
                number,
                f"the split {clean(cell)!r} is not train, val or test. State split=None, or which "
                f"values are val and test, as in: {advice}",
            )
        return self._splits.setdefault(split, len(self._splits))

    def splits(self, images: ImageSet) -> dict[str, ImageSet]:
        """`images` has one for each row. The table's notes say what became of them."""
        table, columns = self.table, self.columns
        keep = self._first_mentions()
        ids, values = np.asarray(self._value_ids), list(self._values)
        blank = np.zeros(len(ids), dtype=bool)
        if columns.classes:
            flags = labels.read_flags(table, values, ids)  # type: ignore[arg-type]
            images = images.relabelled(flags, columns.classes)
        elif columns.labels:
            found, classes = labels.read_names(table, columns, values, ids, self._first_line)  # type: ignore[arg-type]
            images = images.relabelled(found, classes)
            if found is None:
                table.notes.append(f"The label column of {table.name} is empty.")
            elif found.ndim == 1 or not self._may_have_no_tag():
                blank = ids == self._values.get((), -1)
        if self._groups:
            images = images.grouped(np.asarray(self._groups))
        masks = {name: np.asarray(self._split_ids) == i for name, i in self._splits.items()}
        if len(masks) == 1 and not self._is_split_titled():
            table.notes.append(f"All of {table.name} is {masks.popitem()[0]}, so it is not split.")
        return self._parted(
            images, {n: m & keep for n, m in (masks or {UNSPLIT: keep}).items()}, blank
        )

    def _may_have_no_tag(self) -> bool:
        """Whether an empty cell says so, rather than that the image is not labelled yet."""
        cells = self.table.column(self.columns.labels[0])
        return bool(self.columns.separator) or all(cell.startswith("[") for cell in cells)

    def _is_split_titled(self) -> bool:
        assert self.columns.split is not None
        title = self.table.titles[self.columns.split]
        return not title or title in SPLIT_TITLES or "split" in self.columns.stated

    def _first_line(self, value_id: int) -> int:
        return self._lines[self._value_ids.index(value_id)]

    def _parted(
        self, images: ImageSet, masks: dict[str, np.ndarray], blank: np.ndarray
    ) -> dict[str, ImageSet]:
        """Rows without a label join pretraining, unless they are held out."""
        name, notes, bare = self.table.name, self.table.notes, set()
        for split, mask in list(masks.items()):
            rows = np.flatnonzero(mask & blank)
            if split == "unlabelled" or len(rows) == mask.sum():
                bare.add(split)
            elif len(rows):
                if self.table.header is None:
                    raise self.table.mistake(
                        self._lines[int(rows[0])],
                        "this image has no label, though others do. Label it, or add a header such "
                        "as `path,label`: then images without a label are only pretrained on.",
                    )
                masks[split] = mask & ~blank
                fate = "are left out" if split in HELD_OUT else "are only pretrained on"
                notes.append(
                    f"{len(rows):,} of {mask.sum():,} images of {name} have no label, and {fate}."
                )
                if split not in HELD_OUT:
                    masks["unlabelled"] = masks.get("unlabelled", False) | (mask & blank)
                    bare.add("unlabelled")
        parts = {
            s: images if m.all() else images.subset(np.flatnonzero(m)) for s, m in masks.items()
        }
        return {
            split: own.relabelled(None) if split in bare else own for split, own in parts.items()
        }

    def _first_mentions(self) -> np.ndarray:
        """False for repeats of an image, which could land on both sides of a hold-out."""
        hashes = np.asarray(self._hashes)
        if self._splits:
            hashes = hashes ^ np.asarray(self._split_ids)
        order = np.argsort(hashes, kind="stable")
        keep = np.ones(len(hashes), dtype=bool)
        values = list(self._values)
        # From the last mention back, so that the first one gathers the labels of all.
        for place in np.flatnonzero(np.diff(hashes[order]) == 0)[::-1].tolist():
            earlier, later = int(order[place]), int(order[place + 1])
            if self.names[earlier] != self.names[later]:
                continue
            keep[later] = False
            ours, theirs = self._value_ids[earlier], self._value_ids[later]
            if ours != theirs:
                if not self.columns.stated.get("separator") or self.columns.classes:
                    raise self._two_labels(earlier, later)
                joined = tuple(sorted({*values[ours], *values[theirs]}))
                self._value_ids[earlier] = self._values.setdefault(joined, len(values))  # type: ignore[arg-type]
                values += [joined] if len(values) < len(self._values) else []  # type: ignore[list-item]
        if not keep.all():
            self.table.notes.append(
                f"{int((~keep).sum()):,} row(s) of {self.table.name} repeat an image, which is "
                f"kept once, as on line {self._lines[int(np.argmin(keep))]}."
            )
        return keep

    def _two_labels(self, earlier: int, later: int) -> SelfsupError:
        advice = line_to_paste(label=self.table.key(self.columns.labels[0]), separator=";")
        return self.table.mistake(
            self._lines[later],
            f"'{self.names[later]}' has another label on line {self._lines[earlier]}. Keep one. If "
            f"an image has a row for each of its labels, state: {advice}",
        )
