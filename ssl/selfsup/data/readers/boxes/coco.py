"""COCO JSON, in the official layout and as Roboflow, CVAT and Label Studio export it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from selfsup.data.names import IMAGE_SUFFIXES, split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.files import MOST_TRIED, Recognised, shown_size, start_of
from selfsup.data.readers.boxes.label_studio import unread_export
from selfsup.data.readers.texts import Texts
from selfsup.data.targets import shapes as masks
from selfsup.data.targets.boxes import Box, Boxes, LabelledImage, class_name
from selfsup.errors import SelfsupError

_KEYS = ('"images"', '"annotations"', '"categories"', '"file_name"', '"category_id"', '"image_id"')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def find(path: Path, texts: Texts) -> Recognised | None:
    groups = {"all": [path]} if path.suffix.lower() == ".json" and path.is_file() else {}
    for file in _files(path, texts):
        groups.setdefault(split_word(file.stem) or "all", []).append(file)
    for split, folders in files.split_folders(path).items():
        if split not in groups and (found := [f for own in folders for f in _files(own, texts)]):
            groups[split] = found
    unused = groups.pop("all", []) if "train" in groups else []
    notes = [f"{file} is not used, because its name says no split." for file in unused]

    def read(split: str) -> Boxes:
        boxes = _read(groups[split], texts)
        if path.is_file() or split not in ("train", "all"):
            return boxes
        others = [file for name, own in groups.items() if name != split for file in own]
        return replace(boxes, unlabelled=_unlisted(boxes, others + unused, texts))

    return Recognised("coco", groups, read, notes) if groups else None


def _unlisted(boxes: Boxes, others: list[Path], texts: Texts) -> tuple[str, ...]:
    """The images beside those of `boxes` that neither it nor one of the `others` lists."""
    listed = set(boxes.paths)
    homes = sorted({Path(path).parent for path in listed})
    beside = (str(path) for home in homes for path in files.files_in(home, *IMAGE_SUFFIXES))
    left = [path for path in beside if path not in listed]
    taken = {path for file in others if left for path in _read([file], texts).paths}
    return tuple(path for path in left if path not in taken)


def _is_coco(path: Path) -> bool:
    if not (start := start_of(path)).strip():  # an export or a download that failed
        return bool(re.search("coco|^instances_|^annotations?$", path.stem))
    # A list would be a detector's results.
    return not start.lstrip().startswith("[") and sum(key in start for key in _KEYS) >= 2


def _files(folder: Path, texts: Texts) -> list[Path]:
    found: list[Path] = []
    for place in filter(None, (folder, files.subfolder(folder, "annotations"))):
        named = [p for p in files.files_in(place, ".json") if not p.name.startswith(_OTHER_TASKS)]
        found += filter(_is_coco, named[:MOST_TRIED])
    return [file for file in found if not _labels_whole_images(texts.text(file))]


def _labels_whole_images(text: str) -> bool:
    """iNaturalist and camera-trap sets use COCO's form with a class for each image, and no box."""
    return not re.search('"bbox"|"segmentation"', text) and text.count('"category_id"') > 2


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


def _image_folders(file: Path) -> list[Path]:
    """Where a `file_name` starts from. The folders of the file's own split come first."""
    home = file.parent
    roots = [home.parent, home] if home.name.lower() == "annotations" else [home]
    shared = []
    for root in roots:
        inner = (files.subfolder(root, name) for name in ("images", "JPEGImages", "data"))
        shared += [root, *filter(None, inner)]
    own = []
    for folder in shared:
        own.append(folder / file.stem.removeprefix("instances_"))
        own += files.split_folders(folder).get(split_word(file.stem) or "", [])
    folders = [place for folder in own for place in (folder, folder / "images")] + shared
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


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


def _read(candidates: list[Path], texts: Texts) -> Boxes:
    path, *rivals = candidates
    if rivals:
        raise SelfsupError(
            f"Several COCO files could be meant: {', '.join(map(str, candidates))}. Name the file "
            "itself with --data, and the validation file with --val-data."
        )
    content = texts.json(path)
    if not isinstance(content, dict):
        other = f"{path} is not a COCO annotation file: it holds no 'images'."
        raise SelfsupError(unread_export(path.parent, [path.name]) or other)
    if content.get("annotations") is None:
        content["annotations"] = []  # test sets come without
    categories = _categories(path, content)
    labels: dict[int | str, int] = {number: index for index, number in enumerate(categories)}
    homes = _image_folders(path)

    def parse_image(record: dict[str, Any]) -> tuple[int | str, str, tuple[int, int]]:
        name = str(record.get("file_name") or record.get("coco_url") or record["id"])
        # Label Studio writes URLs. A missing image is kept: saved predictions need no pixels.
        found = files.locate(name, homes) or files.locate(unquote(name), homes)
        file = str(found or homes[0] / name)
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
