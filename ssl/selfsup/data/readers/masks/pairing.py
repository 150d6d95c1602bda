"""Recognising a folder of images and masks, and finding the mask of each image."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfsup.data.names import is_image_name, split_word
from selfsup.data.readers import files
from selfsup.data.readers.masks.mask_files import looks_like_mask
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

STATED = "MaskFolders"

_MASK_FOLDER = re.compile(
    r"mask|annot|label|segm|ground.?truth|trimap|1st_manual"
    r"|(?<![a-z])(gts?|gtfine|gtcoarse|anns?|segs?|semantic)(?![a-z])"
)
_IMAGE_FOLDER = re.compile(r"image|img|input|original|photo|frame|(?<![a-z])(rgb|sat)(?![a-z])")
_NOT_CLASSES = re.compile(r"object|instance|panoptic|visuali[sz]|inst(?![a-z])")
_DRAWN = re.compile(r"overlay|visuali[sz]|preview")  # as `predict` leaves beside its masks
_MASK_WORDS = (
    "masks?|seg|segmentation|segmented|labels?|gt|anno?|annotation|ground_?truth|trimap"
    "|gt(?:fine|coarse)_labelids"
)
_MASK_ENDING = re.compile(rf"[-_. ](?:{_MASK_WORDS})$", re.I)
# Inside a folder of masks, weaker marks will do: CamVid's _L, DRIVE's _manual1, mask_001.
_MASK_MARK = re.compile(
    rf"[-_. ](?:{_MASK_WORDS}|l|m|p|lab|manual1|1stho)$|^(?:mask|label|seg|gt)[-_ ]?", re.I
)
_IMAGE_MARK = re.compile(
    r"[-_. ](?:leftimg8bit|image|img|sat|rgb|input|training|test|0000)$|^(?:image|img)[-_ ]?", re.I
)
_LIST_FOLDERS = ("ImageSets/Segmentation", "splits", "annotations", ".")
_DEEPEST = 3
_TRIED = 3  # subfolders without masks, after which a folder is taken to have none


@dataclass
class Pairs:
    """The files of a mask set.

    Attributes:
        splits: For each split, the mask of each image, or None. One without splits has `all`.
        orphans: Masks that have no image.
        shared: Images that a training list names, and so does a held-out one, which keeps them.
        unused: Folders and files that might have been masks, and are not read.
        homes: The folders in which a file of class names may lie.
        texts: Reads that file and any lists of splits.
    """

    splits: dict[str, dict[str, str | None]] = field(default_factory=dict)
    orphans: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    homes: list[Path] = field(default_factory=list)
    texts: Texts = field(default_factory=Texts)

    def add(self, split: str | None, pairs: Mapping[str, str | None]) -> None:
        if pairs:
            self.splits.setdefault(split or "all", {}).update(pairs)

    @property
    def masks(self) -> list[str]:
        return [mask for pairs in self.splits.values() for mask in pairs.values() if mask]


def is_mask_set(source: Any) -> bool:
    """Whether `source` is a folder of images with mask files, or states two such folders."""
    return _in_folders(source) is not None


def find_pairs(source: Any, settings: DataSettings | None = None) -> Pairs | None:
    if (found := _in_folders(source)) is None:
        return None
    found.texts = Texts.of(settings or DataSettings())
    if "all" in found.splits and len(found.splits) > 1:  # images outside the split folders
        found.add("train", found.splits.pop("all"))
    elif "all" in found.splits:
        _apply_lists(found)
    return found


def _in_folders(source: Any) -> Pairs | None:
    if isinstance(source, Mapping) and source.get("type") == STATED:
        return _stated(source)
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(os.path.expanduser(source)):
        return None
    root, found = Path(os.path.abspath(os.path.expanduser(source))), Pairs()
    with files.listing_once():
        if not _collect(root, None, found, _DEEPEST):
            return None
    if not any(map(looks_like_mask, found.masks[:3])):
        return None
    found.homes += [root, root.parent] if _split_of(root.name) else [root]
    return found


def _stated(source: Mapping[str, Any]) -> Pairs:
    folders = [Path(str(source.get(key))).expanduser().absolute() for key in ("images", "masks")]
    if source.keys() != {"type", "images", "masks"} or not all(map(Path.is_dir, folders)):
        raise SelfsupError(f"{STATED} takes two folders, `images` and `masks`, not {dict(source)}.")
    found = Pairs(homes=[folders[1], folders[1].parent])
    pairs, found.orphans = _match(*folders)
    if not any(pairs.values()):
        raise SelfsupError(f"No file in {folders[1]} is named like an image in {folders[0]}.")
    _add_folder(found, folders[0], None, pairs)
    return found


def _split_of(name: str) -> str | None:
    word = split_word(re.sub("annot|images?|masks?|labels?", "_", name.lower()))
    return "train" if word == "trainval" else word


def _images(folder: Path, deep: bool = True) -> list[Path]:
    return [path for path in files.files_in(folder, "", deep=deep) if is_image_name(path.name)]


def _collect(home: Path, split: str | None, found: Pairs, depth: int) -> bool:
    """Add what lies in `home`, if it has masks."""
    folders = files.subfolders(home)
    if _parallel(folders, split, found):
        found.homes.append(home)
        return True
    if _by_suffix(_images(home, deep=False), split, found):
        found.homes.append(home)
        bare = [f for f in folders if not depth or not _collect(f, split, found, depth - 1)]
    else:
        bare = []
        for folder in sorted(folders, key=lambda f: not _split_of(f.name)) if depth else ():
            if len(bare) == _TRIED and not found.splits:
                return False
            if not _collect(folder, _split_of(folder.name) or split, found, depth - 1):
                bare.append(folder)
        if not depth or len(bare) == len(folders):
            return False
        found.homes.append(home)
    for folder in bare:
        found.add(_split_of(folder.name) or split, dict.fromkeys(map(str, _images(folder))))
    return True


def _parallel(folders: list[Path], split: str | None, found: Pairs) -> bool:
    """`images` and `masks`, `train` and `trainannot`, `JPEGImages` and `SegmentationClass`."""
    of_masks = [folder for folder in folders if _MASK_FOLDER.search(folder.name.lower())]
    of_images = [
        folder
        for folder in folders
        if folder not in of_masks
        and (_IMAGE_FOLDER.search(folder.name.lower()) or _split_of(folder.name))
    ]
    if all(_split_of(folder.name) for folder in of_images) and any(map(_images, of_masks)):
        of_images += _only_pictures([f for f in folders if f not in (*of_masks, *of_images)])
    chosen: dict[Path, tuple[Path, dict[str, str | None], list[str]]] = {}
    for masks in of_masks:
        if _NOT_CLASSES.search(masks.name.lower()) or not _images(masks):
            continue
        for images in of_images:
            if _split_of(images.name) == _split_of(masks.name):
                pairs, orphans = _match(images, masks)
                best = _count(chosen[images][1]) if images in chosen else 0
                if _count(pairs) > best and _count(pairs) >= min(len(orphans), len(pairs) / 2):
                    chosen[images] = masks, pairs, orphans
    if not chosen:
        return False
    used: set[Path] = set()
    for images, (masks, pairs, orphans) in chosen.items():
        if masks not in used:
            used |= {images, masks}
            _add_folder(found, images, _split_of(images.name) or split, pairs)
            found.orphans += orphans
            found.homes.append(masks)
    for folder in folders:
        if folder in of_images and folder not in chosen and _split_of(folder.name):
            found.add(_split_of(folder.name), dict.fromkeys(map(str, _images(folder))))
        elif folder not in used and _images(folder):
            found.unused.append(str(folder))
    return True


def _only_pictures(folders: list[Path]) -> list[Path]:
    """`tiles` or `CXR_png`: any name will do where no other folder could hold the images."""
    folders = [folder for folder in folders if not _DRAWN.search(folder.name.lower())]
    filled = list(itertools.islice(((f, own) for f in folders if (own := _images(f))), 2))
    is_alone = len(filled) == 1 and not all(looks_like_mask(str(p)) for p in filled[0][1][:3])
    return [filled[0][0]] if is_alone else []


def _count(pairs: Mapping[str, str | None]) -> int:
    return sum(map(bool, pairs.values()))


def _add_folder(
    found: Pairs, folder: Path, split: str | None, pairs: Mapping[str, str | None]
) -> None:
    for image, mask in pairs.items():
        first, *below = Path(image).relative_to(folder).parts
        found.add(split or (_split_of(first) if below else None), {image: mask})


def _match(image_folder: Path, mask_folder: Path) -> tuple[dict[str, str | None], list[str]]:
    """The mask of each image, by its place and name or else by its name, and the masks left."""
    images, masks = _images(image_folder), _images(mask_folder)
    # Cityscapes keeps three more pictures beside each mask.
    masks = [mask for mask in masks if mask.stem.endswith("_labelIds")] or masks

    def keys(path: Path, folder: Path, mark: re.Pattern[str]) -> list[tuple[Any, ...]]:
        place, bare = path.parent.relative_to(folder), mark.sub("", path.stem)
        return [(place, path.stem), (place, bare), (path.stem,), (bare,)]

    pairs: dict[str, str | None] = dict.fromkeys(map(str, images))
    left = {str(mask): keys(mask, mask_folder, _MASK_MARK) for mask in masks}
    waiting = {str(image): keys(image, image_folder, _IMAGE_MARK) for image in images}
    for theirs, ours in ((0, 0), (1, 0), (1, 1), (2, 2), (3, 2), (3, 3)):
        by_key = _unique((key[theirs], mask) for mask, key in left.items())
        for key, image in _unique((key[ours], image) for image, key in waiting.items()).items():
            if key in by_key:
                pairs[image] = by_key[key]
                del waiting[image], left[by_key[key]]
    return pairs, list(left)


def _unique(items: Iterable[tuple[Any, str]]) -> dict[Any, str]:
    listed = list(items)
    counts = Counter(key for key, _ in listed)
    return {key: value for key, value in listed if counts[key] == 1}


def _by_suffix(pictures: list[Path], split: str | None, found: Pairs) -> bool:
    """`a.jpg` beside `a_mask.png`."""
    masks = {_MASK_ENDING.sub("", p.stem): str(p) for p in pictures if _MASK_ENDING.search(p.stem)}
    if not masks:
        return False
    pairs: dict[str, str | None] = {}
    others = []
    for path in pictures:
        further = re.sub(r"[-_ ]\d+$", "", path.stem)  # a_mask_1.png
        if not _MASK_ENDING.search(further):
            pairs[str(path)] = masks.get(path.stem) or masks.get(_IMAGE_MARK.sub("", path.stem))
        else:
            others.append(str(path))
    if _count(pairs) < len(masks) / 2:
        return False
    found.add(split, pairs)
    found.orphans += sorted(set(others) - set(pairs.values()))
    return True


def _apply_lists(found: Pairs) -> None:
    """Split by VOC's `ImageSets/Segmentation/train.txt`, or by such lists near the folders."""
    for folder in (home / name for home in found.homes for name in _LIST_FOLDERS):
        names = ("train_aug", "trainaug", "train", "trainval"), ("val", "valid"), ("test",)
        lists = {
            split: file
            for split, stems in zip(("train", "val", "test"), names)
            if (file := next((f for s in stems if (f := folder / f"{s}.txt").is_file()), None))
        }
        if "train" in lists:
            break
    else:
        return
    everything = found.splits.pop("all")
    by_stem = _unique((Path(image).stem, image) for image in everything)
    listed: set[str] = set()
    for split, file in lists.items():
        for number, line in found.texts.lines(file):
            words = line, line.split()[0]
            stems = [os.path.basename(word.replace("\\", "/")) for word in words]
            stems += [os.path.splitext(stem)[0] for stem in reversed(stems)]
            image = next((by_stem[stem] for stem in stems if stem in by_stem), None)
            if image is None:
                raise SelfsupError(
                    f"{file}, line {number}: '{line}' does not name one image of the set. Correct "
                    "the line, or rename the list to go by the folders alone."
                )
            found.add(split, {image: everything[image]})
            listed.add(image)
    trained = found.splits.get("train", {})
    held = {image for name in ("val", "test") for image in found.splits.get(name, ())}
    found.shared = [image for image in trained if image in held]
    for image in found.shared:
        del trained[image]
    if not trained:
        raise SelfsupError(f"{lists['train']} names no image that is not also in val or test.")
    found.unused += [mask for image, mask in everything.items() if mask and image not in listed]
    found.add("train", dict.fromkeys(image for image in everything if image not in listed))
