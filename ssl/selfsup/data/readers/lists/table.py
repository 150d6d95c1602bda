"""A text table as a header and rows of cells, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import mode
from typing import Any

from selfsup.data.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, split_name, without_query
from selfsup.data.readers.lists.cells import KNOWN_TITLES, PADDING, PATH_TITLES, clean, title
from selfsup.data.readers.texts import FilePath, Texts
from selfsup.errors import SelfsupError

Row = tuple[int, list[str]]  # a line's number, and its cells

SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_SEPARATORS = "\t;,|"
_SAMPLE = 200
_END_OF_FILE = "\x1a"
_SUFFIX = rf"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
_QUERY = r"(?:\?\w[^\s\"';,|]*)?"  # of a URL
# The end of an image's name, and whatever separates it from the next cell.
_NAME_END = re.compile(rf"{_SUFFIX}{_QUERY}[\"']?(?:[^\S\t]*([{_SEPARATORS}])|(\s+)\S|\s*$)")
_NAME_AND_REST = re.compile(rf"(\"[^\"]*\"|'[^']*'|.*?{_SUFFIX}|\S*)(?:\s+(.*))?")
_WORD = re.compile(r"\"[^\"]*\"|'[^']*'|\S+")
_NUMBER = re.compile(r"[+−-]?[\d.,]+")


class NoList(SelfsupError):
    """A file that has no rows, or names no image which can be found."""


@dataclass
class Table:
    """A table whose rows are read from the file when they are asked for.

    Attributes:
        rows: Gives the rows below the header, without their trailing empty cells.
        declared: Names that the file itself lists as classes, which count as they are written.
    """

    name: str
    header: list[str] | None
    rows: Callable[[], Iterator[Row]]
    notes: list[str] = field(default_factory=list)
    declared: frozenset[str] = frozenset()

    @cached_property
    def sample(self) -> list[Row]:
        return list(itertools.islice(self.rows(), _SAMPLE))

    @cached_property
    def width(self) -> int:
        return len(self.header) if self.header else mode(len(cells) for _, cells in self.sample)

    @cached_property
    def titles(self) -> list[str]:
        return list(map(title, self.header or [""] * self.width))

    def titled(self, titles: Iterable[str]) -> list[int]:
        """The columns that have one of `titles`, in that order."""
        return [c for wanted in titles for c, own in enumerate(self.titles) if own == wanted]

    def column(self, at: int) -> list[str]:
        """The first cells of a column."""
        return [clean(cells[at]) if at < len(cells) else "" for _, cells in self.sample]

    def key(self, at: int) -> str | int:
        """What `data.columns` calls a column."""
        return (self.header[at] if self.header else "") or at

    def full_rows(self) -> Iterator[Row]:
        """Rows with a cell for each column. A repeated header, as in joined files, is skipped."""
        header, width = self.header, self.width
        for number, cells in self.rows():
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            elif len(cells) > width:
                advice = "Quote a cell that holds the separator, and give all rows the same columns"
                raise self.mistake(number, f"this row has more cells than the others. {advice}.")
            if not (header and header[-1] in cells[-1] and list(map(clean, cells)) == header):
                yield number, cells

    def records(self) -> Iterator[tuple[int, dict[str | int, str]]]:
        """Each row's line number, and its cells by title, or by number if there is no header."""
        keys = list(map(self.key, range(self.width)))
        return ((line, dict(zip(keys, map(clean, cells)))) for line, cells in self.full_rows())

    def mistake(self, line: int, text: str) -> SelfsupError:
        return SelfsupError(f"{self.name}, line {line}: {text}")


def has_suffix(name: str) -> bool:
    """Whether a name ends like that of an image or a video."""
    return without_query(name).lower().endswith(SUFFIXES)


def not_an_image(cell: str) -> str:
    what = f"{clean(cell)[:60]!r} is not an image file" if clean(cell) else "it names no image"
    return f"{what}. Correct the line, or start it with '# '."


def as_cell(value: Any) -> str:
    """A value of a typed table, as a CSV file would have it."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _first_with_number(rows: list[list[str]]) -> int | None:
    width = mode(map(len, rows))
    full = (n for n, cells in enumerate(rows) if len(cells) >= width)
    return next((n for n in full if any(_NUMBER.fullmatch(clean(c)) for c in rows[n])), None)


def read_table(
    path: FilePath,
    texts: Texts | None = None,
    name: str = "",
    first_row: Callable[[list[list[str]]], int | None] = _first_with_number,
    path_column: int = 0,
    words: bool = False,
) -> Table:
    """Read cells between tabs, commas, semicolons, bars or spaces, or JSON Lines.

    The data starts at the first line that names an image. Above it are titles and the header.

    Args:
        name: What messages call the file.
        first_row: Says which of some rows is the first of the data, if none has an image's suffix.
        path_column: In a list with spaces, how many words come before the image's name.
        words: In a list with spaces, each word after the name is a column.
    """
    texts, name = texts or Texts(), name or os.fspath(path)
    texts.text(path)  # finds the encoding, so that the rows can be streamed
    lines = partial(_lines, path, texts.opened[os.fspath(path)])
    filled = (row for row in enumerate(lines(), 1) if row[1].strip(PADDING + _SEPARATORS))
    sample = dict(itertools.islice(filled, _SAMPLE))
    if not sample:
        raise NoList(f"{name} is empty.")
    if name.lower().endswith(".jsonl"):
        return _json_lines(name, lines)
    named = [number for number, line in sample.items() if _NAME_END.search(line)]
    separator = _separator([sample[n] for n in named or sample]) or (" " if path_column else "")
    top = [(number, _cells(line, separator)) for number, line in sample.items()]
    row = list(sample).index(named[0]) if named else first_row([cells for _, cells in top])
    above, data = top[:row], list(sample.values())[row:]  # with None, any line may be either
    if separator == " ":
        if words and len({len(_spaced(path_column, True, line)) for line in data} - {1}) > 1:
            raise SelfsupError(
                f"The lines of {name} have different numbers of words, so its columns cannot be "
                "counted. Quote cells of several words, or separate the columns with commas."
            )
        words = words or _are_columns(data, above)
        split = partial(_spaced, path_column, words) if words or path_column else _name_and_rest
    else:
        split = partial(_cells, separator=separator)
    width = max(len(split(data[0])), mode(len(split(line)) for line in data))
    header_line, header = _header(above, width, separator == " ", last=bool(named))
    # The first ids below a header may lack their images.
    first = header_line + 1 if header and not named else top[row or 0][0]
    table = Table(name, header, partial(_rows, name, lines, first, separator, split))
    if not table.sample:
        raise NoList(f"{name} has a header and no rows.")
    at = next((c for c, cell in enumerate(table.sample[0][1]) if has_suffix(clean(cell))), None)
    for number, cells in (own for own in above if own[0] < first):
        if len(cells) == width and _looks_like_data(cells, at):
            raise table.mistake(number, not_an_image(cells[at or 0]))
        if number != header_line:
            table.notes.append(f"Took line {number} of {name} for a title: {' '.join(cells)[:50]}")
    return table


def _lines(path: FilePath, encoding: str) -> Iterator[str]:
    """Every line, with comments blanked so that the numbering holds."""
    with open(path, encoding=encoding) as file:
        for line in itertools.chain([file.readline().lstrip("\ufeff") or "\n"], file):
            yield "\n" if line[0] == "#" and line[1:2] in " \t\n#" else line  # `#1.jpg` is a file


def _separator(lines: list[str]) -> str:
    """The mark after the images' names, else in the header or most lines. '': one name a line."""
    ends = list(filter(None, map(_NAME_END.search, lines)))
    if marks := [end[1] or " " for end in ends if end[1] or end[2]]:
        return mode(marks)
    counts = {mark: sum(len(_cells(line, mark)) > 1 for line in lines) for mark in _SEPARATORS}
    mark = max(counts, key=counts.__getitem__)
    is_header = len(KNOWN_TITLES.intersection(map(title, _cells(lines[0], mark)))) > 1
    if is_header or 2 * counts[mark] > len(lines):
        return mark
    return "" if ends else " "


def _cells(line: str, separator: str) -> list[str]:
    if separator in " ":
        return _WORD.findall(line) if separator else [line]
    return _trimmed(next(_csv_reader([line], separator)))


def _csv_reader(lines: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(2**31 - 1)  # run-length masks are long
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not (cells[-1].isalnum() or clean(cells[-1])):
        cells.pop()
    return cells


def _name_and_rest(line: str) -> list[str]:
    """The image's name, which may hold spaces, and the rest of the line as one cell."""
    line = line.strip(PADDING)
    cells = line.split(None, 1)
    if not cells or has_suffix(cells[0]):  # the usual line needs no pattern
        return cells
    found = _NAME_AND_REST.fullmatch(line)
    return list(filter(None, found.groups())) if found else cells


def _spaced(path_column: int, words: bool, line: str) -> list[str]:
    *before, rest = line.split(None, path_column) or [""]
    name, *after = _name_and_rest(rest) or [""]
    return [*before, name, *(_WORD.findall("".join(after)) if words else after)]


def _are_columns(lines: list[str], above: list[Row]) -> bool:
    """Whether the words after each name are columns, rather than a class such as `red fox`."""
    rows = [_spaced(0, True, line)[1:] for line in lines]
    if len(rows[0]) < 2:
        return False
    is_regular = len(set(map(len, rows))) == 1
    has_header = bool(above) and len(above[-1][1]) == len(rows[0]) + 1
    has_splits = any(all(map(split_name, column)) for column in zip(*rows))
    is_aligned = all("  " in _name_and_rest(line)[-1] for line in lines[:20] if line.strip(PADDING))
    is_table = is_regular and (has_header or has_splits or is_aligned)
    return is_table or all(map(_NUMBER.fullmatch, rows[0]))


def _header(above: list[Row], width: int, spaced: bool, last: bool) -> tuple[int, list[str] | None]:
    """The line that fits the columns and has the most known titles. `last` breaks a tie."""
    found = []
    for number, cells in reversed(above) if last else above:
        if spaced and len(cells) == width - 1 > 1 and title(cells[0]) not in PATH_TITLES:
            cells = ["path", *cells]  # CelebA's header names only the attributes
        score = len(cells) >= max(width, 2), len(KNOWN_TITLES.intersection(map(title, cells)))
        if any(score) and (len(cells) == width or (len(cells) > 1 and not spaced)):
            found.append((score, number, [" ".join(clean(cell).split()) for cell in cells]))
    return max(found, key=lambda each: each[0])[1:] if found else (0, None)


def _looks_like_data(cells: list[str], path_column: int | None) -> bool:
    """Whether a line above the data is a row with a mistyped name, and no title."""
    name, *rest = map(clean, cells)
    has_labels = rest[0].isdecimal() if len(rest) == 1 else {*rest} <= {"1", "0", "-1"}
    if rest and has_labels and title(name) not in KNOWN_TITLES:
        return True
    return path_column is not None and bool(re.search(r"\.\w{2,4}$", clean(cells[path_column])))


def _rows(
    name: str,
    lines: Callable[[], Iterator[str]],
    first: int,
    separator: str,
    split: Callable[[str], list[str]],
) -> Iterator[Row]:
    # Titles are skipped as lines, so that a stray quote in one cannot swallow the data.
    rest = itertools.islice(lines(), first - 1, None)
    if separator in " ":
        yield from (row for row in enumerate(map(split, rest), first) if _trimmed(row[1]))
        return
    reader, number = _csv_reader(itertools.chain(rest, [_END_OF_FILE]), separator), first
    for cells in reader:
        end = first + reader.line_num
        if end > number + 1:  # a quoted cell of several lines
            inner = cells[-1].split("\n")[1:]
            if cells[-1].endswith(_END_OF_FILE) or any(map(_NAME_END.search, inner)):
                raise SelfsupError(f"{name}, line {number}: a quote is opened and not closed.")
        if len(cells) == 1 and separator == "\t":
            cells = _name_and_rest(cells[0])  # tabs and spaces look alike in an editor
        if _trimmed(cells):
            yield number, cells
        number = end


def _json_lines(name: str, lines: Callable[[], Iterator[str]]) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines(), 1):
            try:
                yield from [(number, {**json.loads(line)})] if line.strip(PADDING) else []
            except (ValueError, TypeError, RecursionError):
                raise SelfsupError(f"{name}, line {number}: expected one JSON object.") from None

    def rows() -> Iterator[Row]:
        return ((number, [as_cell(own.get(key)) for key in keys]) for number, own in records())

    items = [item for _, own in itertools.islice(records(), _SAMPLE) for item in own.items()]
    nested = dict.fromkeys(key for key, value in items if _is_nested(value))
    keys = list(dict.fromkeys(key for key, _ in items if key not in nested))
    notes = [f"Nested columns of {name} are not used: {', '.join(nested)}."] if nested else []
    return Table(name, keys, rows, notes)


def _is_nested(value: Any) -> bool:
    return any(isinstance(v, dict | list) for v in (value if isinstance(value, list) else [value]))
