"""YOLO sets, as Ultralytics, Roboflow, CVAT, Label Studio, labelImg and Darknet lay them out."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from selfsup.data.names import IMAGE_SUFFIXES, split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import PREDICTIONS, Recognised
from selfsup.data.readers.boxes.yolo_labels import Project, label_folder, locate, read
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import class_name
from selfsup.errors import SelfsupError

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LABEL_LINE = re.compile(rb"\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")


def find_described(path: Path, texts: Texts) -> Recognised | None:
    """A set with an Ultralytics `data.yaml`, under any name."""
    if (described := _description(path, texts)) is None:
        return None
    project = _from_yaml(*described)
    sources = [source for found in project.sources.values() for source in found]
    if path.is_dir() and sources and all(map(_is_class_folders, sources)):
        return None
    return _layout(project, texts)


def _is_class_folders(source: Path) -> bool:
    """Ultralytics' classification sets often come with the same kind of YAML file."""
    if label_folder(source) != source or files.files_in(source, *IMAGE_SUFFIXES):
        return False
    return len(files.subfolders(source)) > 1 and not files.files_in(source, ".txt", deep=True)


def _names_paths(content: dict[str, Any]) -> bool:
    """Whether a split is given as a path, unlike in the settings of some training script."""
    values = (value for key, value in content.items() if key.isalpha() and split_word(key))
    return any(isinstance(value, str | list) for value in values)


def _description(path: Path, texts: Texts) -> tuple[Path, dict[str, Any]] | None:
    candidates = [path] if path.is_file() else files.files_in(path, ".yaml", ".yml")[:50]
    for file in sorted(candidates, key=lambda p: p.stem not in ("data", "dataset")):
        if file.suffix.lower() not in (".yaml", ".yml"):
            continue
        text = files.peek(file)
        keys = (rb"\b(names|nc)[\"']?\s*:", rb"(?i)\b(train|val|valid|validation|test)[\"']?\s*:")
        content = _read_yaml(file, texts) if all(re.search(key, text) for key in keys) else None
        if content and (file == path or _names_paths(content)):
            return file, content
    return None


def find(path: Path, texts: Texts) -> Recognised | None:
    """A set known by its label files alone."""
    if not path.is_dir():
        return None
    sources = _sources(path)
    folders = [
        folder
        for found in sources.values()
        for source in found
        for folder in ([source] if source.is_dir() else _listed_folders(source))
    ]
    if not any(map(_has_labels, folders)):
        return None
    return _layout(_named(Project(path, sources, None), folders, texts), texts)


def _has_labels(folder: Path) -> bool:
    """Whether an image of `folder` has a text file with a line of YOLO's."""
    for home in dict.fromkeys((label_folder(folder), folder)):
        if labels := files.files_in(home, ".txt", deep=home != folder):
            images = files.files_in(folder, *IMAGE_SUFFIXES, deep=home != folder)
            stems = {image.stem for image in images}
            paired = islice((label for label in labels if label.stem in stems), 200)
            if any(_LABEL_LINE.match(files.peek(label, 256)) for label in paired):
                return True
    return False


def _named(project: Project, folders: list[Path], texts: Texts) -> Project:
    """With its class names. Those of a folder such as `valid/images` lie above it."""
    above = [project.root]
    while len(above) < 3 and _is_part(above[-1].name):
        above.append(above[-1].parent)
    beside = (files.subfolder(home, "labels") or home for home in above)
    for home in (project.root, *folders, *map(label_folder, folders), *above[1:], *beside):
        if file := next((home / n for n in _NAME_FILES if (home / n).is_file()), None):
            return replace(project, names=file)
        if home in above[1:] and (described := _description(home, texts)):
            keypoints = "kpt_shape" in described[1]
            return replace(project, names=_yaml_names(*described), keypoints=keypoints)
    return project


def _is_part(name: str) -> bool:
    """`images`, `obj`, `valid`, `train2017` or `obj_train_data`, but not `my_test_project`."""
    word = name.lower().removeprefix("obj_").removesuffix("_data").rstrip("0123456789")
    return word in ("images", "obj") or (word.isalpha() and split_word(word) is not None)


def _listed_folders(listing: Path) -> list[Path]:
    """Where the first images of a list lie. Nothing if it is not a plain list of images."""
    lines = files.peek(listing, 4096)[:4096].decode(errors="replace").splitlines()[:20]
    names = (line for line in lines if line.strip().lower().endswith(IMAGE_SUFFIXES))
    found = (locate(name, listing, listing.parent) for name in names)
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
    images = files.subfolder(root, "images")
    found = (_split_folders(images) if images else {}) or _split_folders(root)
    lists = {  # Darknet's, or those of Ultralytics' autosplit
        split: [file]
        for file in files.files_in(root, ".txt")
        if file.stem.removeprefix("autosplit_").isalpha() and (split := split_word(file.stem))
        if _listed_folders(file)
    }
    if found.keys() & {"train", "trainval"}:
        if lists.keys() - found.keys():  # they take their images out of the training folder
            found = lists | found | {name: lists[name] for name in lists.keys() & {"train"}}
    else:
        if "train" in lists:
            return found | lists
        if images and not _split_folders(images) and label_folder(images) != images:
            found["all"] = [images]
        elif found and _has_labels(root):
            found["all"] = [root]
    return found or {"all": [images or root]}


def _layout(project: Project, texts: Texts) -> Recognised:
    readers: dict[str, Any] = {s: partial(read, project, s, texts) for s in project.sources}
    return Recognised("yolo", readers, project.notes)


def _read_yaml(file: Path, texts: Texts) -> dict[str, Any] | None:
    import yaml

    try:
        # BaseLoader keeps every scalar as text, so classes named `no` or `007` stay themselves.
        content = yaml.load(texts.text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else file
        problem = getattr(error, "problem", None) or "unreadable characters"
        raise SelfsupError(f"{where}: not valid YAML ({problem}).") from None
    return content if isinstance(content, dict) and content.keys() & {"names", "nc"} else None


def _from_yaml(file: Path, content: dict[str, Any]) -> Project:
    base = content.get("path") if isinstance(content.get("path"), str) else ""
    homes = [file.parent / str(base).replace("\\", "/"), file.parent]
    homes += [file.parent / tail for tail in files.tails(str(base))]
    sources: dict[str, list[Path]] = {}
    notes = []
    for key, value in content.items():
        split = split_word(key) if key.isalpha() else None
        if split is None or value in ("", "null", "~", "None", []):
            continue
        found = []
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise SelfsupError(f"{file}: '{key}' must be a path or a list of paths.")
            # Roboflow writes ../train/images for a folder that lies beside the file.
            spellings = sorted(files.tails(entry), key=lambda t: t.startswith("../") and not base)
            places = (home / tail for tail in spellings for home in homes)
            if place := next((p for p in places if os.path.exists(p)), None):
                found.append(Path(os.path.abspath(place)))
            elif split == "train" or isinstance(value, list):
                raise SelfsupError(f"{file}: '{key}' names {entry}, which does not exist. Fix it.")
            elif split == "val":
                notes.append(f"{file}: '{key}' names {entry}, which does not exist.")
        if found:  # exports name a val and a test folder even when they have none
            sources[split] = found
    names = _yaml_names(file, content)
    return Project(file.parent, sources, names, "kpt_shape" in content, tuple(notes))


def _yaml_names(file: Path, content: dict[str, Any]) -> dict[int, str] | None:
    names = content.get("names")
    if names is None:
        return None
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    found = {
        int(k): class_name(v) or str(k)
        for k, v in pairs
        if str(k).isdecimal() and isinstance(v, str)
    }
    if isinstance(names, str) or not found or len(found) != len(names):
        raise SelfsupError(f"{file}: 'names' must list the classes, or map 0, 1, ... to them.")
    return dict(sorted(found.items()))
