"""YOLO sets, as Ultralytics, Roboflow, CVAT, Label Studio, labelImg and Darknet lay them out."""

from __future__ import annotations

import re
from itertools import islice
from pathlib import Path
from typing import Any

from selfsup.data.names import IMAGE_SUFFIXES, is_image_name, split_word
from selfsup.data.pixels.raster import BANDS
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import MOST_TRIED, PREDICTIONS, Recognised, start_of
from selfsup.data.readers.boxes.yolo_labels import YoloSet, label_folder
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import class_name
from selfsup.errors import SelfsupError

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LABEL_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.,\deE]+){4}")
_YAML_KEYS = (r"\b(names|nc)[\"']?\s*:", r"(?i)\b(train|val|valid|validation|test)[\"']?\s*:")


def find_described(path: Path, texts: Texts) -> Recognised | None:
    """A set with an Ultralytics `data.yaml`, under any name."""
    candidates = [path] if path.is_file() else files.files_in(path, ".yaml", ".yml")[:MOST_TRIED]
    usual = [file for file in candidates if file.stem in ("data", "dataset")]
    found = _descriptions(usual, texts) or _descriptions(candidates, texts)
    if len(found) > 1:
        raise SelfsupError(
            f"The set could be {' or '.join(map(str, found))}. Name the file with --data."
        )
    if not found:
        return None
    described = _from_yaml(*found.popitem(), texts)
    sources = [source for own in described.sources.values() for source in own]
    if path.is_dir() and sources and all(map(_is_class_folders, sources)):
        return None
    return described.recognised()


def _is_class_folders(source: Path) -> bool:
    """Ultralytics' classification sets often come with the same kind of YAML file."""
    if label_folder(source) != source or files.files_in(source, *IMAGE_SUFFIXES):
        return False
    return len(files.subfolders(source)) > 1 and not files.files_in(source, ".txt", deep=True)


def _descriptions(paths: list[Path], texts: Texts) -> dict[Path, dict[str, Any]]:
    """The YAML files that have class names and a path for a split, and their contents."""
    import yaml

    found = {}
    for file in (path for path in paths if path.suffix.lower() in (".yaml", ".yml")):
        if not all(re.search(key, start_of(file)) for key in _YAML_KEYS):
            continue
        try:
            # BaseLoader keeps every scalar as text, so classes named `no` or `007` stay themselves.
            content = yaml.load(texts.text(file), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
            raise SelfsupError(f"{file} is not valid YAML: {problem}") from None
        if isinstance(content, dict) and content.keys() & {"names", "nc"}:
            values = (value for key, value in content.items() if _split_of(key))
            if any(isinstance(value, str | list) for value in values):
                found[file] = content
    return found


def _split_of(word: str) -> str | None:
    return split_word(word) if word.isalpha() else None


def _from_yaml(file: Path, content: dict[str, Any], texts: Texts) -> YoloSet:
    base = str(content.get("path") or "")
    homes = [file.parent / base.replace("\\", "/"), file.parent]
    homes += [file.parent / tail for tail in files.tails(base)]
    found = YoloSet(file.parent, {}, texts, _yaml_names(file, content), "kpt_shape" in content)
    # Ultralytics stacks the pages of a TIFF file.
    found.pages = None if content.get("channels", "3") in ("1", "3") else BANDS
    for key, value in content.items():
        split = _split_of(key)
        if split is None or value in ("", "null", "~", "None", []):
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise SelfsupError(f"{file}: '{key}' must be a path or a list of paths.")
            # Roboflow writes ../train/images for a folder that lies beside the file.
            beside = None if base else files.locate(re.sub(r"^(\.\.[/\\])+", "", entry), homes)
            problem = f"{file}: '{key}' names {entry}, which does not exist."
            if place := beside or files.locate(entry, homes):
                found.sources.setdefault(split, []).append(place)
            elif split == "train" or isinstance(value, list):
                raise SelfsupError(f"{problem} Fix it.")
            elif split == "val":  # exports name a val and a test folder even when they have none
                found.notes.append(problem)
    return found


def _yaml_names(file: Path, content: dict[str, Any]) -> dict[int, str] | None:
    if (names := content.get("names")) is None:
        return None
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    valid = [(int(k), v) for k, v in pairs if str(k).isdecimal() and isinstance(v, str)]
    found = {number: class_name(name) or str(number) for number, name in sorted(valid)}
    if isinstance(names, str) or not found or len(found) != len(names):
        raise SelfsupError(f"{file}: 'names' must list the classes, or map 0, 1, ... to them.")
    return found


def find(path: Path, texts: Texts) -> Recognised | None:
    """A set known by its label files alone. They and the names must lie inside `path`."""
    if not path.is_dir() or (label_folder(path) != path and label_folder(path).is_dir()):
        return None
    sources = _sources(path)
    folders = [
        folder
        for own in sources.values()
        for source in own
        for folder in ([source] if source.is_dir() else _listed_folders(source))
    ]
    if not any(map(_has_labels, folders)):
        return None
    homes = (path, *folders, *map(label_folder, folders), label_folder(path / "images"))
    names = None
    if file := next(filter(Path.is_file, (home / n for home in homes for n in _NAME_FILES)), None):
        names = dict(enumerate(filter(None, map(class_name, texts.text(file).splitlines()))))
    elif _split_of(re.sub(r"^obj_|_data$|\d+$", "", path.name.lower())):
        raise SelfsupError(
            f"{path} is one split of a YOLO set, and does not name its classes. Give the set's "
            "folder or its YAML file, with --split where it applies, or add a classes.txt."
        )
    return YoloSet(path, sources, texts, names).recognised()


def _has_labels(folder: Path) -> bool:
    """Whether an image of `folder` has a text file with a line of YOLO's."""
    for home in dict.fromkeys((label_folder(folder), folder)):
        if labels := files.files_in(home, ".txt", deep=home != folder):
            stems = files.by_stem(files.files_in(folder, *IMAGE_SUFFIXES, deep=home != folder))
            paired = islice((label for label in labels if label.stem in stems), 200)
            if any(_LABEL_LINE.match(start_of(label)) for label in paired):
                return True
    return False


def _listed_folders(listing: Path) -> list[Path]:
    """Where the first images of a list lie. Nothing if it is not a plain list of images."""
    names = filter(is_image_name, map(str.strip, start_of(listing).splitlines()[:20]))
    found = (files.locate(name, [listing.parent, listing.parent / "images"]) for name in names)
    return list(dict.fromkeys(image.parent for image in found if image))


def _split_folders(home: Path) -> dict[str, list[Path]]:
    """The image folders of each split. The output of `selfsup predict` is none, by any name."""
    found: dict[str, list[Path]] = {}
    for split, folders in files.split_folders(home).items():
        for folder in folders:
            images = files.subfolder(folder, "images") or folder
            if not (folder / PREDICTIONS).is_file() or _has_labels(images):
                found.setdefault(split, []).append(images)
    return found


def _sources(root: Path) -> dict[str, list[Path]]:
    """The folders or list files of each split."""
    images = files.subfolder(root, "images") or root
    folders = _split_folders(images) or _split_folders(root)
    lists = {  # Darknet's, or those of Ultralytics' autosplit
        split: [file]
        for file in files.files_in(root, ".txt")
        if (split := _split_of(file.stem.removeprefix("autosplit_"))) and _listed_folders(file)
    }
    if folders.keys() & {"train", "trainval"}:
        if lists.keys() <= folders.keys():
            return folders
        # A list for a split that has no folder takes its images out of the training folder.
        return lists | folders | {name: lists[name] for name in lists.keys() & {"train"}}
    if "train" in lists:
        return folders | lists
    if label_folder(images) != images and not _split_folders(images):
        return folders | {"all": [images]}
    if folders and _has_labels(root):
        return folders | {"all": [root]}
    return folders or {"all": [images]}
