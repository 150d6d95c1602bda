"""What the columns of a table mean: as stated, or as their titles say."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from selfsup.data.names import is_url, split_name
from selfsup.data.readers.lists import titles as known
from selfsup.data.readers.lists.cells import ABSENT, BLANK, PRESENT, clean, flag, plain
from selfsup.data.readers.lists.stated import Stated, line_to_paste, listed, positions
from selfsup.data.readers.lists.table import Table, has_ending


@dataclass
class Columns:
    """Where things are in a row.

    Attributes:
        labels: One column of classes, one of flags for each of `classes`, or none.
        separator: The label cell holds several class names, split by this pattern.
        held: The split cells that mean val or test. If there are any, all others mean train.
        stated: `data.columns`, as far as it applies to this table.
    """

    path: int
    stated: Stated
    labels: list[int] = field(default_factory=list)
    split: int | None = None
    group: int | None = None
    classes: tuple[str, ...] = ()
    separator: str | None = None
    held: dict[str, str] = field(default_factory=dict)

    def split_of(self, cell: str) -> str | None:
        if self.held:
            return self.held.get(plain(cell).lower(), "train")
        return split_name(clean(cell))


def find_columns(table: Table, stated: Stated, path: int) -> Columns:
    if table.width == 1:  # a plain list of images, beside the table that `stated` is about
        stated = {}
    columns = Columns(path, stated)
    columns.group = next(iter(positions(table, stated, "group")), None)
    columns.labels = positions(table, stated, "label")
    taken = {columns.path, columns.group, *columns.labels, *positions(table, stated, "box")}
    free = [
        c for c in range(table.width) if c not in taken and (table.titles[c] or _filled(table, c))
    ]
    find_split(table, columns, free)
    free = [c for c in free if c != columns.split]
    if "label" not in stated:
        columns.labels = _find_labels(table, columns, free)
    if len(columns.labels) > 1 or (
        columns.labels and isinstance(stated.get("label"), list | tuple)
    ):
        names = (table.header[c] if table.header else n for n, c in enumerate(columns.labels))
        columns.classes = tuple(map(str, names))
        if len(set(columns.classes)) < len(columns.classes):
            raise table.mistake(table.sample[0][0] - 1, "two label columns have the same name.")
    elif "separator" in stated:
        columns.separator = re.escape(str(stated["separator"] or "")) or None
    elif columns.labels:
        columns.separator = known.SEPARATORS.get(table.titles[columns.labels[0]])
    _note_unused(table, columns, [c for c in free if c not in columns.labels])
    return columns


def _filled(table: Table, column: int) -> bool:
    return any(table.column(column))


def find_path(table: Table, stated: Stated, exists: Callable[[str], bool]) -> int:
    if stated.get("path") is not None:
        return positions(table, stated, "path")[0]
    rows = table.sample[:20]
    naming = (r for r in rows if any(map(has_ending, map(clean, r[1]))) or any(map(exists, r[1])))
    line, first = next(naming, rows[0])
    cells, titles = dict(enumerate(map(clean, first[: table.width]))), table.titles
    local = {c: cell for c, cell in cells.items() if not is_url(cell)}
    if len(local) < len(cells) and any(has_ending(c) or exists(c) for c in local.values()):
        cells = local  # a URL beside a file's name only says where that came from
    found = [c for c, cell in cells.items() if has_ending(cell)]
    if found:
        found = [c for c in found if titles[c] in known.PATH_TITLES][:1] or found
    else:  # where images are called `0` and `1`, a label or a row's number also names one
        found = [c for c, cell in cells.items() if exists(cell)]
        if table.header:
            others = {*known.LABEL_TITLES, *known.ROW_NUMBERS}
            found = [c for c in found if titles[c] not in others] or found
            found = [c for c in found if titles[c] in known.PATH_TITLES - {"id", "name"}] or found
            if len(found) == 2 and titles[found[0]] in known.PATH_TITLES and table.width == 2:
                found = found[:1]
    are_names = len(found) == 1 or 2 * len(set(table.column(0))) > len(table.sample)
    if not table.header and 0 in found and are_names:
        return 0
    if len(found) == 1 and (table.header or not table.spaced):
        return found[0]
    at = max(found or [0], key=lambda c: len(set(table.column(c))))
    roles = {"label": table.key(int(not at))} if table.width == 2 else {}
    advice = line_to_paste(path=table.key(at), **roles)
    raise table.mistake(line, f"cannot tell which cell is the image. State it, as in: {advice}")


def find_split(table: Table, columns: Columns, free: list[int]) -> None:
    stated = columns.stated
    if "split" in stated:
        columns.split = next(iter(positions(table, stated, "split")), None)
        held = ((value, name) for name in ("val", "test") for value in listed(stated.get(name)))
        columns.held = {plain(str(value)).lower(): name for value, name in held}
        return
    for column in free:
        cells, title = table.column(column), table.titles[column]
        if title == "isvalid" and {flag(cell) for cell in cells} <= {PRESENT, ABSENT}:  # fastai's
            columns.split, columns.held = column, dict.fromkeys(("1", "true", "yes", "y"), "val")
        elif title == "split" and any(cells):
            columns.split, columns.held = column, {}
            return
        elif columns.split is None and title not in known.LABEL_TITLES:
            names = list(map(split_name, cells))
            if all(names) or (title in known.SPLIT_TITLES and any(names)):
                columns.split = column


def _are_flags(cells: list[str]) -> bool:
    """Lenient, so that a slip in such a column is reported as one, with its own line."""
    values = [value for value in map(flag, cells) if value != BLANK]
    return 2 * values.count(None) <= len(values)


def _is_about_groups(title: str) -> bool:
    return any(word in title for word in known.GROUP_WORDS)


def _find_labels(table: Table, columns: Columns, free: list[int]) -> list[int]:
    titles = table.titles
    if named := [c for title in known.LABEL_TITLES for c in free if titles[c] == title]:
        return named[:1]
    free = [c for c in free if titles[c] not in known.NO_LABELS]
    free = [c for c in free if not has_ending(table.column(c)[0])]
    if table.header:
        free = [c for c in free if titles[c] not in known.ROW_NUMBERS or c > columns.path]
    flags = [c for c in free if _are_flags(table.column(c))]
    if len(flags) == len(free) > 1:
        return free
    if not free or (len(free) == 1 and not _is_about_groups(titles[free[0]])):
        if free and table.header:
            table.notes.append(f"The labels of {table.name} are its column {table.key(free[0])!r}.")
        return free
    shown = [repr(table.key(c) if table.header else table.column(c)[0]) for c in free[:12]]
    words = [c for c in free if not re.fullmatch(r"[\d\s.,+-]*", "".join(table.column(c)))]
    likely = min(words or free, key=lambda c: _is_about_groups(titles[c]))
    label = list(map(table.key, flags)) if len(flags) > 1 else table.key(likely)
    raise table.mistake(
        table.sample[0][0],
        f"cannot tell which of {', '.join(shown)}, if any, is the label. State it, or label=None, "
        f"as in: {line_to_paste(path=table.key(columns.path), label=label)}",
    )


def _note_unused(table: Table, columns: Columns, unused: list[int]) -> None:
    unused = [c for c in unused if not table.header or table.titles[c] or c > columns.path]
    if not unused:
        return
    shown = ", ".join(str(table.key(column)) for column in unused[:20])
    more = f" and {len(unused) - 20:,} more" if len(unused) > 20 else ""
    note = f"Columns of {table.name} that are not used: {shown}{more}."
    group = next((c for c in unused if _is_about_groups(table.titles[c])), None)
    if group is not None and "group" not in columns.stated:
        note += f" group={table.key(group)!r} in data.columns keeps each on one side of a hold-out."
    elif not columns.labels and "label" not in columns.stated:
        note += " data.columns can name one as the label."
    table.notes.append(note)
