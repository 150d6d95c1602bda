"""Files that name the classes of masks, and may give the value or colour of each."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from selfsup.data.readers import files
from selfsup.data.readers.lists.cells import title
from selfsup.data.readers.lists.table import NoList, read_table
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import class_name
from selfsup.data.targets.mask_files import colour_values
from selfsup.errors import SelfsupError

NAMES = (
    *("classes.txt", "classes.csv", "_classes.csv", "class_names.txt", "class_dict.csv"),
    *("labelmap.txt", "label_colors.txt", "id2label.json", "objectInfo150.txt"),
)
_TITLES = {
    "name": (
        *("name", "class", "classname", "classnames", "classes"),
        *("names", "labels", "label", "category"),
    ),
    "value": ("pixelvalue", "value", "id", "idx", "index", "classid"),
    "colour": ("color", "colour", "rgb", "hex", "hexcolor", "colorrgb", "colorcode"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
_MOST_TITLES = 3
_GAP = r"(?:\s*[,;:|=]\s*|[.)]\s+|\s+(?:[-–]>?\s+)?)"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|[(\[]?\d+{_GAP}\d+{_GAP}\d+[)\]]?)"
_SPACED = rf"(?P<name>.+?){_GAP}(?P<value>\d+)"
_LINES = (
    rf"(?P<name>[^:]+):{_COLOUR}:[^:]*:[^:]*",  # CVAT in full, whose names may be numbers
    rf"{_COLOUR}{_GAP}(?P<name>.+)",  # CamVid
    rf"(?P<value>\d+){_GAP}(?P<name>.+?){_GAP}{_COLOUR}",
    rf"(?P<name>.+?){_GAP}{_COLOUR}(?::.*)?",  # CVAT
    rf"(?P<value>\d+){_GAP}(?P<name>.+)",
    r"(?P<name>.+?)\s*[\t,;:|=]\s*(?P<value>\d+)",
    _SPACED,
)
_HAS_NUMBER = re.compile(r"^\d+[\s,;:|=]|[,;:|=\t]\s*\d|#[0-9a-fA-F]{6}")


class Entry(NamedTuple):
    name: str
    value: int
    colour: float | None = None
    is_counted: bool = False  # its value is only its place in the file


def find_class_file(homes: Iterable[Path]) -> Path | None:
    for home in homes:
        present = {name.lower(): home / name for name in files.look_into(home).files}
        if found := [present[name.lower()] for name in NAMES if name.lower() in present]:
            return found[0]
    return None


def read_classes(path: Path, texts: Texts) -> list[Entry]:
    """The classes in the file's order. One with no stated value has its place, from 0."""
    if path.suffix.lower() == ".json":
        names = texts.json(path)
        if not isinstance(names, dict) or None in names.values():
            raise SelfsupError(f"{path} must look like {json.dumps({0: 'background', 1: 'road'})}.")
        rows = [{"value": value, "name": str(name)} for value, name in names.items()]
    else:
        rows = _with_header(path, texts) or _without_header(path, texts)
    rows = [row for row in rows if row["name"] != "__ignore__"]  # labelme's line for -1
    entries = [_entry(row, place, path) for place, row in enumerate(rows)]
    if not entries:
        raise SelfsupError(f"{path} names no class. Write one name a line, or delete the file.")
    if entries[-1].name.lower() == "total" and len(rows[-1]) > 1:
        raise SelfsupError(f"{path} ends with a row of totals, which is no class. Delete it.")
    if "value" in rows[0] and len({entry.colour for entry in entries}) < len(entries):
        entries = [entry._replace(colour=None) for entry in entries]  # they are only for display
    for column in list(zip(*entries))[:3]:
        if twice := [v for v in column if v is not None and column.count(v) > 1]:
            raise SelfsupError(f"{path} has {twice[0]!r} twice. Each class needs its own.")
    return entries


def _with_header(path: Path, texts: Texts) -> list[dict[str, str]]:
    """The rows under a header that has a column of names, and one of values or colours."""
    try:
        table = read_table(path, texts)
    except NoList:
        return []
    found = {role: table.titled(titles) for role, titles in _TITLES.items()}
    columns = {role: own[0] for role, own in found.items() if own}
    if "name" not in columns or len(columns) < 2:
        return []
    return [{role: cells[c] for role, c in columns.items()} for _, cells in table.full_rows()]


def _without_header(path: Path, texts: Texts) -> list[dict[str, str]]:
    """Each line has the same form, but for titles at the top."""
    lines = [line.strip(",;\t") for _, line in texts.lines(path) if line.strip(",;\t")]
    for pattern, start in itertools.product(_LINES, range(min(_MOST_TITLES, len(lines) // 2) + 1)):
        rows = [
            match.groupdict() for line in lines[start:] if (match := re.fullmatch(pattern, line))
        ]
        # `background` above `1 euro` and `2 euro` is no title.
        is_whole = not start or any(row.get("value", "0") == "0" for row in rows)
        if pattern == _SPACED:  # `grade 0` and `grade 1` are names, as is a lone `type 2`
            names, values = ({row[key] for row in rows} for key in ("name", "value"))
            is_whole = len(names) == len(rows) > 1 and "0" in values
        if rows and len(rows) == len(lines) - start and is_whole:
            return rows
    if path.suffix.lower() == ".csv" and re.search("[,;\t]", "".join(lines)):
        raise SelfsupError(f"{path} needs the header `value,name` or `name,r,g,b`.")
    if len(lines) == 1 and re.search("[,;|\t]", lines[0]):
        raise SelfsupError(f"{path} has several names in one line. Write one name a line.")
    if sum(bool(_HAS_NUMBER.search(line)) for line in lines) > max(len(lines) / 2, 1):
        raise SelfsupError(
            f"The lines of {path} differ in form. Give each a name, a value and a name, or a name "
            "and three whole numbers."
        )
    top = [title(line) for line in lines[: _MOST_TITLES + 1]]
    start = max((n + 1 for n, own in enumerate(top) if own in _TITLES["name"]), default=0)
    return [{"name": line} for line in lines[start:]]


def _bands(colour: str) -> list[str]:
    """The numbers in `#ff0000` or `(255, 0, 0)`. A word such as `red` has none."""
    if digits := re.fullmatch("#?([0-9a-fA-F]{6})", colour):
        return list(map(str, bytes.fromhex(digits[1])))
    numbers = re.findall(r"[\d.]+", colour)
    return numbers if len(numbers) > 2 and all(map(str.isdecimal, numbers)) else []


def _entry(row: dict[str, str], place: int, path: Path) -> Entry:
    name = class_name(row["name"]).strip('"')
    numbers = {key: text.strip().removesuffix(".0") for key, text in row.items() if key != "name"}
    if colour_text := numbers.pop("colour", ""):
        numbers = dict(zip("rgb", _bands(colour_text))) | numbers
    if not name or not all(text.isdecimal() and len(text) < 10 for text in numbers.values()):
        raise SelfsupError(f"{path}: each class needs a name and whole numbers, but one is {row}.")
    bands = [int(numbers[band]) for band in "rgb" if band in numbers]
    if bands and (len(bands) < 3 or max(bands) > 255):
        raise SelfsupError(f"{path}: the colour of '{name}' must be three numbers up to 255.")
    colour = colour_values(np.array([bands])).item() if bands else None
    return Entry(name, int(numbers.get("value", place)), colour, is_counted=not numbers)
