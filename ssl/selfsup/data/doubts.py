"""Questions that are asked of every set after it is read, whatever its layout.

Each looks at a sample. One that fails is a problem in `check`, and stops training and scoring.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath

import numpy as np

from selfsup.console import quoted
from selfsup.data.dataset import BOXES, HELD_OUT, LABELS, Dataset, class_counts, is_lopsided
from selfsup.data.formats import flattening
from selfsup.data.images import Chain, ImageSet
from selfsup.data.leftovers import unread_annotations
from selfsup.data.names import is_image_name, without_split_words
from selfsup.data.parts import PartSet, find_stack
from selfsup.data.pixels.raster import BANDS
from selfsup.data.readers.lists.stated import line_to_paste
from selfsup.data.readers.masks.matching import MASK_FILE, MASK_FOLDER, MASK_WORD
from selfsup.data.settings import DataSettings
from selfsup.data.targets.mask_files import DRAWN, PLAIN, Stored, mask_likeness
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError, suggest

_SAMPLE = 24
_LARGEST_GAP = 0.5  # between a class's shares of two splits
_TITLE = re.compile(r"\b(class(es)?|labels?|names?|categor(y|ies))(\b|_)|:$|^#", re.I)
_STATE_A_TABLE = "List the images in a table, with any `mask` and `group` columns (docs/data.md)."


def find_doubts(dataset: Dataset, settings: DataSettings) -> list[str]:
    """What suggests that the set was misread, each with the key that settles it."""
    confirmed = [settings.confirmed] if isinstance(settings.confirmed, str) else settings.confirmed
    for name in set(confirmed) - _QUESTIONS.keys():
        raise SelfsupError(f"data.confirmed has no answer '{name}'. {suggest(name, _QUESTIONS)}")
    known, doubts = (dataset.original or dataset).doubts, []
    # Beside `--val-data`, unlabelled images are only a pool, which needs no annotations.
    is_pool = settings.val_source is not None and not dataset.is_from(settings.val_source)
    is_pool = is_pool and dataset.targets == LABELS and not dataset.classes
    for name, ask in _QUESTIONS.items():
        if name not in confirmed and not (is_pool and name == "unused"):
            key = f"{name} {dataset.targets} {settings.value_range} {settings.channels}"
            if key not in known:
                known[key] = known.get(name) or ask(dataset, settings)
            if known[key]:
                line = quoted(f"data.confirmed=[{','.join([*confirmed, name])}]")
                doubts.append(f"{known[key]} If all is as it should be: --cfg-options {line}")
    return doubts + _unstated(dataset, settings)


def refuse_doubts(dataset: Dataset, settings: DataSettings) -> None:
    if doubts := find_doubts(dataset, settings):
        raise SelfsupError("\n".join(doubts))


def _used_splits(dataset: Dataset) -> dict[str, ImageSet]:
    """The training split first. The test split of boxes is left unread where there are others."""
    names = (dataset.training_split, *(HELD_OUT[:2] if dataset.targets == BOXES else HELD_OUT))
    used = [name for name in names if name and name in dataset.splits] or list(dataset.splits)
    return {name: dataset.splits[name] for name in used if len(dataset.splits[name])}


def _unstated(dataset: Dataset, settings: DataSettings) -> list[str]:
    """What a set of boxes leaves open. Only a key of its own answers these."""
    doubts = []
    for images in _used_splits(dataset).values() if dataset.targets == BOXES else ():
        if (boxes := images.boxes).missing_share > 0.5 and not settings.missing_annotations:
            doubts.append(
                f"{boxes.missing_share:.0%} of the images of {boxes.name} have no annotation "
                "file. If they show no object, state data.missing_annotations=empty. If they "
                "are not annotated yet, state data.missing_annotations=unlabelled."
            )
        if boxes.pages != BANDS and (path := find_stack(images, boxes.pages, others=False)):
            doubts.append(
                f"{path} has several pages, and boxes are drawn on one picture. If the pages are "
                "its bands, state data.pages=bands. Otherwise save each page as a file."
            )
    return doubts[:1]


def _sampled_files(dataset: Dataset) -> list[Stored]:
    """Some of the files on disk that are trained on. A tile stands for its scene."""
    parts = list(_used_splits(dataset).values())[:1]
    if not parts or not isinstance(dataset.opened_from, str):
        return []
    images = Chain([parts[0], parts[0].unannotated()]) if dataset.targets == BOXES else parts[0]
    sample = []
    for origin, _, rows in images.origins(np.array(images.sample_indices(_SAMPLE))):
        files = origin.scenes(rows)[0] if isinstance(origin, PartSet) else origin.subset(rows)
        sample += [Stored(files, row) for row in range(len(files))]
    return [own for own in sample if os.path.isfile(own.path)]


def _masks_among_images(dataset: Dataset, settings: DataSettings) -> str | None:
    sample = _sampled_files(dataset)
    exact = [own for own in sample if not own.path.lower().endswith((".jpg", ".jpeg"))]
    ranks = {own.path: mask_likeness(own.files, own.row) for own in exact}
    masks = [path for path, rank in ranks.items() if rank == DRAWN]
    photographs = sum(ranks.get(own.path, 0) < PLAIN for own in sample)
    # A set that is all drawings is a set of drawings, unless its names say otherwise.
    is_named = any(
        MASK_FILE.search(p) or MASK_WORD.fullmatch(PurePath(p).parent.name) for p in masks
    )
    if len(masks) >= max(2, len(sample) / 8) and (is_named or photographs >= len(sample) / 4):
        return (
            f"{len(masks)} of {len(sample)} sampled images look like masks, such as {masks[0]}. "
            + _STATE_A_TABLE
        )
    return None


def _paired_images(dataset: Dataset, settings: DataSettings) -> str | None:
    """`a.png` beside `a.bmp` or `a_edges.png`. In a folder's order they are neighbours."""
    for images in list(_used_splits(dataset).values())[:1]:
        rows, pairs = images.sample_indices(_SAMPLE) if images.groups is None else [], []
        for row in rows:
            near = {images.path(n) for n in range(max(row - 2, 0), min(row + 3, len(images)))}
            own = images.path(row)
            pairs += [(own, other) for other in sorted(near - {own}) if _are_twins(own, other)][:1]
        if len(pairs) >= max(6, len(rows) / 2):
            return (
                f"Most images pair off by name, such as {' and '.join(sorted(pairs[0]))}, so one "
                f"may be a mask or a copy of the other. {_STATE_A_TABLE}"
            )
    return None


def _are_twins(*paths: str) -> bool:
    short, long = sorted((os.path.splitext(path)[0] for path in paths), key=len)
    is_marked = long.startswith(short) and re.fullmatch(r"([-_. ][^\W\d]\w*)?", long[len(short) :])
    return bool(is_marked) and all(map(is_image_name, paths))


def _unlike_splits(dataset: Dataset, settings: DataSettings) -> str | None:
    splits = {name: images.annotated() for name, images in _used_splits(dataset).items()}
    splits = {name: images for name, images in splits.items() if len(images)}
    if len(splits) < 2 or not dataset.training_split:
        return None
    (first, train), *others = splits.items()
    kinds, counts = _mask_folders(train), _counts(train)
    for name, images in others:
        if kinds and (own := _mask_folders(images)) and not own & kinds:
            return (
                f"The masks of {first} are in {min(kinds)}, and those of {name} in {min(own)}, so "
                f"they may be of different kinds. {_STATE_A_TABLE}"
            )
        for ours, theirs in zip(counts, _counts(images)) if images.classes == train.classes else ():
            shares = np.array([ours / ours.sum(), theirs / theirs.sum()])
            worst = int(np.ptp(shares, axis=0).argmax())
            if np.ptp(shares[:, worst]) > _LARGEST_GAP:
                return (
                    f"'{train.classes[worst]}' is {shares[0, worst]:.0%} of {first} and "
                    f"{shares[1, worst]:.0%} of {name}, so their classes may be numbered or drawn "
                    "differently. Compare a few annotations of each."
                )
    return None


def _mask_folders(images: ImageSet) -> set[str]:
    """The names of the folders that hold a sample of the mask files, less any split's name."""
    if not isinstance(masks := images.targets, Masks):
        return set()
    sources = masks.sources[:: len(images) // _SAMPLE + 1]
    paths = (PurePath(own.path) for own in sources if isinstance(own, Stored))
    folders = {name for path in paths for name in path.parent.parts}
    names = map(without_split_words, folders - set(PurePath(images.path(0)).parts))
    return {name.removesuffix("s") for name in names if MASK_FOLDER.search(name)}


def _counts(images: ImageSet) -> list[np.ndarray]:
    """How common each class is, if there is enough to tell. For masks, also without class 0."""
    if images.labels is not None or not images.classes:
        counts = class_counts(images)
        # A set for finding anomalies has one class in training.
        is_telling = counts.sum() >= 30 and np.count_nonzero(counts) > 1
        return [counts] if is_telling and getattr(images.labels, "ndim", 0) == 1 else []
    if not isinstance(images.targets, Masks):
        return [counts] if (counts := images.boxes.class_counts()).sum() >= 30 else []
    pixels = np.zeros(len(images.classes) + 1)
    with contextlib.suppress(SelfsupError):  # reported where the mask is used
        for mask in images.masks.sample(16):
            pixels += np.bincount(mask[::2, ::2].ravel() + 1, minlength=len(pixels))
    both = [pixels[1:], np.r_[0, pixels[2:]]]
    return [own for own, least in zip(both, (4, 12)) if own.any() and len(images) >= least]


def _false_classes(dataset: Dataset, settings: DataSettings) -> str | None:
    is_read = isinstance(dataset.opened_from, str | Mapping)  # and not handed over as an object
    for images in list(_used_splits(dataset).values())[:1] if is_read else ():
        if isinstance(images.targets, Masks) and os.path.isdir(str(dataset)):
            return _masks_by_folder(images.targets)
        if dataset.targets == BOXES:
            return _title_as_class(dataset)
        if images.labels is None or images.labels.ndim != 1 or not images.classes:
            continue
        names = {
            images.path(n): images.classes[images.labels[n]] for n in images.sample_indices(_SAMPLE)
        }
        files = [c for path, c in names.items() if is_image_name(c) or c == PurePath(path).stem]
        if len(set(files)) >= 3 and len(files) > 0.8 * len(names):
            return (
                f"The classes are names of files, such as '{files[0]}'. If they are masks, state "
                f"their column, as in: {line_to_paste(mask=1)} If there are no labels, state "
                "label=None there."
            )
        if is_lopsided(counts := class_counts(images)):
            return (
                f"'{images.classes[counts.argmax()]}' has {counts.max():,} of {len(images):,} "
                "images, beside classes of a single image. Correct those, or state the labels' "
                "column in data.columns."
            )
    return None


def _title_as_class(dataset: Dataset) -> str | None:
    """YOLO numbers its classes by their line, so a title above them renames every one."""
    sets = [images.boxes for images in _used_splits(dataset).values()]
    first, last = sets[0].classes[:1], sets[0].classes[-1:]
    is_odd = sets[0].format == "yolo" and first != last and _TITLE.search(first[0])
    if is_odd and not any(boxes.class_counts()[-1] for boxes in sets):
        return (
            f"The first class is '{first[0]}', and the last, '{last[0]}', has no box. If the first "
            "line of the class names is a title, delete it."
        )
    return None


def _masks_by_folder(masks: Masks) -> str | None:
    """`masks/crack/` and `masks/rust/` beside one folder of images say what no value does."""
    sample = list(zip(masks.images, masks.sources))[:: len(masks.images) // 256 + 1]
    pairs = [(image.path, mask.path) for image, mask in sample if isinstance(mask, Stored)]
    ours, theirs = ({os.path.dirname(pair[side]) for pair in pairs} for side in (0, 1))
    if len(ours) == 1 < len(theirs):
        return (
            f"The images are in one folder and their masks in several, such as {min(theirs)}, "
            "which may be classes or splits. Give each class its own value in the masks, or list "
            "the splits in a table (docs/data.md)."
        )
    return None


def _flattened(dataset: Dataset, settings: DataSettings) -> str | None:
    with contextlib.suppress(SelfsupError):  # finding the pixel format reports it
        for images in _used_splits(dataset).values():
            return flattening(images, settings)
    return None


_QUESTIONS: dict[str, Callable[[Dataset, DataSettings], str | None]] = {
    "images": _masks_among_images,
    "pairs": _paired_images,
    "unused": unread_annotations,
    "splits": _unlike_splits,
    "classes": _false_classes,
    "range": _flattened,
}
