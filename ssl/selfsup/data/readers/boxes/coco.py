"""COCO JSON, in the official layout and as Roboflow, CVAT and Label Studio export it."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from selfsup.data.names import split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import Recognised, shown_size
from selfsup.data.readers.texts import Texts
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.boxes import Box, Boxes, LabelledImage, class_name
from selfsup.errors import SelfsupError

_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"file_name"', b'"category_id"')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
# A folder of photographs may have a JSON sidecar for each: those are not all opened.
_MOST_CANDIDATES = 50
_SLOW_TO_PARSE = 10 * 2**20


def _looks_like_coco(path: Path) -> bool:
    sample = files.peek(path)
    # A list would be results. Damage is let through, for `read` to point at.
    return not sample.lstrip().startswith(b"[") and sum(key in sample for key in _KEYS) >= 2


def _files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for place in filter(None, (folder, files.subfolder(folder, "annotations"))):
        named = [p for p in files.files_in(place, ".json") if not p.name.startswith(_OTHER_TASKS)]
        found += filter(_looks_like_coco, named[:_MOST_CANDIDATES])
    return [file for file in found if not _labels_whole_images(file)]


def _labels_whole_images(path: Path) -> bool:
    """iNaturalist and camera-trap sets use COCO's form with a class for each image, and no box."""
    sample = files.peek(path)
    return sample.count(b'"category_id"') > 2 and not re.search(b'"bbox"|"segmentation"', sample)


def find(path: Path, texts: Texts) -> Recognised | None:
    if path.is_file():
        is_coco = path.suffix.lower() == ".json" and _looks_like_coco(path)
        return Recognised("coco", {"all": partial(read, path, texts)}) if is_coco else None
    groups: dict[str, list[Path]] = {}
    for file in _files(path):
        groups.setdefault(split_word(file.stem) or "all", []).append(file)
    for split, folders in files.split_folders(path).items():
        if split not in groups and (found := [f for folder in folders for f in _files(folder)]):
            groups[split] = found
    unused = groups.pop("all", []) if "train" in groups else []
    notes = tuple(f"{file} is not used, because its name says no split." for file in unused)
    readers: dict[str, Callable[[], Boxes]] = {
        split: partial(read, found[0], texts) if len(found) == 1 else partial(_ambiguous, found)
        for split, found in groups.items()
    }
    return Recognised("coco", readers, notes) if readers else None


def _ambiguous(found: list[Path]) -> Boxes:
    raise SelfsupError(
        f"Several COCO files could be meant: {', '.join(map(str, found))}. Name the file itself "
        "with --data, and the validation file with --val-data."
    )


def identifier(value: Any) -> int | str:
    """An id, with 7, 7.0 and "7" being the same."""
    if isinstance(value, str):
        return int(value) if value.removeprefix("-").isdecimal() else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise ValueError(f"{value!r} is not an id")


def corners(bbox: Any) -> tuple[float, float, float, float]:
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
    except (TypeError, ValueError):
        raise ValueError(f"bbox must be [x, y, width, height], not {bbox!r:.60}") from None
    return x, y, x + width, y + height


def each(path: Path, section: str, records: Any, parse: Callable[[dict], Any]) -> list[Any]:
    """`parse` of each record, with a mistake reported by its place in the file."""
    if not isinstance(records, list):
        raise SelfsupError(f"{path} needs a list under '{section}' to be a COCO file.")
    parsed = []
    for position, record in enumerate(records):
        try:
            if not isinstance(record, dict):
                raise ValueError(f"expected an object, not {str(record)[:40]}")
            parsed.append(parse(record))
        except KeyError as error:
            raise SelfsupError(f"{path}, {section}[{position}]: add the key {error}.") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise SelfsupError(f"{path}, {section}[{position}]: {error}.") from None
    return parsed


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("0", "1", "0.0", "1.0", "true", "false", "none", ""):
        raise ValueError(f"iscrowd must be 0 or 1, not {value!r}")
    return word in ("1", "1.0", "true")


class _ImageFinder:
    """Resolves `file_name`, starting with the folder that held the previous image."""

    def __init__(self, file: Path) -> None:
        home = file.parent
        roots = [home.parent, home] if home.name.lower() == "annotations" else [home]
        subset = file.stem.removeprefix("instances_")
        split = split_word(file.stem)
        specific: list[Path] = []
        general: list[Path] = []
        for root in roots:
            holders = [files.subfolder(root, name) for name in ("images", "JPEGImages", "data")]
            for holder in filter(None, [root, *holders]):
                own = [holder / subset, *files.split_folders(holder).get(split or "", [])]
                specific += [place for folder in own for place in (folder, folder / "images")]
                general.append(holder)
        self.folders = [str(f) for f in dict.fromkeys(specific + general) if f.is_dir()]

    def __call__(self, name: str) -> str:
        for tail in (*files.tails(name), *files.tails(unquote(name))):
            for position, folder in enumerate(self.folders):
                if os.path.isfile(path := os.path.join(folder, tail)):
                    self.folders.insert(0, self.folders.pop(position))
                    return os.path.normpath(path)
        return os.path.join(self.folders[0], name)  # scoring saved predictions needs no pixels


def _categories(path: Path, content: dict[str, Any]) -> dict[int, str]:
    def parse(record: dict[str, Any]) -> tuple[int, str, Any]:
        number = identifier(record["id"])
        if not isinstance(number, int):
            raise ValueError(f"a category id must be a whole number, not {number!r}")
        name = class_name(str(record.get("name") or "")) or str(number)
        return number, name, record.get("supercategory")

    found = each(path, "categories", content.get("categories"), parse)
    _refuse_repeats(path, "categories", [number for number, _, _ in found])
    # Roboflow lists the project itself as a category that is the parent of the real ones.
    parents = {class_name(str(parent)) for _, _, parent in found}
    unused = {number for number, name, parent in found if parent == "none" and name in parents}
    if unused:
        used = each(path, "annotations", content["annotations"], lambda r: r["category_id"])
        unused -= {number for number in unused if number in used or str(number) in used}
    names = {number: name for number, name, _ in found if number not in unused}
    repeats = Counter(names.values())
    return {n: name if repeats[name] == 1 else f"{name}#{n}" for n, name in sorted(names.items())}


def _refuse_repeats(path: Path, section: str, ids: list[Any]) -> None:
    for repeated, count in Counter(ids).most_common(1):
        if count > 1:
            raise SelfsupError(
                f"{path}: {count} {section} have the id {repeated!r}. Renumber them."
            )


def read(path: Path, texts: Texts) -> Boxes:
    """A large file is parsed once, although training and validation each ask for both splits."""
    status = path.stat()
    if status.st_size < _SLOW_TO_PARSE:
        return _parse(path, texts)
    version = status.st_size, status.st_mtime_ns
    found, opened = _remembered(path, texts.limit_mb, texts.encoding, version)
    texts.opened.update(opened)
    return found


@lru_cache(maxsize=2)
def _remembered(
    path: Path, limit_mb: float, encoding: str | None, version: tuple[int, int]
) -> tuple[Boxes, dict[str, str]]:
    texts = Texts(limit_mb, encoding)
    return _parse(path, texts), texts.opened


def _parse(path: Path, texts: Texts) -> Boxes:
    content = texts.json(path)
    if not isinstance(content, dict):
        raise SelfsupError(f"{path} is not a COCO annotation file: it holds no 'images'.")
    if content.get("annotations") is None:
        content["annotations"] = []  # test sets come without
    categories = _categories(path, content)
    labels: dict[int | str, int] = {number: index for index, number in enumerate(categories)}
    locate = _ImageFinder(path)

    def parse_image(record: dict[str, Any]) -> tuple[int | str, str, tuple[int, int]]:
        name = record.get("file_name") or record.get("coco_url") or record["id"]
        file = locate(str(name))
        size = int(float(record.get("width") or 0)), int(float(record.get("height") or 0))
        return identifier(record["id"]), file, size if min(size) > 0 else shown_size(file)

    images = each(path, "images", content.get("images"), parse_image)
    _refuse_repeats(path, "images", [image_id for image_id, _, _ in images])
    sizes = {image_id: size for image_id, _, size in images}
    boxes: dict[int | str, list[Box]] = {image_id: [] for image_id in sizes}

    def parse_object(record: dict[str, Any]) -> None:
        image_id, category = identifier(record["image_id"]), identifier(record["category_id"])
        if image_id not in boxes:
            raise ValueError(f"image_id {image_id!r} is not listed under 'images'")
        if category not in labels:
            raise ValueError(f"category_id {category!r} is not listed under 'categories'")
        mask = masks.parse(record.get("segmentation"), sizes[image_id])
        outline = masks.bounds(mask) if mask and not record.get("bbox") else corners(record["bbox"])
        area = None if record.get("area") in (None, "") else float(record["area"])
        if area is not None and not 0 < area < math.inf:
            area = None  # some tools write 0 for every object
        crowd = _flag(record.get("iscrowd"))
        boxes[image_id].append(Box(labels[category], outline, crowd, False, area, mask))

    each(path, "annotations", content["annotations"], parse_object)
    return Boxes(
        [LabelledImage.of(file, name, size, boxes[name]) for name, file, size in images],
        classes=tuple(categories.values()),
        category_ids=tuple(categories),
        format="coco",
    )
