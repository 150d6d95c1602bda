"""Files that name the classes of masks, and may give the value or colour of each."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from selfsup.data.readers import files
from selfsup.data.readers.lists.table import NoList, read_table
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import class_name
from selfsup.errors import SelfsupError

NAMES = (
    *("classes.txt", "classes.csv", "_classes.csv", "class_names.txt", "class_dict.csv"),
    *("labelmap.txt", "label_colors.txt", "id2label.json", "objectInfo150.txt"),
)
_TITLES = {
    "name": ("name", "class", "classname", "classnames", "label", "category"),
    "value": ("pixelvalue", "value", "id", "idx", "index", "classid"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
_GAP = r"\s*[\s,;:]\s*"
_RGB = _GAP.join(rf"(?P<{band}>\d+)" for band in "rgb")
_LINES = (
    rf"{_RGB}{_GAP}(?P<name>.+)",  # CamVid
    rf"(?P<name>.+?){_GAP}{_RGB}(?::.*)?",  # CVAT
    rf"(?P<value>\d+){_GAP}(?P<name>.+)",
    r"(?P<name>.+?)\s*[\t,;:]\s*(?P<value>\d+)",
)


class Entry(NamedTuple):
    name: str
    value: int
    colour: int | None = None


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
    for column in zip(*entries):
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
    lines = [line for _, line in texts.lines(path) if line.strip(",;")]
    is_csv = path.suffix.lower() == ".csv"
    if is_csv and lines and re.sub("[ _]", "", lines[0].lower()) in _TITLES["name"]:
        del lines[0]
    for pattern in _LINES:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if len(matches) == len(lines):
            return [match.groupdict() for match in matches]
    if is_csv and re.search("[,;\t]", "".join(lines)):
        raise SelfsupError(f"{path} needs the header `value,name` or `name,r,g,b`.")
    return [{"name": line} for line in lines]


def _entry(row: dict[str, str], place: int, path: Path) -> Entry:
    name = class_name(row["name"]).strip('"')
    numbers = {key: text.strip().removesuffix(".0") for key, text in row.items() if key != "name"}
    if not name or not all(text.isdecimal() and len(text) < 10 for text in numbers.values()):
        raise SelfsupError(f"{path}: each class needs a name and whole numbers, but one is {row}.")
    bands = [int(numbers[band]) for band in "rgb" if band in numbers]
    if bands and (len(bands) < 3 or max(bands) > 255):
        raise SelfsupError(f"{path}: the colour of '{name}' must be three numbers up to 255.")
    colour = int.from_bytes(bytes(bands), "big") if bands else None
    return Entry(name, int(numbers.get("value", place)), colour)
