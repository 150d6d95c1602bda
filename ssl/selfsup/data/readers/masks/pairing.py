"""Recognising a folder of images and masks, and its splits."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from selfsup.console import quoted
from selfsup.data.names import IMAGE_SUFFIXES, split_word
from selfsup.data.readers import files
from selfsup.data.readers.folders import OF_MASKS
from selfsup.data.readers.masks.matching import (
    MASK_FILE,
    MASK_FOLDER,
    Matched,
    likeness,
    match,
    twin_masks,
)
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

STATED = "MaskFolders"

_IMAGE_FOLDER = re.compile(r"image|img|input|original|photo|frame|(?<![a-z])(rgb|sat)(?![a-z])")
_NOT_CLASSES = re.compile(r"object|instance|panoptic|visuali[sz]|npy|inst(?![a-z])")
_OVERLAYS = re.compile(r"overlay|visuali[sz]|preview")  # `predict` writes these beside its masks
_LIST_FOLDERS = ("ImageSets/Segmentation", "splits", "annotations", ".")
_LIST_NAMES = {
    "train": ("train_aug", "trainaug", "train", "trainval"),
    "val": ("val", "valid"),
    "test": ("test",),
}
_DEEPEST = 3


@dataclass
class Pairs:
    """The files of a mask set.

    Attributes:
        splits: For each split, the mask of each image, or None. One without splits has `all`.
        orphans: Masks that have no image.
        notes, unused: What is left out.
        twins: Whether to look for a mask `a.png` beside `a.jpg`.
        homes: The folders in which a file of class names may lie.
        texts: Reads that file and any lists of splits.
    """

    splits: dict[str, dict[str, str | None]] = field(default_factory=dict)
    orphans: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)
    twins: bool = False
    homes: list[Path] = field(default_factory=list)
    texts: Texts = field(default_factory=Texts)

    def add(self, split: str | None, pairs: Mapping[str, str | None]) -> None:
        if pairs:
            self.splits.setdefault(split or "all", {}).update(pairs)

    @property
    def masks(self) -> list[str]:
        return [mask for pairs in self.splits.values() for mask in pairs.values() if mask]


@files.listing_once()
def find_pairs(source: Any, settings: DataSettings, twins: bool) -> Pairs | None:
    """The images and masks of a folder, or of two stated ones. None for any other source."""
    found = Pairs(texts=Texts.of(settings), twins=twins)
    if isinstance(source, Mapping) and source.get("type") == STATED:
        _add_stated(found, source)
    elif isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source)):
        root = Path(os.path.abspath(os.path.expanduser(source)))
        if not _search(found, root, None, _DEEPEST) or not _are_masks(found.masks):
            return None
        if _split_of(root.name):  # the splits of a set share its class file
            found.homes.append(root.parent)
    else:
        return None
    if list(found.splits) == ["all"]:
        _split_by_lists(found)
    elif "all" in found.splits:  # images outside the split folders
        found.add("train", found.splits.pop("all"))
    return found


def _add_stated(found: Pairs, source: Mapping[str, Any]) -> None:
    images, masks = (Path(str(source.get(k))).expanduser().absolute() for k in ("images", "masks"))
    if source.keys() != {"type", "images", "masks"} or not (images.is_dir() and masks.is_dir()):
        raise SelfsupError(f"{STATED} takes two folders, `images` and `masks`, not {dict(source)}.")
    _add_folders(found, images, masks, _match_folders(images, masks), None)
    if not found.masks:
        raise SelfsupError(f"No file in {masks} is named like an image in {images}.")
    found.homes.append(masks.parent)


def _split_of(name: str) -> str | None:
    word = split_word(re.sub("annot|images?|masks?|labels?", "_", name.lower()))
    return "train" if word == "trainval" else word


def _images(folder: Path, deep: bool = True) -> list[Path]:
    return files.files_in(folder, *IMAGE_SUFFIXES, deep=deep)


def _are_masks(paths: list[str]) -> bool:
    return any(likeness(paths))


def _search(found: Pairs, home: Path, split: str | None, depth: int) -> bool:
    """Add the images in and below `home`, if any of them has a mask. Returns whether one has."""
    folders = files.subfolders(home)
    if not _add_parallel_folders(found, folders, split):
        has_masks, without_masks = _add_masks_among_images(found, home, split), []
        for folder in sorted(folders, key=lambda folder: not _split_of(folder.name)):
            if depth and _search(found, folder, _split_of(folder.name) or split, depth - 1):
                has_masks = True
            else:
                without_masks.append(folder)
        if not has_masks:
            return False
        for folder in without_masks:
            found.add(_split_of(folder.name) or split, dict.fromkeys(map(str, _images(folder))))
    found.homes.append(home)
    return True


def _add_masks_among_images(found: Pairs, home: Path, split: str | None) -> bool:
    """`a.jpg` beside `a_mask.png`, or beside `a.png`."""
    listed = files.look_into(home).files
    if not any(map(MASK_FILE.search, listed)):
        twins = twin_masks(home, listed) if found.twins else {}
        taken = set(twins.values())
        own = {home / image: str(home / mask) for image, mask in twins.items()}
        paths = (path for path in _images(home, deep=False) if path.name not in taken)
        found.add(split, {str(path): own.get(path) for path in paths} if twins else {})
        return bool(twins)
    pictures = _images(home, deep=False)
    masks = [path for path in pictures if MASK_FILE.search(path.name)]
    images = [path for path in pictures if not MASK_FILE.search(path.name)]
    pairs, orphans = match(images, home, masks, home)
    if has_masks := any(pairs.values()):
        found.add(split, pairs)
        found.orphans += orphans
    return has_masks


def _add_parallel_folders(found: Pairs, folders: list[Path], split: str | None) -> bool:
    """`images` and `masks`, `train` and `trainannot`, `JPEGImages` and `SegmentationClass`."""
    mask_folders = [folder for folder in folders if MASK_FOLDER.search(folder.name)]
    if not any(map(_images, mask_folders)):
        return False
    image_folders = _image_folders([folder for folder in folders if folder not in mask_folders])
    # Cityscapes is scored on its fine masks, so its coarse ones are not mixed with those.
    has_fine = any(folder.name == "gtFine" for folder in mask_folders)
    for folder in list(mask_folders):
        if _NOT_CLASSES.search(folder.name.lower()) or (has_fine and folder.name == "gtCoarse"):
            mask_folders.remove(folder)
            found.unused[str(folder)] = OF_MASKS
    matches = {
        (images, masks): matched
        for images in image_folders
        for masks in mask_folders
        if _split_of(images.name) == _split_of(masks.name)
        and any((matched := _match_folders(images, masks)).pairs.values())
    }
    if len(matches) > 1:  # photographs are no rivals of masks
        matches = {
            k: m for k, m in matches.items() if _are_masks([*filter(None, m.pairs.values())])
        }
    uses = Counter(folder for pair in matches for folder in pair)
    if rivals := [(str(i), str(m)) for i, m in matches if uses[i] > 1 or uses[m] > 1]:
        source = f"dict(type='{STATED}', images={rivals[0][0]!r}, masks={rivals[0][1]!r})"
        raise SelfsupError(
            f"The images and masks could be {' or '.join(map(' with '.join, rivals))}. Move the "
            "folders that are not meant, or state one pair: --cfg-options "
            + quoted(f"data.source={source}")
        )
    if not matches:
        return False
    for (images, masks), matched in matches.items():
        _add_folders(found, images, masks, matched, _split_of(images.name) or split)
    for folder in (folder for folder in folders if folder not in uses):
        if folder in image_folders and _split_of(folder.name):
            found.add(_split_of(folder.name), dict.fromkeys(map(str, _images(folder))))
        elif _images(folder):
            found.notes.append(f"Not used: {folder}.")
    return True


def _image_folders(folders: list[Path]) -> list[Path]:
    """Those named for images or for a split. The only folder of photographs may have any name."""
    named = [f for f in folders if _IMAGE_FOLDER.search(f.name.lower()) or _split_of(f.name)]
    if not all(_split_of(folder.name) for folder in named):
        return named
    others = [f for f in folders if f not in named and not _OVERLAYS.search(f.name.lower())]
    filled = list(islice(filter(_images, others), 2))
    if len(filled) == 1 and not all(likeness(_images(filled[0]))):
        return named + filled
    return named


def _match_folders(images: Path, masks: Path) -> Matched:
    pictures = _images(masks)
    # Cityscapes keeps three more pictures beside each mask.
    label_ids = [path for path in pictures if path.stem.endswith("_labelIds")]
    return match(_images(images), images, label_ids or pictures, masks)


def _add_folders(
    found: Pairs, images: Path, masks: Path, matched: Matched, split: str | None
) -> None:
    """Without a `split`, a subfolder of `images` such as `train` gives it."""
    for image, mask in matched.pairs.items():
        first, *below = Path(image).relative_to(images).parts
        found.add(split or (_split_of(first) if below else None), {image: mask})
    found.orphans += matched.orphans
    found.homes.append(masks)


def _find_lists(homes: list[Path]) -> dict[str, Path]:
    """VOC's `ImageSets/Segmentation/train.txt` and the lists beside it, or such ones nearby."""
    for folder in (home / name for home in homes for name in _LIST_FOLDERS):
        lists: dict[str, Path] = {}
        for split, stems in _LIST_NAMES.items():
            for file in filter(Path.is_file, (folder / f"{stem}.txt" for stem in stems)):
                lists.setdefault(split, file)
        if "train" in lists:
            return lists
    return {}


def _split_by_lists(found: Pairs) -> None:
    if not (lists := _find_lists(found.homes)):
        return
    everything = found.splits.pop("all")
    by_stem = files.by_stem(map(Path, everything))
    known = {stem: str(paths[0]) for stem, paths in by_stem.items() if len(paths) == 1}
    for split, file in lists.items():
        images = [known[stem] for stem in files.listed_names(file, known, found.texts)]
        found.add(split, {image: everything[image] for image in images})
    trained = found.splits.get("train", {})
    held = {image for name in ("val", "test") for image in found.splits.get(name, ())}
    if shared := held.intersection(trained):
        found.notes.append(f"{len(shared):,} image(s) listed for val or test are not trained on.")
    for image in shared:
        del trained[image]
    if not trained:
        raise SelfsupError(f"{lists['train']} names no image that is not also in val or test.")
    unlisted = [image for image in everything if image not in trained and image not in held]
    if masks := [mask for image in unlisted if (mask := everything[image])]:
        found.notes.append(f"{len(masks):,} mask(s) in no list are not used, such as {masks[0]}.")
    found.unused |= dict.fromkeys(masks, OF_MASKS)
    found.add("train", dict.fromkeys(unlisted))
