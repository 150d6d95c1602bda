"""Dataset: the images of a source by split, with their targets. Every reader returns one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from selfsup.data.images import Chain, ImageSet
from selfsup.data.inventory import Inventory
from selfsup.data.settings import DataSettings, is_same_path, unopened
from selfsup.data.targets.labels import TagSets, flag_table, present
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError

LABELS, BOXES, MASKS = "labels", "boxes", "masks"
UNSPLIT = "all"
HELD_OUT: tuple[str, ...] = ("val", "valid", "test")
_ORDER = (UNSPLIT, "train", "unlabelled", *HELD_OUT)


class LazySplits(Mapping[str, ImageSet]):
    """Splits that are read when first used, so that scoring `val` does not read `train`."""

    def __init__(self, names: Iterable[str], read: Callable[[str], ImageSet]) -> None:
        self._names, self._read = names, read
        self._known: dict[str, ImageSet] = {}

    def __getitem__(self, name: str) -> ImageSet:
        if name not in self._known:
            self._known[name] = self._read(name)
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(list(self._names))


@dataclass(eq=False, repr=False)
class Dataset:
    """A source as it was found.

    Attributes:
        kind: What was recognised, such as "class folders".
        splits: Image sets under 'train', 'unlabelled', 'val', 'valid' and 'test', or under 'all'.
            Empty ones are dropped, and the labelled ones are given one list of classes.
            `LazySplits` are left as they are. Further splits may have names such as 'test_ood'.
        notes: What the user should know about how it was read.
        partial: The source is a folder that may hold images which are in no split.
        faults: What `selfsup check` counts as problems.
        doubts: What a reader found doubtful, by the name of a question in `doubts.py`. The answers
            to those questions are kept here too.
        used: The role of each file that is read and is not an image.
        unused: Why some files and folders are not read.
        account: Adds the members of archives, such as tar shards, to an `Inventory`.
        targets: What its images carry, if anything: LABELS, BOXES or MASKS.
        complete: Finishes reading the targets. Pretraining does not need them, and skips it.
        original: The set of boxes or masks that these images were taken from.
        opened_from: The source as the user gave it.
        opened_with: The `reading` of the settings that it was opened with.
    """

    kind: str
    splits: Mapping[str, ImageSet]
    notes: list[str] = field(default_factory=list)
    partial: bool = False
    faults: list[str] = field(default_factory=list)
    doubts: dict[str, str | None] = field(default_factory=dict)
    used: dict[str, str] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    account: Callable[[Inventory], None] | None = None
    targets: str = LABELS
    complete: Callable[[Dataset, DataSettings], Dataset] | None = None
    original: Dataset | None = None
    opened_from: Any = None
    opened_with: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.splits, LazySplits):
            ordered = sorted(self.splits, key=lambda name: (*_ORDER, name).index(name))
            filled = {name: self.splits[name] for name in ordered if len(self.splits[name])}
            self.splits = filled | _with_shared_classes(filled)

    def __repr__(self) -> str:
        return str(self.kind if self.opened_from is None else self.opened_from)

    @classmethod
    def of_parts(
        cls, kind: str, splits: Mapping[str, ImageSet], parts: Sequence[Dataset]
    ) -> Dataset:
        """`splits`, with the notes and the file records of all `parts`."""
        whole = cls(kind, splits)
        for part in parts:
            whole.notes += [note for note in part.notes if note not in whole.notes]
            whole.faults += part.faults
            whole.doubts |= part.doubts
            whole.used |= part.used
            whole.unused |= part.unused
        return whole

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self.splits.values() for name in part.classes))

    @property
    def training_split(self) -> str | None:
        return next((name for name in ("train", "trainval", UNSPLIT) if name in self.splits), None)

    @property
    def lists_masks(self) -> bool:
        """Whether a table gave its images masks, and it has yet to be made a set of masks."""
        parts = self.splits.values() if self.targets == LABELS else ()
        return any(isinstance(images.targets, Masks) for images in parts)

    def is_from(self, source: Any) -> bool:
        """Whether `source` is this set, opened or not."""
        ours, theirs = unopened(self), unopened(source)
        same_config = isinstance(ours, Mapping) and isinstance(theirs, Mapping) and ours == theirs
        return ours is theirs or same_config or is_same_path(ours, theirs)

    def map(self, change: Callable[[ImageSet], ImageSet]) -> Dataset:
        """The same set, with `change` applied to the images of each split."""
        splits = LazySplits(self.splits, lambda name: change(self.splits[name]))
        return replace(self, splits=splits if isinstance(self.splits, LazySplits) else dict(splits))


def split_title(source: Any, split: str) -> str:
    return str(source) if split == UNSPLIT else f"{source} ({split})"


def _with_shared_classes(splits: Mapping[str, ImageSet]) -> dict[str, ImageSet]:
    """The splits that have labels, all in one form and with one list of classes."""
    labelled = {name: part for name, part in splits.items() if part.labels is not None}
    several = {c for part in labelled.values() if _is_multi_label(part) for c in part.classes}
    for name, part in labelled.items():
        if several and not _is_multi_label(part):
            if not several.intersection(part.classes):
                raise SelfsupError(
                    f"Of the splits {', '.join(labelled)}, some have one label an image and some "
                    "several, and they share no class. Label them all the same way."
                )
            count = len(part.classes)
            flags = flag_table([[c] for c in range(count)], np.asarray(part.labels), count)
            labelled[name] = part.relabelled(flags, part.classes)
    classes = tuple(dict.fromkeys(c for part in labelled.values() for c in part.classes))
    return {name: match_classes(part, classes) for name, part in labelled.items()}


def _is_multi_label(images: ImageSet) -> bool:
    return images.labels is not None and images.labels.ndim == 2


def match_classes(images: ImageSet, classes: Sequence[str]) -> ImageSet:
    """`images` with labels that index `classes`, which must hold all of its own."""
    if images.labels is None or images.classes == tuple(classes):
        return images
    places = {name: place for place, name in enumerate(classes)}
    unknown = [name for name in images.classes if name not in places]
    if unknown:
        raise SelfsupError(f"The class '{unknown[0]}' is not among the {len(classes)} known ones.")
    moved = np.array([places[name] for name in images.classes], dtype=np.int64)
    if images.labels.ndim == 1:
        return images.relabelled(moved[images.labels], classes)
    if isinstance(images.labels, TagSets):
        return images.relabelled(images.labels.moved(moved, len(classes)), classes)
    # A split that lacks a column says nothing about that class.
    labels = np.full((len(images), len(classes)), -1, dtype=np.int8)
    labels[:, moved] = images.labels
    return images.relabelled(labels, classes)


def joined(parts: Sequence[ImageSet]) -> ImageSet:
    """Parts of one set, without labels. Unlike in a `Chain`, a group may span several parts."""
    whole = Chain(parts)
    if whole.groups is not None:
        own = [np.full(len(part), -1) if part.groups is None else part.groups for part in parts]
        groups = np.concatenate(own)
        whole.groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
    return whole


def class_counts(images: ImageSet) -> np.ndarray:
    """How many images each class has."""
    if images.labels is None or not images.classes:
        return np.zeros(0, dtype=np.int64)
    return np.bincount(present(images.labels)[1], minlength=len(images.classes))


def is_lopsided(counts: Sequence[int] | np.ndarray) -> bool:
    """Whether one class has nearly all images, and most of the others a single one."""
    *others, most = sorted(filter(None, counts)) or [0]
    return most >= max(20, 9 * sum(others)) and 2 * others.count(1) >= max(len(others), 1)
