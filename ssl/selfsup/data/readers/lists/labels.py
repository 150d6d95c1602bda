"""The labels that the cells of a table come to as a whole."""

from __future__ import annotations

import itertools
import re
import unicodedata
from array import array
from collections.abc import Callable

import numpy as np

from selfsup.data.names import class_order, split_name
from selfsup.data.readers.lists import cells as cell
from selfsup.data.readers.lists.columns import Columns
from selfsup.data.readers.lists.stated import line_to_paste
from selfsup.data.readers.lists.table import Table
from selfsup.data.targets.labels import flag_table
from selfsup.errors import SelfsupError

Value = bytes | tuple[str, ...]  # a row's flags, or the names of its classes
Names = tuple[str, ...]
Mistake = Callable[[int, str], SelfsupError]  # from a value's place, and what is wrong with it


def parse(cells: list[str], columns: Columns, declared: frozenset[str]) -> Value:
    if columns.classes:
        flags = list(map(cell.flag, cells))
        for text, value in zip(cells, flags):
            if value is None or (value == cell.BLANK and "label" not in columns.stated):
                raise cell.BadCell(
                    f"'{cell.clean(text)}' is not 1 (present), 0 (absent) or -1 (ignored), as each "
                    "of several label columns must be. Blanks are allowed in those that "
                    "data.columns lists as `label`."
                )
        return array("b", flags).tobytes()  # type: ignore[type-var]
    if cells and cells[0] in declared and not columns.separator:
        return (cells[0],)
    text = cell.clean(cells[0]) if cells else ""
    separator = columns.separator
    if text[:1] + text[-1:] == "[]":  # a list, as Python, JSON or numpy prints it
        text = text[1:-1]
        quoted = re.findall(r"\"[^\"]*\"|'[^']*'", text)
        parts = quoted or re.split(separator or r"[,\s]", text)
    else:
        parts = re.split(separator, text) if separator else [text]
    names = (
        own if (own := cell.clean(part)) in declared else cell.class_name(part) for part in parts
    )
    return tuple(sorted(set(filter(None, names))))


def read_flags(table: Table, values: list[bytes], ids: np.ndarray) -> np.ndarray:
    flags = np.frombuffer(b"".join(values), np.int8).reshape(len(values), -1)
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
    table: Table, columns: Columns, sets: list[Names], ids: np.ndarray, line: Callable[[int], int]
) -> tuple[np.ndarray | None, Names]:
    """Labels and classes. With one label an image, an image that has none gets -1."""

    def mistake(place: int, text: str) -> SelfsupError:
        return table.mistake(line(place), text)

    if "separator" not in columns.stated:
        sets = _unjoined(table, sets)
        _refuse_joined(table, columns, sets, mistake)
    classes = class_order(itertools.chain.from_iterable(sets))
    places = {name: place for place, name in enumerate(classes)}
    check_spelling(table, sets, line)
    if any(len(names) > 1 for names in sets):
        return flag_table(
            [[*map(places.__getitem__, own)] for own in sets], ids, len(places)
        ), classes
    if not classes:
        return None, ()
    if "label" not in columns.stated:
        _check_numbers(sets, np.bincount(ids, minlength=len(sets)), mistake)
    return np.array([places[names[0]] if names else -1 for names in sets])[ids], classes


def _unjoined(table: Table, sets: list[Names]) -> list[Names]:
    """Names such as `cat|dog` taken apart, if a part of one is a class of its own too."""
    known = set(itertools.chain.from_iterable(sets))
    parts = {name: [p.strip() for p in re.split(r"[;|]", name) if p.strip()] for name in known}
    joined = sorted(name for name, own in parts.items() if len(own) > 1)
    if any(known.intersection(parts[name]) for name in joined):
        return [tuple({part for name in names for part in parts[name]}) for names in sets]
    if joined:
        table.notes.append(
            f"'{joined[0]}' in {table.name} is one class. A separator in data.columns parts it."
        )
    return sets


def _refuse_joined(table: Table, columns: Columns, sets: list[Names], mistake: Mistake) -> None:
    """`scab rust` beside `scab` and `rust`; `cat train` beside `dog val`."""
    known = set(itertools.chain.from_iterable(sets))
    for place, names in enumerate(sets):
        for name, mark in itertools.product(names, ", +/&"):
            if mark in name and known.issuperset(map(str.strip, name.split(mark))):
                line = line_to_paste(label=table.key(columns.labels[0]), separator=mark)
                advice = f"If it is several, state: {line}. If it is one, state separator=None."
                raise mistake(place, f"'{name}' is made of other labels. {advice}")
    for end in (0, -1) if columns.split is None else ():
        splits = {split_name(name.split()[end]) for name in known}
        if None not in splits and len(splits) > 1 and "label" not in columns.stated:
            raise mistake(
                0,
                "every label holds the name of a split. Quote labels of several words, or name "
                "the label and split columns in data.columns.",
            )


def check_spelling(table: Table, sets: list[Names], line: Callable[[int], int]) -> None:
    """Refuse what would silently become a class of its own."""
    spellings: dict[str, tuple[str, int]] = {}
    for place, names in enumerate(sets):
        for name in itertools.filterfalse(table.declared.__contains__, names):
            folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
            other, first = spellings.setdefault(folded, (name, place))
            if other != name and len(name) > 1:  # sets of letters do have both `a` and `A`
                wrong = f"'{name}' is nearly the same as '{other}' on line {line(first)}."
                raise table.mistake(line(place), f"{wrong} Spell a class one way.")


def _check_numbers(sets: list[Names], counts: np.ndarray, mistake: Mistake) -> None:
    """A few words among numbers are slips."""
    worded = [place for place, names in enumerate(sets) if names and not names[0].isdecimal()]
    uses = int(counts[worded].sum())
    if 0 < uses == len(worded) < sum(map(bool, sets)) and 2 * uses < counts.sum():
        word = sets[worded[0]][0]
        raise mistake(
            worded[0], f"the label '{word}' is not a number, as the others are. Correct it."
        )
