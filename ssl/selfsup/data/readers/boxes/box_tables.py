"""A CSV file with a row for each box."""

from __future__ import annotations

import contextlib
import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from selfsup.data.names import group_number, is_image_folder, split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.collected import Collected
from selfsup.data.readers.boxes.files import Recognised
from selfsup.data.readers.lists.cells import BadCell, class_name, clean, is_missing, plain
from selfsup.data.readers.lists.columns import find_columns, find_path
from selfsup.data.readers.lists.labels import check_spelling
from selfsup.data.readers.lists.places import Places
from selfsup.data.readers.lists.stated import Stated, fits, line_to_paste, positions
from selfsup.data.readers.lists.table import NoList, Table, has_suffix, not_an_image, read_table
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box
from selfsup.errors import SelfsupError

_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "left top right bottom")
_SIZES = ("bboxx bboxy bboxwidth bboxheight", "left top width height", "xmin ymin width height")
# These also describe where a tile was cut out, so they need more evidence.
_MAYBE_SIZES = ("x y width height", "x y w h", "bbox")
_RETINANET = re.compile(r"[^,]+\.\w{3,4}(,[\d.]+){4},[^,\d]+")  # path,x1,y1,x2,y2,class
_TRIED = 20


class _Found(NamedTuple):
    split: str | None
    table: Table
    places: Places
    stated: Stated


def _box_columns(table: Table, places: Places, stated: Stated) -> Stated:
    """The roles of `data.columns` that the header, or keras-retinanet's lack of one, implies."""
    if not table.header:
        first = next((cells for _, cells in table.sample if len(cells) > 1), [])
        is_retinanet = _RETINANET.fullmatch(",".join(first))
        return {"box": [1, 2, 3, 4], "label": 5} if is_retinanet else {}
    forms = (*_CORNERS, *_SIZES, *_MAYBE_SIZES)
    form = next((form for form in forms if {*form.split()} <= {*table.titles}), "")
    if form in _MAYBE_SIZES and not re.search("box|annot", Path(table.name).stem, re.I):
        names = table.column(find_path(table, stated, places))
        form = "" if len(set(names)) == len(names) else form
    return {"box": form.split()}


def _open(path: Path, split: str | None, texts: Texts, stated: Stated) -> _Found | None:
    """None if the file is no table of boxes. The reader of lists then says what it is."""
    if "box" in stated and not stated["box"]:
        return None
    try:
        table = read_table(path, own := Texts(texts.limit_mb, texts.encoding))
    except SelfsupError as error:
        if re.search("box|^_annotations$", path.stem, re.I) and not isinstance(error, NoList):
            raise
        return None
    places = Places(str(path), None, own, urls=False)
    stated = stated if fits(table, stated) else {}
    stated = {**_box_columns(table, places, stated), **stated}
    return _Found(split, table, places, stated) if stated.get("box") else None


def _is_beside_classes(found: _Found) -> bool:
    """Whether the images lie in class folders, which then remain what the set is read by."""
    column = find_path(found.table, found.stated, found.places)
    name = found.places.settle(found.table, column)(found.table.column(column)[0]) or ""
    home = Path(os.path.abspath(found.places.root), name).parent
    if home == Path(found.table.name).parent or is_image_folder(home.name) or split_word(home.name):
        return False
    siblings = [files.look_into(folder).files for folder in files.subfolders(home.parent)]
    return sum(any(map(has_suffix, names)) for names in siblings) > 1


def find(path: Path, texts: Texts, stated: Stated) -> Recognised | None:
    tables: list[_Found] = []
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        tables += filter(None, [_open(path, None, texts, stated)])
    homes = [(None, path), (None, files.subfolder(path, "annotations", "labels"))]
    in_splits = [(split, home) for split, own in files.split_folders(path).items() for home in own]
    for split, home in [*homes, *in_splits]:
        for file in files.files_in(home, ".csv", ".tsv")[:_TRIED] if home else ():
            if re.search("submission|prediction", file.stem, re.I):
                continue
            found = _open(file, split or split_word(file.stem), texts, stated)
            with contextlib.suppress(NoList):
                tables += [found] if found and not _is_beside_classes(found) else []
    return Collected("csv", partial(_collect, tables, texts)).recognised() if tables else None


def _collect(tables: list[_Found], texts: Texts, found: Collected) -> None:
    if any(own.split == "train" for own in tables):
        unused = [own.table.name for own in tables if own.split is None]
        found.notes += [f"{name} is not used, because its name says no split." for name in unused]
        tables = [own for own in tables if own.split]
    for own in tables:
        if len(rivals := [other.table.name for other in tables if other.split == own.split]) > 1:
            raise SelfsupError(
                f"Several tables of boxes could be meant: {', '.join(rivals)}. Name the file "
                "itself with --data, and the validation file with --val-data."
            )
        texts.opened |= own.places.texts.opened
        _read(own, found)


def _numbers(cells: list[str]) -> list[float] | None:
    """None: the row is of an image without objects."""
    if len(cells) == 1:
        cells = re.findall(r"[^\s,;()\[\]]+", cells[0])
    if all(map(is_missing, cells)):
        return None
    try:
        # Spreadsheets follow the system's locale and write 45,7. Before 3 digits it is ambiguous.
        texts = (re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", plain(cell)) for cell in cells)
        x, y, right, bottom = map(float, texts)
    except ValueError:
        raise BadCell(f"a box needs four numbers such as 45.7, not {cells}.") from None
    return [x, y, right, bottom]


def _read(own: _Found, found: Collected) -> None:
    table, places = own.table, own.places
    path = find_path(table, own.stated, places)
    locate, columns = places.settle(table, path), find_columns(table, own.stated, path)
    if columns.classes:
        advice = line_to_paste(label=table.key(columns.labels[0]))
        raise table.mistake(1, f"a box has one label. State its column, or None, as in: {advice}")
    box = positions(table, own.stated, "box")
    as_sizes = len(box) == 1 or bool(re.search("^w$|width$", table.titles[box[-2]]))
    sides = table.titled(("width", "height"))
    sides = sides if len(sides) == 2 and not set(sides) & set(box) else []
    rows = []
    lines: dict[str, int] = {}  # where each class is first named
    for number, cells in table.full_rows():
        try:
            if (name := locate(cells[path])) is None:
                raise BadCell(not_an_image(cells[path]))
            split = own.split if columns.split is None else columns.split_of(cells[columns.split])
            width, height = (_numbers([cells[c] for c in sides * 2]) or [0, 0])[:2]
            group = (
                None if columns.group is None else group_number(clean(cells[columns.group]) or name)
            )
            file = os.path.join(places.root, name)
            picture = found.picture(split_word(split or ""), file, (int(width), int(height)), group)
            if values := _numbers([cells[c] for c in box]):
                label = class_name(cells[columns.labels[0]]) if columns.labels else "object"
                if label is None:
                    raise BadCell("this box has no label. Add one, or remove the row.")
                lines.setdefault(label, number)
                rows.append((picture, found.label(label), values))
        except (BadCell, OverflowError) as error:
            raise table.mistake(number, str(error)) from None
    check_spelling(table, lines)
    are_shares = bool(rows) and max(max(values) for _, _, values in rows) <= 1.5
    if are_shares and as_sizes:
        raise SelfsupError(
            f"The boxes of {table.name} are shares of the image, so x and y may be centres or "
            "corners. Write xmin, ymin, xmax and ymax, or save them as YOLO labels."
        )
    for picture, index, (x, y, right, bottom) in rows:
        width, height = picture.size if are_shares else (1, 1)
        right, bottom = (x + right, y + bottom) if as_sizes else (right, bottom)
        picture.boxes.append(Box(index, (x * width, y * height, right * width, bottom * height)))
    unit = "shares of the image" if are_shares else "pixels"
    how = "left, top, width and height" if as_sizes else "corners"
    found.notes += [
        f"{table.name} is a table of boxes, read as {how} in {unit}. "
        f"For one label an image instead, state: {line_to_paste(box=None)}",
        *places.notes,
        *table.notes,
    ]
