"""VOC XML, in the VOCdevkit layout and as labelImg, Roboflow, CVAT and Label Studio export it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from selfsup.console import progress
from selfsup.data.names import IMAGE_SUFFIXES, split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import Recognised, shown_size
from selfsup.data.readers.boxes.xml_files import parse_xml
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import (
    Box,
    Boxes,
    LabelledImage,
    class_name,
    with_ids_from_names,
)
from selfsup.errors import SelfsupError

_XML_FOLDERS = ("Annotations", "labels", "xml", "xmls")
_IMAGE_FOLDERS = ("JPEGImages", "images", "PNGImages")
_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]")


@dataclass(frozen=True)
class _Part:
    """A folder of XML files, their images, and the list that picks some of them."""

    annotations: Path
    images: Path
    listing: Path | None = None
    deep: bool = False


def _holds_voc(folder: Path, deep: bool) -> bool:
    return any(
        _ROOT_TAG.search(files.peek(p)) for p in files.files_in(folder, ".xml", deep=deep)[:5]
    )


def _part(folder: Path) -> _Part | None:
    images = files.subfolder(folder, *_IMAGE_FOLDERS) or folder
    for name in _XML_FOLDERS:
        if (place := files.subfolder(folder, name)) and _holds_voc(place, deep=True):
            return _Part(place, images, deep=True)
    return next((_Part(p, images) for p in (folder, images) if _holds_voc(p, deep=False)), None)


def _splits_of(folder: Path) -> dict[str, list[_Part]]:
    part = _part(folder)
    if part is None:
        found = {
            split: list(filter(None, map(_part, folders)))
            for home in filter(None, (files.subfolder(folder, *_IMAGE_FOLDERS), folder))
            for split, folders in files.split_folders(home).items()
        }
        return {split: parts for split, parts in found.items() if parts}
    sets = files.subfolder(folder, "ImageSets")
    splits: dict[str, list[_Part]] = {}
    for listing in files.files_in(files.subfolder(sets, "Main") or sets, ".txt") if sets else []:
        word = split_word(listing.stem)
        # `cat_train.txt` and the like are the classification task's lists.
        if word and listing.stem.isalpha() and listing.stat().st_size:
            splits[word] = [replace(part, listing=listing)]
    if not splits and part.deep:
        for split, folders in files.split_folders(part.annotations).items():
            splits[split] = [
                _Part(f, files.subfolder(part.images, f.name) or part.images, deep=True)
                for f in folders
            ]
    return splits or {"all": [part]}


def find(path: Path, texts: Texts) -> Recognised | None:
    notes: tuple[str, ...] = ()
    if path.is_file():
        sets = next((p for p in path.parents[:2] if p.name.lower() == "imagesets"), None)
        part = _part(sets.parent) if sets else None
        splits = {"all": [replace(part, listing=path)]} if part else {}
    elif not (splits := _splits_of(path)):
        kit = files.subfolder(path, "VOCdevkit") or path
        folders = [f for f in files.subfolders(kit) if f.name.upper().startswith("VOC")]
        years = {folder.name: found for folder in folders if (found := _splits_of(folder))}
        if len(years) == 1:
            (splits,) = years.values()
        elif years:
            splits = _together(years)
            notes = (f"Training on the trainval lists of {' and '.join(years)} together.",)
    if not splits:
        return None
    reader = _Reader(splits)
    return Recognised("voc", {split: partial(reader.read, split, texts) for split in splits}, notes)


def _together(years: dict[str, dict[str, list[_Part]]]) -> dict[str, list[_Part]]:
    """The 07+12 protocol: every year's trainval, and the test list of the first year with one."""
    train: list[_Part] = []
    for year in years.values():
        train += (
            year.get("trainval") or year.get("all") or year.get("train", []) + year.get("val", [])
        )
    tests = [year["test"] for year in years.values() if "test" in year]
    return {"train": train, "test": tests[0]} if tests else {"train": train}


def _text(element: Element, tag: str) -> str:
    return " ".join((element.findtext(tag) or "").split())


def _number(element: Element, tag: str, where: str, default: float | None = None) -> float:
    text = _text(element, tag)
    if not text and default is not None:
        return default
    try:
        # Tools that follow the system's locale write 45,7. A comma before 3 digits is ambiguous.
        value = float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text))
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        raise SelfsupError(f"{where}: <{tag}> must be a number such as 45.7, not '{text}'.")
    return value


def _objects(root: Element, path: Path, labels: dict[str, int]) -> list[Box]:
    found = []
    # Direct children only: a person's <part>s have boxes too.
    for position, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {position}"
        name, box = class_name(_text(item, "name")), item.find("bndbox")
        if not name or box is None:
            raise SelfsupError(f"{where}: add its <{'bndbox' if name else 'name'}>.")
        x1, y1, x2, y2 = (_number(box, tag, where) for tag in ("xmin", "ymin", "xmax", "ymax"))
        flag = _text(item, "difficult").lower()
        words = {"true": 1, "yes": 1, "false": 0, "no": 0, "unspecified": 0}
        difficult = words[flag] if flag in words else _number(item, "difficult", where, 0)
        label = labels.setdefault(name, len(labels))
        found.append(Box(label, (x1, y1, x2, y2), difficult=bool(difficult)))
    return found


def _by_stem(folder: Path, suffixes: tuple[str, ...], deep: bool) -> dict[str, Path]:
    start = len(str(folder)) + 1
    return {str(p)[start : -len(p.suffix)]: p for p in files.files_in(folder, *suffixes, deep=deep)}


class _Reader:
    """Reads all splits at once, because only together do they say what the classes are."""

    def __init__(self, splits: dict[str, list[_Part]]) -> None:
        self.splits = splits
        self.labels: dict[str, int] = {}
        self.parsed: dict[Path, LabelledImage] = {}
        self.sets: dict[str, Boxes] = {}

    def read(self, split: str, texts: Texts) -> Boxes:
        if not self.sets:
            found = {
                name: [self._read_part(part, texts) for part in parts]
                for name, parts in self.splits.items()
            }
            classes = tuple(sorted(self.labels))
            order = np.array([classes.index(name) for name in self.labels], np.int64)
            for name, parts in found.items():
                images = [replace(i, labels=order[i.labels]) for part, _ in parts for i in part]
                bare = [path for _, paths in parts for path in paths]
                listed = self.splits[name][0].listing is not None
                fate = "count as having no objects" if listed else "are left out of detection"
                self.sets[name] = Boxes(
                    with_ids_from_names(images),
                    classes,
                    category_ids=tuple(range(1, len(classes) + 1)),
                    format="voc",
                    notes=(f"{len(bare)} images have no XML file and {fate}.",) * bool(bare),
                    unlabelled=() if listed else tuple(bare),
                )
        return self.sets[split]

    def _read_part(self, part: _Part, texts: Texts) -> tuple[list[LabelledImage], list[str]]:
        """The images, and the paths of those without an XML file."""
        labelled = _by_stem(part.annotations, (".xml",), part.deep)
        pictures = _by_stem(part.images, IMAGE_SUFFIXES, part.deep)
        stems = list(labelled)
        if part.listing is not None:
            stems = self._listed(part.listing, labelled.keys() | pictures.keys(), texts)
        images = []
        for stem in progress(stems, "reading annotations", len(stems)):
            if stem not in labelled:
                file = str(pictures[stem])
                images.append(LabelledImage.of(file, stem, shown_size(file), []))
                continue
            if (xml := labelled[stem]) not in self.parsed:
                self.parsed[xml] = self._read_file(xml, pictures.get(stem), part.images, texts)
            images.append(self.parsed[xml])
        if part.listing is not None:
            return images, [str(pictures[stem]) for stem in stems if stem not in labelled]
        return images, sorted(set(map(str, pictures.values())) - {image.path for image in images})

    def _listed(self, listing: Path, known: set[str], texts: Texts) -> list[str]:
        stems = []
        for number, line in texts.lines(listing):
            spellings = (line, line.rsplit(".", 1)[0], line.split()[0], line.strip('"'))
            stem = next((t for name in spellings for t in files.tails(name) if t in known), None)
            if stem is None and not line.startswith("#"):
                raise SelfsupError(
                    f"{listing}, line {number}: there is no XML file or image named '{line}'. "
                    "Add it or remove the line."
                )
            stems.append(stem)
        return list(dict.fromkeys(filter(None, stems)))

    def _read_file(
        self, xml: Path, picture: Path | None, folder: Path, texts: Texts
    ) -> LabelledImage:
        root = parse_xml(xml, texts)
        if root.tag != "annotation":
            raise SelfsupError(f"{xml} starts with <{root.tag}>, not VOC's <annotation>. Move it.")
        # The image that shares the file's stem comes first: <filename> goes stale on renaming.
        named = _text(root, "filename").replace("\\", "/").split("/")[-1] or f"{xml.stem}.jpg"
        file = str(picture or folder / named)
        width, height = (int(_number(root, f"size/{s}", str(xml), 0)) for s in ("width", "height"))
        size = (width, height) if min(width, height) > 0 else shown_size(file)
        return LabelledImage.of(file, xml.stem, size, _objects(root, xml, self.labels))
