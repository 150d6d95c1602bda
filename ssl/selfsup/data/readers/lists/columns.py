"""What the columns of a table mean: as stated, or as their titles say."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from selfsup.data.names import split_name
from selfsup.data.readers.lists import cells as cell
from selfsup.data.readers.lists.places import Places
from selfsup.data.readers.lists.stated import Stated, line_to_paste, listed, positions
from selfsup.data.readers.lists.table import Table, has_suffix
from selfsup.errors import SelfsupError

SPLIT_TITLES = ("split", "set", "subset", "partition", "dataset")
_SEPARATORS = {"labels": r"[;|,]", "classes": r"[;|,]", "tags": r"[;|,\s]"}
_ROW_NUMBERS = ("", "index", "idx", "row", "no", "unnamed0")
_NEVER_LABELS = {
    *("id", "width", "height", "size", "url", "text", "caption", "prompt", "description", "date"),
    *("note", "notes", "comment", "comments", "remark", "remarks", "memo", "license", "source"),
    *("author", "timestamp", "md5", "sha256", "score", "rank", "fold", "predictionstring"),
}
GROUP_TITLE = re.compile("patient|subject|lesion|study|case|slide|site|video|person")


class UnclearLabel(SelfsupError):
    """No column is titled or stated as the label, and some could be."""


@dataclass
class Columns:
    """Where things are in a row.

    Attributes:
        stated: `data.columns`, as far as it applies to this table.
        labels: One column of classes, one of flags for each of `classes`, or none.
        mask: The column of mask files. A table that has labels too is read by those.
        split_key: What `data.columns` calls the split's column.
        separator: The label cell holds several class names, split by this pattern.
        held: The split cells that mean val or test. If there are any, all others mean train.
    """

    path: int
    stated: Stated
    labels: list[int] = field(default_factory=list)
    split: int | None = None
    split_key: str | int = ""
    group: int | None = None
    mask: int | None = None
    classes: tuple[str, ...] = ()
    separator: str | None = None
    held: dict[str, str] = field(default_factory=dict)

    def split_of(self, text: str) -> str:
        if self.held:
            return self.held.get(cell.plain(text).lower(), "train")
        if split := split_name(text := cell.clean(text)):
            return split
        raise cell.BadCell(
            f"the split {text!r} is not train, val or test. State split=None, or which values are "
            f"val and test, as in: {line_to_paste(split=self.split_key, val=text)}"
        )


def find_path(table: Table, stated: Stated, places: Places) -> int:
    """The one column that names images. Of several: the one titled so, or a bare list's first."""
    if stated.get("path") is not None and table.width > 1:
        return positions(table, stated, "path")[0]
    _, found = places.find([cells[: table.width] for _, cells in table.sample])
    found = [c for c in found if c not in _mask_column(table, stated)] or found
    if table.header:  # where images are called `0` and `1`, labels and row numbers name some too
        others = table.titled((*cell.LABEL_TITLES, *_ROW_NUMBERS))
        found = [c for c in found if c not in others] or found
        found = [c for c in found if table.titles[c] in cell.PATH_TITLES] or found
    if len(found) > 1 and (table.header or found[0] != 0):
        advice = f"State it, as in: {line_to_paste(path=table.key(found[0]))}"
        raise table.mistake(table.sample[0][0], f"cannot tell which cell is the image. {advice}")
    return found[0] if found else 0


def find_columns(table: Table, stated: Stated, path: int) -> Columns:
    if table.width == 1:  # a plain list of images, beside the table that `stated` is about
        stated = {}
    columns = Columns(path, stated, positions(table, stated, "label"))
    groups = positions(table, stated, "group") if "group" in stated else table.titled(["group"])
    is_label = "group" not in stated and groups == columns.labels
    columns.group = groups[0] if groups and not is_label else None
    masks = [c for c in _mask_column(table, stated) if c != path]
    taken = {path, columns.group, *masks, *columns.labels, *positions(table, stated, "box")}
    free = [c for c in range(table.width) if table.titles[c] or any(table.column(c))]
    free = [c for c in free if c not in taken]
    columns.split, columns.held = _find_split(table, stated, free)
    if columns.split is not None:
        columns.split_key = table.key(columns.split)
    free = [c for c in free if c != columns.split]
    if "label" not in stated:
        titled = [c for c in table.titled(cell.LABEL_TITLES) if c in free and "mask" not in stated]
        columns.labels = titled[:1] if masks else _find_labels(table, path, free)
    columns.mask = masks[0] if masks and not columns.labels else None
    if len(columns.labels) > 1 or isinstance(stated.get("label"), list | tuple):
        names = (table.header[c] if table.header else n for n, c in enumerate(columns.labels))
        columns.classes = tuple(map(str, names))
        if len(set(columns.classes)) < len(columns.classes):
            raise table.mistake(table.sample[0][0] - 1, "two label columns have the same name.")
    elif "separator" in stated:
        columns.separator = re.escape(str(stated["separator"] or "")) or None
    elif columns.labels:
        columns.separator = _SEPARATORS.get(table.titles[columns.labels[0]])
    _note_unused(table, columns, [c for c in free if c not in columns.labels])
    return columns


def _mask_column(table: Table, stated: Stated) -> list[int]:
    """As stated, or titled so and naming files. A column `mask` may also say who wears one."""
    if "mask" in stated:
        return positions(table, stated, "mask")
    return [c for c in table.titled(cell.MASK_TITLES) if any(map(_is_file, table.column(c)))][:1]


def _is_file(text: str) -> bool:
    return has_suffix(text) or ("/" in text and not cell.is_missing(text))


def _find_split(table: Table, stated: Stated, free: list[int]) -> tuple[int | None, dict[str, str]]:
    """`Columns.split` and `Columns.held`."""
    if "split" in stated:
        held = {
            cell.plain(str(v)).lower(): s for s in ("val", "test") for v in listed(stated.get(s))
        }
        return next(iter(positions(table, stated, "split")), None), held
    for c in [*table.titled(["split", "isvalid"]), *free]:
        title, cells = table.titles[c], table.column(c)
        if c not in free or title in cell.LABEL_TITLES:
            continue
        if title == "isvalid" and set(map(cell.flag, cells)) <= {cell.PRESENT, cell.ABSENT}:
            return c, dict.fromkeys(("1", "true", "yes", "y"), "val")  # fastai's
        names = list(map(split_name, cells))
        is_titled = (title == "split" and any(cells)) or (title in SPLIT_TITLES and any(names))
        if is_titled or all(names):
            return c, {}
    return None, {}


def _are_flags(cells: list[str]) -> bool:
    """Half of them suffice, so that a typo in such a column is reported with its own line."""
    values = [value for value in map(cell.flag, cells) if value != cell.BLANK]
    return 2 * values.count(None) <= len(values)


def _find_labels(table: Table, path: int, free: list[int]) -> list[int]:
    """The column titled as the label, the only other column, or a flag column for each class."""
    if titled := [c for c in table.titled(cell.LABEL_TITLES) if c in free]:
        return titled[:1]
    never = table.titled(_NEVER_LABELS)
    never += [c for c in table.titled(_ROW_NUMBERS) if table.header and c < path]
    free = [c for c in free if c not in never and not has_suffix(table.column(c)[0])]
    if len(free) == 1 and not GROUP_TITLE.search(table.titles[free[0]]):
        if table.header:
            table.notes.append(f"The labels of {table.name} are its column {table.key(free[0])!r}.")
        return free
    if len(free) != 1 and all(_are_flags(table.column(c)) for c in free):
        return free
    shown = [repr(table.key(c) if table.header else table.column(c)[0]) for c in free[:12]]
    raise UnclearLabel(
        f"{table.name}, line {table.sample[0][0]}: cannot tell which of {', '.join(shown)}, if "
        "any, is the label. State one, a list of flag columns or None, as in: "
        + line_to_paste(path=table.key(path), label=table.key(free[0]))
    )


def _note_unused(table: Table, columns: Columns, unused: list[int]) -> None:
    unused = [c for c in unused if not table.header or table.titles[c] or c > columns.path]
    if not unused:
        return
    shown = ", ".join(str(table.key(column)) for column in unused[:20])
    more = f" and {len(unused) - 20:,} more" if len(unused) > 20 else ""
    note = f"Columns of {table.name} that are not used: {shown}{more}."
    group = next((c for c in unused if GROUP_TITLE.search(table.titles[c])), None)
    if group is not None and "group" not in columns.stated:
        note += f" group={table.key(group)!r} in data.columns keeps each on one side of a hold-out."
    elif not columns.labels and "label" not in columns.stated and columns.mask is None:
        note += " data.columns can name one as the label or the mask."
    elif not columns.labels:  # the user has said that none is the label
        return
    table.notes.append(note)
