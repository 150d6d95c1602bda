"""Folders of images: plain, one folder a class, or one folder a split."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from selfsup.data import names
from selfsup.data.dataset import UNSPLIT, Dataset, is_lopsided
from selfsup.data.images import FileSet, ImageSet, unnamed
from selfsup.data.names import NameTable, split_name, stem_of
from selfsup.data.pixels.dicom import is_dicom_file
from selfsup.data.readers import files
from selfsup.data.readers.lists.stated import folder_level, line_to_paste
from selfsup.data.readers.masks.matching import MASK_WORD, likeness, twin_masks, unmarked
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

OF_MASKS = "in a folder of masks"
TWIN_MASKS = "masks of the images with their names"

# Up to this share, images beside the class folders are strays, such as a cover picture.
_STRAY_SHARE = 0.1
_MASK_END = re.compile(rf"[-_. ]?({MASK_WORD.pattern})$", re.I)
_NUMBERED = r"(.*[^a-z])?({})[-_ ]?\d.*"
OF_ONE_SUBJECT = re.compile(
    _NUMBERED.format("patient|case|study|series|scan|slide|site|video|seq|sequence|sub|plate")
    + r"|tcga[-_].*|lidc-idri-\d+|\d+(\.\d+){4,}",
    re.I,
)
_PART = re.compile(
    _NUMBERED.format("images?|imgs?|part|batch|chunk|shard|fold")
    + r"|(19|20)\d\d[-_.]\d\d[-_.]\d\d.*|1\d\d(apple|canon|nikon|media|gopro|msdcf)",
    re.I,
)
_DECORATION = re.compile(r"[-_ ]?(set|data|images?|imgs|v?\d+)$")
_DOMAIN = re.compile("(train|val|test)([A-Z])")
_NO_EXTENSION = re.compile(r"[^.]*|.*\.\d+")
_UNREAD = "picture(s) of types that are not read. Convert them to JPEG or PNG"
_OPTIONAL = {
    ".npy": "arrays, since most files are images",
    **dict.fromkeys(names.VIDEO_SUFFIXES, "videos, which data.frame_interval would add"),
}
_SKIPPED = _OPTIONAL | dict.fromkeys(names.UNREAD_SUFFIXES, _UNREAD)


@dataclass
class _Tree:
    """The images below a folder: the `loose` ones in it, then as many as each subfolder has."""

    root: str
    names: NameTable = field(default_factory=NameTable)
    loose: int = 0
    counts: dict[str, int] = field(default_factory=dict)


def class_name(folder: str) -> str:
    # macOS stores accents apart from their letters, Linux and Windows do not.
    return unicodedata.normalize("NFC", names.printable(folder))


class _Scan:
    """One pass over a folder. `also` has the optional extensions that are read too."""

    def __init__(self, settings: DataSettings, also: Iterable[str] = ()) -> None:
        self.max_pixels, self.also = settings.max_pixels, tuple(also)
        self.suffixes = {*names.IMAGE_SUFFIXES, *also}
        self.label_stated = folder_level((settings.columns or {}).get("label")) > 0
        self.found = Dataset("", {})  # collects the notes and the unused files
        self.skipped: dict[str, set[str]] = defaultdict(set)  # files, by what they are

    def _images(self, folder: str, listed: list[str]) -> list[str]:
        chosen = []
        for name in names.preferred(listed):
            suffix = name[name.rfind(".") :].lower()
            if suffix in _SKIPPED and suffix not in self.also:
                self.skipped[_SKIPPED[suffix]].add(os.path.join(folder, name))
            elif suffix in self.suffixes or _is_bare_dicom(folder, name):
                chosen.append(name)
        return chosen

    def _without_masks(self, folder: str, listed: list[str]) -> list[str]:
        masks = set(twin_masks(folder, listed).values())
        self.found.unused |= {os.path.join(folder, name): TWIN_MASKS for name in sorted(masks)}
        return [name for name in listed if name not in masks]

    def _leave_out(self, root: str, folders: Iterable[str], reason: str) -> None:
        paths = (os.path.join(root, name, "") for name in folders)
        self.found.unused |= dict.fromkeys(filter(_has_images, paths), reason)

    def tree(self, root: str, start: str = "", tree: _Tree | None = None) -> _Tree:
        """Add the images below `start`, a subfolder of `root`, to a new or a given tree."""
        tree = tree or _Tree(root)
        for prefix, (listed, folders) in files.walk(root, start):
            home = os.path.join(root, prefix)
            if not self.label_stated and (masks := _mask_folders(home, folders)):
                folders[:] = [name for name in folders if name not in masks]
                self._leave_out(home, masks, OF_MASKS)
            found = self._without_masks(home, self._images(home, listed))
            for name in found:
                tree.names.append(prefix + name)
            if not prefix:
                tree.loose = len(found)
            elif found:
                top = prefix.partition("/")[0]
                tree.counts[top] = tree.counts.get(top, 0) + len(found)
        return tree

    def splits(self, root: str) -> dict[str, _Tree]:
        listed, folders = files.list_folder(root)
        loose = sum(map(names.is_image_name, listed))
        if not loose and (trees := self._domains(root, folders)):
            return trees
        named = _split_folders(root, folders)
        trees = {s: self.tree(_unwrapped(os.path.join(root, f))) for s, f in named.items()}
        if sum(len(tree.names) for tree in trees.values()) > loose:
            self._leave_out(root, [f for f in folders if f not in named.values()], "in no split")
            if loose:
                self.found.notes.append(f"Left out {loose:,} image(s) of no split in {root}.")
            return trees
        if not loose and (trees := self._splits_in_classes(root, folders)):
            return trees
        main = [os.path.join(root, name) for name in folders if names.is_image_folder(name)]
        if len(main) == 1 and not (loose or self.label_stated) and _has_images(main[0]):
            reason = f"beside {os.path.basename(main[0])}/, which is taken for the set"
            self._leave_out(root, itertools.filterfalse(names.is_image_folder, folders), reason)
            return self.splits(main[0])
        tree = self.tree(root)
        if len(tree.counts) == 1 and not tree.loose:  # a wrapper, as unpacking an archive leaves
            return self.splits(os.path.join(root, next(iter(tree.counts))))
        return {UNSPLIT: tree}

    def _domains(self, root: str, folders: list[str]) -> dict[str, _Tree]:
        """CycleGAN's `trainA`, `trainB`, `testA` and `testB`, with the classes A and B."""
        matches = list(filter(None, map(_DOMAIN.fullmatch, folders)))
        trees: dict[str, _Tree] = {}
        for match in matches if len(matches) == len(folders) > 1 else ():
            tree = self.tree(root, f"{match[0]}/", trees.setdefault(match[1], _Tree(root)))
            tree.counts[match[2]] = tree.counts.pop(match[0], 0)
        return trees

    def _splits_in_classes(self, root: str, folders: list[str]) -> dict[str, _Tree]:
        """`bottle/train`, `bottle/test`, `cable/train`, ..., as in MVTec AD."""
        inner: dict[str, dict[str, str]] = {}
        for folder in folders:
            below = files.look_into(os.path.join(root, folder)).folders
            inner[folder] = {split: name for name in below if (split := split_name(name))}
            if "train" not in inner[folder] and _has_images(os.path.join(root, folder)):
                return {}
        trees: dict[str, _Tree] = {}
        for folder, own in inner.items() if sum(map(bool, inner.values())) > 1 else ():
            home = os.path.join(root, folder)
            others = [name for name in files.look_into(home).folders if name not in own.values()]
            self._leave_out(home, others, "in no split")
            for split, name in own.items():
                self.tree(root, f"{folder}/{name}/", trees.setdefault(split, _Tree(root)))
        return trees

    def image_set(self, tree: _Tree, known: set[str]) -> ImageSet:
        """With the subfolders as classes, if there are several or another split has that class."""
        images, notes = FileSet(tree.names, tree.root, max_pixels=self.max_pixels), self.found.notes
        folders, counts = list(map(class_name, tree.counts)), list(tree.counts.values())
        if self.label_stated or (len(folders) < 2 and not known.intersection(folders)):
            return images
        if tree.loose > max(1, _STRAY_SHARE * len(images)):
            notes.append(
                f"{tree.root} has {tree.loose:,} images beside its subfolders, so it is read "
                "without labels. Move them into class folders to use the folders' names as labels."
            )
            return images
        level = "/".join([".."] * tree.names[-1].count("/"))
        if is_lopsided(counts):  # such as a repository's `doc` and `src`
            most = os.path.join(tree.root, folders[counts.index(max(counts))])
            self.found.doubts["classes"] = doubt = (
                f"{most} has nearly all images, so the folders beside it are not taken for "
                f"classes. Give the data's own folder, or state: {line_to_paste(label=level)}"
            )
            notes.append(doubt)
            return images
        subjects = all(map(OF_ONE_SUBJECT.fullmatch, folders))
        if subjects or all(map(_PART.fullmatch, folders)) or self._share_masks(tree):
            notes.append(
                f"Folders such as {os.path.join(tree.root, folders[0])} are not taken for classes. "
                f"If they are, state: {line_to_paste(label=level)}"
            )
            groups = np.repeat(list(map(names.group_number, folders)), counts)
            return (
                images.grouped(np.r_[unnamed(np.arange(tree.loose)), groups])
                if subjects
                else images
            )
        self._note_inner_classes(tree)
        classes = names.class_order(folders)
        places = {name: place for place, name in enumerate(classes)}
        labels = np.repeat([places[name] for name in folders], counts)
        if not tree.loose:
            return FileSet(tree.names, tree.root, labels, classes, self.max_pixels)
        notes.append(
            f"Left out {tree.loose:,} image(s) in no class folder, such as {images.path(0)}."
        )
        return images.subset(np.arange(tree.loose, len(images))).relabelled(labels, classes)

    def _share_masks(self, tree: _Tree) -> bool:
        """`A/1.png`, `B/1.png` and `label/1.png` are one scene at two dates, and not classes."""

        def stems(folder: str) -> set[str]:
            return set(map(stem_of, filter(names.is_image_name, files.look_into(folder).files)))

        beside = (os.path.join(tree.root, f, "") for f in files.look_into(tree.root).folders)
        own = [os.path.join(tree.root, folder) for folder in tree.counts]
        masks = (stems(f) for f in beside if self.found.unused.get(f) == OF_MASKS)
        return any(marked.intersection(*map(stems, own)) for marked in masks)

    def _note_inner_classes(self, tree: _Tree) -> None:
        below = [files.look_into(os.path.join(tree.root, f)).folders for f in list(tree.counts)[:5]]
        if len(below) > 1 and min(map(len, below)) > 1 and not any(map(split_name, below[0])):
            group = {"group": "../.."} if below.count(below[0]) == len(below) else {}
            self.found.notes.append(
                f"The folders in {tree.root} are the classes. If those in each of them are "
                f"({', '.join(below[0][:4])}), state: {line_to_paste(label='..', **group)}"
            )

    def dataset(self, root: str) -> Dataset:
        trees, found = self.splits(root), self.found
        known = {class_name(f) for t in trees.values() if len(t.counts) > 1 for f in t.counts}
        splits = {name: self.image_set(tree, known) for name, tree in trees.items()}
        for reason in dict.fromkeys(found.unused.values()):
            paths = [path for path, why in found.unused.items() if why == reason]
            shown = ", ".join(paths[:4]) + (f" and {len(paths) - 4:,} more" if paths[4:] else "")
            found.notes.append(f"The images in {shown} are not used: they are {reason}.")
        for what, skipped in self.skipped.items():
            found.notes.append(f"Left out {len(skipped):,} {what}. One is {min(skipped)}.")
            if what == _UNREAD:
                found.faults.append(found.notes[-1])
        labelled = any(images.labels is not None for images in splits.values())
        kind = "class folders" if labelled else "unlabelled images"
        kind = kind if UNSPLIT in splits else f"split folders of {kind}"
        return replace(found, kind=kind, splits=splits, partial=bool(found.notes))


def _is_bare_dicom(folder: str, name: str) -> bool:
    return bool(_NO_EXTENSION.fullmatch(name)) and is_dicom_file(os.path.join(folder, name))


def _unwrapped(folder: str) -> str:
    """`train/train` or `train/images`, if that is all there is in `train`."""
    listed, inner = files.list_folder(folder)
    if inner in ([os.path.basename(folder)], ["images"]):
        return folder if any(map(names.is_image_name, listed)) else os.path.join(folder, inner[0])
    return folder


def _images_below(folder: str) -> Iterator[str]:
    for prefix, found in files.walk(folder, lister=files.look_into):
        yield from (os.path.join(folder, prefix, n) for n in found.files if names.is_image_name(n))


def _has_images(folder: str) -> bool:
    return any(_images_below(folder))


def _are_masks(masks: Iterable[str], images: Iterable[str]) -> bool:
    """Whether the first of `masks` look like masks, of photographs with their names."""
    tried = list(itertools.islice(masks, 3))
    if not tried or not (least := min(likeness(tried))):
        return False
    stems = {stem for path in tried for stem in (stem_of(path), unmarked(stem_of(path)))}
    return min(likeness(path for path in images if stem_of(path) in stems), default=least) < least


def _mask_folders(home: str, folders: list[str]) -> list[str]:
    """Beside `images/` a name says enough. Elsewhere `mask` may be a class, so the files decide."""
    has_main = any(map(names.is_image_folder, folders))
    found = []
    for name in filter(_MASK_END.search, folders):
        own = os.path.join(home, name, "")
        others = (path for path in _images_below(home) if not path.startswith(own))
        is_sure = has_main and MASK_WORD.fullmatch(name) and _has_images(own)
        if is_sure or _are_masks(_images_below(own), others):
            found.append(name)
    return found


def _split_folders(root: str, folders: list[str]) -> dict[str, str]:
    """The folder of each split. Nothing if the folders are not splits."""
    found = [(split, folder) for folder in folders if (split := split_name(folder))]
    if len(found) < min(2, len(folders)):
        found = _decorated_splits(folders) or _lone_train_folder(root, folders)
    splits = dict(found)
    for split, folder in found:
        if folder != splits[split]:
            raise SelfsupError(
                f"{root} has both {folder}/ and {splits[split]}/ for one split. Rename one of "
                "them, or name the folders themselves with --data and --val-data."
            )
    return splits


def _decorated_splits(folders: list[str]) -> list[tuple[str, str]]:
    """Folders whose names hold more than the split, such as `seg_train` and `seg_test`."""
    # Folders belong together if the rest of their names agrees: `test_tube` is no split.
    families: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for folder in folders:
        words = re.findall(r"[^\W\d_]+", _DECORATION.sub("", folder.lower()))
        rest = " ".join(word for word in words if not split_name(word))
        families[rest] += [(split, folder) for split in map(split_name, words) if split][-1:]
    complete = [rest for rest, own in families.items() if {"train"} < dict(own).keys()]
    if "" in complete:  # `train_images` goes before `train_tfrecords`
        return families[""]
    worded = {names.split_word(folder) or "": folder for folder in folders}
    if len(worded) == len(folders) and {"train"} < worded.keys() <= {"train", "val", "test"}:
        return list(worded.items())  # `a. Training Set` and `b. Testing Set`, and no other folder
    of_images = [rest for rest in complete if not MASK_WORD.search(rest)]
    return [pair for rest in of_images or complete for pair in families[rest]]


def _lone_train_folder(root: str, folders: list[str]) -> list[tuple[str, str]]:
    """`train` is also a class, beside `car` and `boat`. It is a split if it holds classes."""
    for folder in folders if len(folders) <= 4 else ():
        if split_name(folder) == "train":
            listed, inner = files.list_folder(os.path.join(root, folder))
            if len(inner) > 1 and not any(map(names.is_image_name, listed)):
                return [("train", folder)]
    return []


def read_folder(root: str, settings: DataSettings) -> Dataset:
    """Arrays and videos count where they outnumber the images, and videos when asked for."""
    scan = _Scan(settings, names.VIDEO_SUFFIXES if settings.frame_interval else ())
    dataset = scan.dataset(root)
    count = sum(map(len, dataset.splits.values()))
    also = [suffix for suffix, what in _OPTIONAL.items() if len(scan.skipped[what]) > count]
    return _Scan(settings, [*scan.also, *also]).dataset(root) if also else dataset


def all_images(folder: str, settings: DataSettings) -> ImageSet:
    """Every image below `folder`, whatever its layout."""
    return FileSet(_Scan(settings).tree(folder).names, folder, max_pixels=settings.max_pixels)
