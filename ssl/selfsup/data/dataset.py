"""What reading a source gives: its image sets by split, with classes matched by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from selfsup.data.images import Chain, ImageSet
from selfsup.data.inventory import Inventory
from selfsup.data.targets.labels import TagSets, flag_table, present
from selfsup.errors import SelfsupError

UNSPLIT = "all"
HELD_OUT = ("val", "valid", "test")
_ORDER = (UNSPLIT, "train", "unlabelled", *HELD_OUT)


@dataclass
class Dataset:
    """A source as it was found.

    Attributes:
        kind: What was recognised, such as "class folders".
        splits: Image sets under 'train', 'unlabelled', 'val', 'valid' and 'test', or under 'all'.
            Empty ones are dropped, and the labelled ones come to share one list of classes.
        notes: What the user should know about how it was read.
        watched: The folders and files whose change would change this result.
        partial: The source is a folder that may hold images which are in no split.
        faults: Those of the notes that `selfsup check` counts as problems.
        used: The role of each file that is read and is no image.
        unused: Why some files and folders are not read.
        account: Adds the members of files that hold several.
    """

    kind: str
    splits: dict[str, ImageSet]
    notes: list[str] = field(default_factory=list)
    watched: list[str] = field(default_factory=list)
    partial: bool = False
    faults: list[str] = field(default_factory=list)
    used: dict[str, str] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    account: Callable[[Inventory], None] | None = None

    def __post_init__(self) -> None:
        ordered = sorted(self.splits, key=_ORDER.index)
        self.splits = {name: self.splits[name] for name in ordered if len(self.splits[name])}
        labelled = {name: part for name, part in self.splits.items() if part.labels is not None}
        several = {c for part in labelled.values() if _has_several(part) for c in part.classes}
        for name, part in labelled.items():
            if several and not _has_several(part):
                if not several.intersection(part.classes):
                    raise SelfsupError(
                        f"Of the splits {', '.join(labelled)}, some have one label an image and "
                        "some several, of other classes. Label them all the same way."
                    )
                count = len(part.classes)
                flags = flag_table([[c] for c in range(count)], np.asarray(part.labels), count)
                labelled[name] = part.relabelled(flags, part.classes)
        classes = tuple(dict.fromkeys(c for part in labelled.values() for c in part.classes))
        self.splits.update({name: match_classes(part, classes) for name, part in labelled.items()})

    @classmethod
    def of_parts(cls, kind: str, splits: dict[str, ImageSet], parts: Sequence[Dataset]) -> Dataset:
        """`splits`, with all that `parts` have to say."""
        whole = cls(kind, splits)
        for part in parts:
            whole.notes += [note for note in part.notes if note not in whole.notes]
            whole.watched += part.watched
            whole.faults += part.faults
            whole.used |= part.used
            whole.unused |= part.unused
        return whole

    @property
    def classes(self) -> tuple[str, ...]:
        return next((part.classes for part in self.splits.values() if part.classes), ())


def _has_several(images: ImageSet) -> bool:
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
    """Parts of one set, without labels. Their groups keep their numbers."""
    whole = Chain(parts)
    if whole.groups is not None:
        own = [np.full(len(part), -1) if part.groups is None else part.groups for part in parts]
        groups = np.concatenate(own)
        whole.groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
    return whole


def class_counts(images: ImageSet) -> np.ndarray:
    """How many images each class has."""
    if images.labels is None:
        return np.zeros(0, dtype=np.int64)
    if images.labels.ndim == 2:
        return np.bincount(present(images.labels)[1], minlength=images.labels.shape[1])
    return np.bincount(images.labels, minlength=len(images.classes))
