"""WebDataset tar shards, indexed by offset so that images can be read in any order."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from selfsup.console import progress
from selfsup.data.dataset import Dataset
from selfsup.data.fingerprints import Fingerprint, digest
from selfsup.data.images import Chain, ImageSet
from selfsup.data.inventory import Inventory
from selfsup.data.names import class_order
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.store import tar_members
from selfsup.data.store.shard_names import shard_splits
from selfsup.data.store.stored import Arrays, StoredFile, indexed
from selfsup.data.targets.labels import Labels
from selfsup.errors import SelfsupError

_WORTH_A_NOTE = (
    *(tar_members.COMPANION, tar_members.BROKEN_LINK),
    *(tar_members.UNREAD_PICTURE, tar_members.STRAY_LABEL),
)


def _scan(file: StoredFile) -> Arrays:
    """`rows` has each image's offset, length, end of its name in `names`, and label or -1."""
    found = tar_members.read_contents(file)
    classes: dict[str, int] = {}
    rows, names = [], bytearray()
    for image in found.images:
        names += image.name.encode("utf-8", "surrogateescape")
        label = -1 if image.label is None else classes.setdefault(image.label, len(classes))
        rows.append((image.offset, image.length, len(names), label))
    left = [[name for name, why in found.unused if why == reason] for reason in _WORTH_A_NOTE]
    folders = {os.path.dirname(image.name) for image in found.images}
    return {
        "rows": np.array(rows, np.int64).reshape(-1, 4),
        "names": np.frombuffer(names, np.uint8),
        "classes": np.array(list(classes), dtype=str),
        "left": np.array(list(map(len, left))),
        "examples": np.array([names[0] if names else "" for names in left]),
        "folders": np.array(sorted(folders)[:: max(len(folders) - 1, 1)], dtype=str),
    }


class _TarSet(ImageSet):
    def __init__(self, file: StoredFile, max_pixels: int) -> None:
        self.file, self.max_pixels = file, max_pixels
        self.index = indexed("tar 2", file, _scan)

    def __len__(self) -> int:
        return len(self.index["rows"])

    def path(self, index: int) -> str:
        rows = self.index["rows"]
        name = self.index["names"][rows[index - 1, 2] if index else 0 : rows[index, 2]]
        return f"{self.file.name}/{name.tobytes().decode('utf-8', 'surrogateescape')}"

    def encoded(self, index: int) -> bytes:
        try:
            return self.file.read(*self.index["rows"][index, :2].tolist())
        except OSError as error:
            raise UnreadableImage(self.path(index), str(error.strerror)) from None

    def fingerprint(self, indices: np.ndarray) -> Fingerprint:
        places = self.index["rows"][indices, 0]
        which = digest([self.file.place, hashlib.sha256(places.tobytes()).hexdigest()])
        return Fingerprint(which, self.file.state)


def _join(shards: list[_TarSet]) -> ImageSet:
    images = Chain(shards)
    classes = class_order(name for shard in shards for name in shard.index["classes"].tolist())
    if not classes:
        return images
    places = {name: place for place, name in enumerate(classes)}
    parts = []
    for shard in shards:
        moved = np.array([*(places[name] for name in shard.index["classes"].tolist()), -1])
        parts.append(moved[shard.index["rows"][:, 3]])
    labels = np.concatenate(parts)
    if (labels < 0).any():
        raise SelfsupError(
            f"{images.path(int(labels.argmin()))} has no label, though other images do. Give "
            "every sample a .cls file, or none."
        )
    images.targets = Labels.of(labels, classes)
    return images


def _notes(shards: list[_TarSet]) -> list[str]:
    notes = []
    for place, reason in enumerate(_WORTH_A_NOTE):
        if found := [shard for shard in shards if shard.index["left"][place]]:
            count = sum(int(shard.index["left"][place]) for shard in found)
            example = f"{found[0].file.name}/{found[0].index['examples'][place]}"
            notes.append(f"Left out {count:,} member(s) such as {example}: {reason}.")
    for shard in shards:
        if len(folders := shard.index["folders"]) > 1 and not len(shard.index["classes"]):
            notes.append(
                f"Folders in a shard, such as {folders[0]}/ and {folders[1]}/ in "
                f"{shard.file.name}, are read neither as classes nor as splits. Unpack it "
                "if they are."
            )
            break
    return notes


def _account(files: Sequence[StoredFile], inventory: Inventory) -> None:
    for file in files:
        found = tar_members.read_contents(file)
        inventory.count("labels", found.labels)
        for name, reason in found.unused:
            inventory.leave(f"{file.name}/{name}", reason)


def read_tars(files: Sequence[StoredFile], max_pixels: int, root: str | None = None) -> Dataset:
    """Shards as one set or, when they were found below `root` and say so, as its splits."""
    paths = [file.name for file in files]
    notes: list[str] = []
    names = shard_splits(paths, root, notes)
    shards = [_TarSet(file, max_pixels) for file in progress(files, "Indexing shards", len(files))]
    return Dataset(
        "WebDataset shards",
        {name: _join([s for s, own in zip(shards, names) if own == name]) for name in set(names)},
        notes + _notes(shards),
        watched=[*paths, *{os.path.dirname(path) or "." for path in paths}, root or paths[0]],
        used=dict.fromkeys(paths, "shards"),
        account=functools.partial(_account, files),
    )
