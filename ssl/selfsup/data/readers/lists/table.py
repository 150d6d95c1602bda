"""A list or table as rows of cells, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from selfsup.data.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, split_name
from selfsup.data.readers.lists.cells import PADDING, QUOTES, clean, flag, title
from selfsup.data.readers.lists.titles import LABEL_TITLES, PATH_TITLES
from selfsup.data.readers.texts import Texts
from selfsup.errors import SelfsupError

Row = tuple[int, list[str]]  # a line's number, and its cells

SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_DELIMITERS = "\t,;|"
_SAMPLE = 200
_LONGEST_LINE = 2**22
_ENDING = rf"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
# A file's name, and whatever separates it from the next cell.
_NAME_END = re.compile(rf"{_ENDING}[\"'”’]?(?:[^\S\t]*([{_DELIMITERS}])|(\s+)\S|\s*$)")
_NAME_AND_REST = re.compile(rf"(.*?{_ENDING})(?:\s+(.*))?")
_WORDS = re.compile(r"\"([^\"]*)\"|'([^']*)'|“([^”]*)”|(\S+)")
_RULE = re.compile(r"[\s|:=_-]*|sep=.?")


class NoList(SelfsupError):
    """A file that names no image which can be found."""


@dataclass
class Table:
    """`rows` gives the rows below the header, each time that it is called.

    Attributes:
        declared: Names that the file itself lists as classes, which count as they are written.
    """

    name: str
    header: list[str] | None
    rows: Callable[[], Iterator[Row]]
    notes: list[str] = field(default_factory=list)
    spaced: bool = False
    declared: frozenset[str] = frozenset()

    @cached_property
    def sample(self) -> list[Row]:
        return list(itertools.islice(self.rows(), _SAMPLE))

    @cached_property
    def width(self) -> int:
        widths = [len(cells) for _, cells in self.sample]
        return len(self.header) if self.header else max(widths, key=widths.count)

    @cached_property
    def titles(self) -> list[str]:
        return list(map(title, self.header or [""] * self.width))

    def column(self, at: int) -> list[str]:
        """The first cells of a column."""
        return [clean(cells[at]) if at < len(cells) else "" for _, cells in self.sample]

    def key(self, at: int) -> str | int:
        """What `data.columns` calls a column."""
        return (self.header[at] if self.header else "") or at

    def mistake(self, line: int, text: str) -> SelfsupError:
        return SelfsupError(f"{self.name}, line {line}: {text}")


def has_ending(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def not_an_image(cell: str) -> str:
    what = f"{clean(cell)[:60]!r} is not an image file" if clean(cell) else "it names no image"
    return f"{what}. Correct the line, or start it with '# '."


def open_table(
    path: str, texts: Texts, exists: Callable[[str], bool], name: str = "", words: bool = False
) -> Table:
    """Work out a file's form from its first lines.

    Args:
        exists: Whether a cell names an image, for what the text alone cannot settle.
        words: In a list with spaces, each word after the name is a column.
    """
    name = name or path
    lines = partial(_lines, path, name, texts)
    filled = (row for row in enumerate(lines(), 1) if row[1].strip(PADDING + _DELIMITERS))
    sample = list(itertools.islice(filled, _SAMPLE + 100))
    if not sample:
        raise NoList(f"{name} is empty. A list has one image a line: `path` or `path label`.")
    if name.lower().endswith(".jsonl"):
        return _json_lines(name, lines, sample)
    delimiter, first = _by_endings(sample, exists) or _by_ids(name, sample, exists)
    above = [(n, _cells(line, delimiter or " ")) for n, line in sample if n < first]
    above = [row for row in above if not _RULE.fullmatch("".join(row[1]))]
    data = [line.strip(PADDING) for number, line in sample if number >= first]
    split: Callable[[str], list[str]] = _name_and_rest if delimiter else lambda line: [line]
    if delimiter == " " and not exists(split(data[0])[0]):
        split = _name_and_rest if len(_words(data[0])) < 2 else _words
    if delimiter == " " and split is not _words and (words or _are_columns(data, above)):
        split = _name_and_words
    table = Table(name, None, partial(_rows, name, lines, first, delimiter, split))
    table.spaced = delimiter == " "
    table.header = _header(table, above)
    return table


def _lines(path: str, name: str, texts: Texts) -> Iterator[str]:
    """Every line, with comments blanked so that numbering holds."""
    with texts.open(path) as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise NoList(f"{name}, line {number} is too long. A list has one image a line.")
            if number == 1:
                line = line.removeprefix("\ufeff") or "\n"
            # `#1.jpg` is a file, `# 1.jpg` is one commented out.
            if line[0] == "#":
                yield "\n" if line[1:2] in " \t#" or not _NAME_END.search(line) else line
            else:
                yield "\n" if line[:3] == "```" else line


def _by_endings(
    sample: list[tuple[int, str]], exists: Callable[[str], bool]
) -> tuple[str, int] | None:
    """The separator, or '' for one name a line, and the first line that names an image."""
    named = [(number, line, end) for number, line in sample if (end := _NAME_END.search(line))]
    if not named:
        return None
    first, line, _ = named[0]
    if after := [end[1] or " " for _, _, end in named if end[1] or end[2]]:
        return max(after, key=after.count), first
    # The name ends each line. What precedes it is other cells, or part of the name.
    if any(exists(clean(text)) for _, text, _ in named[:20]):
        return "", first
    return next((mark for mark in _DELIMITERS + " " if mark in line.strip()), ""), first


def _by_ids(
    name: str, sample: list[tuple[int, str]], exists: Callable[[str], bool]
) -> tuple[str, int]:
    for number, line in sample[:20]:
        forms = {"": [line], **{mark: _cells(line, mark) for mark in _DELIMITERS if mark in line}}
        for delimiter, cells in {**forms, " ": _words(line)[:1]}.items():
            if any(exists(clean(cell)) for cell in cells):
                # The first rows below a header may lack their images.
                above = ((n, _cells(text, delimiter or " ")) for n, text in sample if n < number)
                titled = [n for n, own in above if len(own) == len(cells) > 1 and _is_titled(own)]
                return delimiter, titled[-1] + 1 if titled else number
    number, line = sample[0]
    raise NoList(f"{name}, line {number}: neither {line.strip()[:60]!r} nor the lines below it")


def _words(text: str) -> list[str]:
    return ["".join(groups) for groups in _WORDS.findall(text)]


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return _words(line)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def _name_and_rest(line: str) -> list[str]:
    """The name, which may hold spaces, and the rest as one cell."""
    line = line.strip(PADDING)
    if closing := QUOTES.get(line[:1]):
        end = line.find(closing, 1)
        if end > 0 and not line[end + 1 : end + 2].strip():
            return [line[1:end], line[end + 1 :]]
    cells = line.split(None, 1)
    if cells and has_ending(cells[0]):  # the usual line, without a pattern
        return cells
    found = _NAME_AND_REST.fullmatch(line)
    return cells if found is None else list(filter(None, found.groups()))


def _name_and_words(line: str) -> list[str]:
    name, *rest = _name_and_rest(line) or [""]
    return [name, *_words("".join(rest))]


def _are_columns(lines: list[str], above: list[Row]) -> bool:
    """Whether the words after each name are columns, rather than a class such as `red fox`."""
    rows = [_name_and_words(line)[1:] for line in lines]
    if len(rows[0]) > 1 and all(re.fullmatch(r"[+−-]?[\d.,]+", word) for word in rows[0]):
        return True
    if len(rows[0]) < 2 or len(set(map(len, rows))) > 1:
        return False
    is_titled = bool(above) and len(above[-1][1]) == len(rows[0]) + 1
    return is_titled or any(all(map(split_name, words)) for words in zip(*rows))


def _rows(
    name: str,
    lines: Callable[[], Iterator[str]],
    first: int,
    delimiter: str,
    split: Callable[[str], list[str]],
) -> Iterator[Row]:
    # Titles are passed over as lines, so that a stray quote in one cannot swallow the data.
    rest = itertools.islice(lines(), first - 1, None)
    is_csv = delimiter.strip(" ")
    rows = (
        _delimited(name, rest, first, delimiter) if is_csv else enumerate(map(split, rest), first)
    )
    for number, cells in rows:
        while cells and not (cells[-1].isalnum() or clean(cells[-1])):
            cells.pop()
        if cells:
            yield number, cells


def _delimited(name: str, lines: Iterator[str], first: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))  # run-length masks are long
    number = first
    try:
        for cells in reader:
            end = first + reader.line_num
            if end > number + 1 and any(map(_NAME_END.search, cells[-1].split("\n")[1:])):
                raise csv.Error
            if len(cells) == 1 and delimiter == "\t":
                cells = _name_and_rest(cells[0])  # tabs and spaces look alike in an editor
            yield number, cells
            number = end
    except csv.Error:
        raise SelfsupError(f"{name}, line {number}: a quote is opened and not closed.") from None


def _header(table: Table, above: list[Row]) -> list[str] | None:
    """The header's cells. Other lines above the data are titles, unless they look like data."""
    if not table.sample:
        raise NoList(f"{table.name} has no rows.")
    first = table.sample[0][1]
    at = next((c for c, cell in enumerate(first) if has_ending(clean(cell))), 0)
    header = None
    for number, cells in reversed(above):
        while cells and not clean(cells[-1]):
            cells.pop()
        if len(cells) == len(first) and (
            re.search(r"\.\w{2,4}$", clean(cells[at]))
            or (len(cells) == 2 and clean(cells[1]).isdecimal())
        ):
            raise table.mistake(number, not_an_image(cells[at]))
        if table.spaced and len(cells) == len(first) - 1 > 1 and title(cells[0]) not in PATH_TITLES:
            cells = ["path", *cells]  # CelebA's header names only the attributes
        fits = len(cells) == len(first) or not table.spaced
        if header is None and fits and _is_header(cells, len(first), at):
            header = [" ".join(clean(cell).split()) for cell in cells]
        else:
            text = " ".join(cells)[:50]
            table.notes.insert(0, f"Took line {number} of {table.name} for a title: {text}")
    return header


def _is_titled(cells: list[str]) -> bool:
    return not {*PATH_TITLES, *LABEL_TITLES}.isdisjoint(map(title, cells))


def _is_header(cells: list[str], width: int, path_column: int) -> bool:
    titles = list(map(title, cells))
    if _is_titled(cells):
        return len(cells) >= min(width, 2)
    others = [own for column, own in enumerate(titles) if column != path_column and own]
    return len(cells) >= width > 1 and any(flag(own) is None for own in others)


def as_cell(value: Any) -> str:
    """A value of a typed table, as a CSV file would have it."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _json_lines(
    name: str, lines: Callable[[], Iterator[str]], sample: list[tuple[int, str]]
) -> Table:
    def record(number: int, line: str) -> dict[str, Any]:
        try:
            return {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise SelfsupError(f"{name}, line {number}: expected one JSON object.") from None

    def rows() -> Iterator[Row]:
        for number, line in enumerate(lines(), 1):
            if line.strip(PADDING):
                yield number, list(map(as_cell, map(record(number, line).get, keys)))

    items = [item for row in sample for item in record(*row).items()]
    nested = dict.fromkeys(key for key, value in items if _is_nested(value))
    keys = list(dict.fromkeys(key for key, _ in items if key not in nested))
    notes = [f"Nested columns of {name} are not used: {', '.join(nested)}."] if nested else []
    return Table(name, keys, rows, notes)


def _is_nested(value: Any) -> bool:
    return any(isinstance(v, dict | list) for v in (value if isinstance(value, list) else [value]))
