"""Turning the label cells of a table into labels and classes."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from selfsup.data.names import class_order, split_name
from selfsup.data.readers.lists import cells as cell
from selfsup.data.readers.lists.columns import Columns
from selfsup.data.readers.lists.stated import line_to_paste
from selfsup.data.readers.lists.table import Table
from selfsup.data.targets.labels import flag_table

Names = tuple[str, ...]
Value = tuple[Any, ...]  # a row's flags, or the names of its classes


def parse(cells: list[str], columns: Columns, declared: frozenset[str]) -> Value:
    if columns.classes:
        flags = tuple(map(cell.flag, cells))
        for text, value in zip(cells, flags):
            if value is None or (value == cell.BLANK and "label" not in columns.stated):
                raise cell.BadCell(
                    f"'{cell.clean(text)}' is not 1 (present), 0 (absent) or -1 (ignored), as each "
                    "of several label columns must be. Blanks are allowed in those that "
                    "data.columns lists as `label`."
                )
        return flags
    if cells and cells[0] in declared and not columns.separator:
        return (cells[0],)
    text, separator = cell.clean("".join(cells)), columns.separator
    if re.match(r"\[?\s*\{", text):
        raise cell.BadCell("the label holds shapes or other records. Export those as COCO.")
    if text[:1] + text[-1:] == "[]":  # a list, as Python, JSON or numpy prints it
        quoted = re.findall(r"\"[^\"]*\"|'[^']*'", text)
        parts = quoted or re.split(separator or r"[,\s]", text[1:-1])
    else:
        parts = re.split(separator, text) if separator else [text]
    names = (own if own in declared else cell.class_name(own) for own in map(cell.clean, parts))
    return tuple(sorted(set(filter(None, names))))


def read_flags(table: Table, values: list[Value], ids: np.ndarray) -> np.ndarray:
    """(N, C) labels, where row n has the flags `values[ids[n]]`."""
    flags = np.array(values, np.int8)
    kinds = set(np.unique(flags).tolist())
    if kinds in ({cell.PRESENT, cell.IGNORED}, {cell.PRESENT, cell.BLANK}):  # as in CelebA
        mark = "-1" if cell.IGNORED in kinds else "a blank"
        table.notes.append(f"{table.name} has no 0 among its labels, so {mark} is read as absent.")
        return np.maximum(flags, cell.ABSENT)[ids]
    labels = np.maximum(flags, cell.IGNORED)[ids]
    if ignored := int((labels < 0).sum()):
        table.notes.append(f"{ignored:,} labels of {table.name} are blank or -1, and are ignored.")
    return labels


def read_names(
    table: Table, columns: Columns, sets: list[Names], ids: np.ndarray, lines: list[int]
) -> tuple[np.ndarray | None, Names]:
    """Labels and classes, where row n has the classes `sets[ids[n]]`. A lone blank label is -1.

    Args:
        lines: Where each of `sets` first occurs.
    """
    if "separator" not in columns.stated:
        sets = _split_joined(table, sets)
    first_lines: dict[str, int] = {}
    for names, line in zip(sets, lines):
        for name in names:
            first_lines.setdefault(name, line)
    if not first_lines:
        return None, ()
    if "separator" not in columns.stated:
        _refuse_joined(table, columns, first_lines)
    check_spelling(table, first_lines)
    classes = class_order(first_lines)
    places = {name: place for place, name in enumerate(classes)}
    if any(len(names) > 1 for names in sets):
        rows = [[places[name] for name in names] for names in sets]
        return flag_table(rows, ids, len(classes)), classes
    labels = np.array([places[names[0]] if names else -1 for names in sets])[ids]
    words = [name for name in first_lines if not name.isdecimal()]
    uses = np.isin(labels, [places[word] for word in words]).sum()
    # Among numbers, a few words that each occur once are typos.
    is_typo = 0 < uses == len(words) < len(classes) and 2 * uses < len(ids)
    if is_typo and "label" not in columns.stated:
        problem = f"the label '{words[0]}' is not a number, as the others are. Correct it."
        raise table.mistake(first_lines[words[0]], problem)
    return labels, classes


def _split_joined(table: Table, sets: list[Names]) -> list[Names]:
    """Split names such as `cat|dog`, if a part of one is also a class on its own."""
    known = set(itertools.chain.from_iterable(sets))
    parts = {name: [p.strip() for p in re.split(r"[;|]", name) if p.strip()] for name in known}
    joined = sorted(name for name, own in parts.items() if len(own) > 1)
    if any(known.intersection(parts[name]) for name in joined):
        return [tuple({part for name in names for part in parts[name]}) for names in sets]
    for name in joined[:1]:
        table.notes.append(f"'{name}' in {table.name} is one class. data.columns can split it.")
    return sets


def _refuse_joined(table: Table, columns: Columns, lines: Mapping[str, int]) -> None:
    """Refuse `scab rust` beside `scab` and `rust`, and `cat train` beside `dog val`."""
    for name, mark in itertools.product(lines, ", +/&"):
        if mark in name and all(part.strip() in lines for part in name.split(mark)):
            several = line_to_paste(label=table.key(columns.labels[0]), separator=mark)
            advice = f"If it is several, state: {several}. If it is one, state separator=None."
            raise table.mistake(lines[name], f"'{name}' is made of other labels. {advice}")
    for end in (0, -1) if columns.split is None and "label" not in columns.stated else ():
        splits = {split_name(name.split()[end]) for name in lines}
        if None not in splits and len(splits) > 1:
            raise table.mistake(
                min(lines.values()),
                "every label holds the name of a split. Quote labels of several words, or name "
                "the label and split columns in data.columns.",
            )


def check_spelling(table: Table, lines: Mapping[str, int]) -> None:
    """Refuse a second spelling of a class. `lines` has the line where each name first occurs."""
    spellings: dict[str, str] = {}
    for name in itertools.filterfalse(table.declared.__contains__, lines):
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;").strip("“”‘’")
        other = spellings.setdefault(folded, name)
        if other != name and len(name) > 1:  # sets of letters do have both `a` and `A`
            wrong = f"'{name}' is nearly the same as '{other}' on line {lines[other]}."
            raise table.mistake(lines[name], f"{wrong} Spell a class one way.")
