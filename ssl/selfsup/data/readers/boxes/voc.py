"""VOC XML, in the VOCdevkit layout and as labelImg, Roboflow, CVAT and Label Studio export it."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

from selfsup.console import progress
from selfsup.data.names import split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.collected import Collected
from selfsup.data.readers.boxes.files import Recognised
from selfsup.data.readers.boxes.sidecars import Part, find_part, find_splits
from selfsup.data.readers.boxes.xml_files import parse_xml
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box, class_name
from selfsup.errors import SelfsupError

_MARKER = re.compile(r"<(\w+:)?annotation[\s>/]")
_FLAGS = {"": False, "true": True, "yes": True, "false": False, "no": False, "unspecified": False}

Splits = dict[str, list[Part]]


def find(path: Path, texts: Texts) -> Recognised | None:
    notes = []
    if path.is_file():
        lists = next((p for p in path.parents[:2] if p.name.lower() == "imagesets"), None)
        part = find_part(lists.parent, ".xml", _MARKER) if lists else None
        splits = {"all": [replace(part, listing=path)]} if part else {}
    elif not (splits := _splits_of(path)):
        kit = files.subfolder(path, "VOCdevkit") or path
        folders = [f for f in files.subfolders(kit) if f.name.upper().startswith("VOC")]
        years = {folder.name: found for folder in folders if (found := _splits_of(folder))}
        if len(years) == 1:
            (splits,) = years.values()
        elif years:
            splits = _together(list(years.values()))
            notes.append(f"Training on the trainval lists of {' and '.join(years)} together.")
    collected = Collected("voc", partial(_collect, splits, texts))
    return collected.recognised()._replace(notes=notes) if splits else None


def _splits_of(folder: Path) -> Splits:
    """By the lists in `ImageSets`, or else by folders."""
    sets, splits = files.subfolder(folder, "ImageSets"), {}
    if sets and (part := find_part(folder, ".xml", _MARKER)):
        for listing in files.files_in(files.subfolder(sets, "Main") or sets, ".txt"):
            # `cat_train.txt` and the like are the classification task's lists.
            split = split_word(listing.stem) if listing.stem.isalpha() else None
            if split and listing.stat().st_size:
                if split in splits:
                    raise SelfsupError(f"{listing} is a second {split} list. Remove one of them.")
                splits[split] = [replace(part, listing=listing)]
    return splits or find_splits(folder, ".xml", _MARKER)


def _together(years: list[Splits]) -> Splits:
    """The 07+12 protocol: every year's trainval, and the test list of the first year with one."""
    train: list[Part] = []
    for year in years:
        both = year.get("train", []) + year.get("val", [])
        train += year.get("trainval") or year.get("all") or both
    tests = [year["test"] for year in years if "test" in year]
    return {"train": train, "test": tests[0]} if tests else {"train": train}


def _collect(splits: Splits, texts: Texts, found: Collected) -> None:
    found.sort = sorted
    parse = cache(partial(_parse, texts=texts, found=found))  # trainval repeats train and val
    for split, part in ((split, part) for split, parts in splits.items() for part in parts):
        annotated = part.annotation_files(".xml")
        stems, candidates = list(annotated), found.candidates.setdefault(split, [])
        if part.listing:
            stems = files.listed_names(part.listing, {*annotated, *part.pictures}, texts)
        if split in ("train", "trainval") and part.listing:
            unlisted = part.pictures.keys() - annotated.keys()
            candidates += sorted(str(path) for stem in unlisted for path in part.pictures[stem])
        elif not part.listing:
            candidates += sorted(str(path) for own in part.pictures.values() for path in own)
        for stem in progress(stems, "reading annotations", len(stems)):
            name, size, boxes = parse(annotated[stem]) if stem in annotated else ("", (0, 0), [])
            picture = found.picture(split, part.image(stem, name), size, name=stem)
            picture.boxes += boxes
            picture.has_file = stem in annotated


def _parse(xml: Path, texts: Texts, found: Collected) -> tuple[str, tuple[int, int], list[Box]]:
    """The image's name, its size or zeros, and its objects."""
    root = parse_xml(xml, texts)
    if root.tag != "annotation":
        raise SelfsupError(f"{xml} starts with <{root.tag}>, not VOC's <annotation>. Move it.")
    boxes = []
    # Direct children only: a person's <part>s have boxes too.
    for position, item in enumerate(root.findall("object"), 1):
        where = f"{xml}, object {position}"
        name, box = class_name(_text(item, "name")), item.find("bndbox")
        if not name or box is None:
            raise SelfsupError(f"{where}: add its <{'bndbox' if name else 'name'}>.")
        x1, y1, x2, y2 = (_number(box, tag, where) for tag in ("xmin", "ymin", "xmax", "ymax"))
        flag = _text(item, "difficult").lower()
        difficult = _FLAGS[flag] if flag in _FLAGS else bool(_number(item, "difficult", where))
        boxes.append(Box(found.label(name), (x1, y1, x2, y2), difficult=difficult))
    sides = ("size/width", "size/height")
    width, height = (int(_number(root, s, str(xml))) if _text(root, s) else 0 for s in sides)
    file_name = _text(root, "filename").replace("\\", "/").split("/")[-1]
    return file_name or f"{xml.stem}.jpg", (width, height), boxes


def _text(element: Element, tag: str) -> str:
    return " ".join((element.findtext(tag) or "").split())


def _number(element: Element, tag: str, where: str) -> float:
    text = _text(element, tag)
    try:
        # Tools that follow the system's locale write 45,7. A comma before 3 digits is ambiguous.
        value = float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise SelfsupError(f"{where}: <{tag}> must be a number such as 45.7, not '{text}'.")
    return value
