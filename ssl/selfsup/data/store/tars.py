"""WebDataset tar shards, indexed by offset so that images can be read in any order."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from selfsup.console import progress
from selfsup.data.dataset import Dataset
from selfsup.data.fingerprints import Fingerprint
from selfsup.data.images import Chain, ImageSet
from selfsup.data.inventory import Inventory
from selfsup.data.names import class_order
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.store.stored import Arrays, StoredFile, indexed
from selfsup.data.store.tar_members import WORTH_A_NOTE, read_contents
from selfsup.data.targets.labels import Labels
from selfsup.errors import SelfsupError


def _scan(file: StoredFile) -> Arrays:
    """The shard's index. The last three arrays are only for notes.

    A row has an image's offset, its length, the end of its name in `names`, and its label or -1.
    """
    found = read_contents(file)
    classes: dict[str, int] = {}
    rows, names = [], bytearray()
    for image in found.images:
        names += image.name.encode("utf-8", "surrogateescape")
        label = -1 if image.label is None else classes.setdefault(image.label, len(classes))
        rows.append((image.offset, image.length, len(names), label))
    unused = [[name for name, why in found.unused if why == reason] for reason in WORTH_A_NOTE]
    folders = {os.path.dirname(image.name) for image in found.images}
    return {
        "rows": np.array(rows, np.int64).reshape(-1, 4),
        "names": np.frombuffer(names, np.uint8),
        "classes": np.array(list(classes), dtype=str),
        "unused_counts": np.array(list(map(len, unused))),
        "unused_examples": np.array([names[0] if names else "" for names in unused]),
        "folders": np.array(sorted(folders)[-2:], dtype=str),
    }


class _TarSet(ImageSet):
    def __init__(self, file: StoredFile, max_pixels: int) -> None:
        self.file, self.max_pixels = file, max_pixels
        self.index = indexed("tar 3", file, _scan)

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
        return self.file.fingerprint(self.index["rows"][indices, 0])


def _join(shards: list[_TarSet]) -> ImageSet:
    """The shards as one set, with their classes matched by name."""
    images = Chain(shards)
    classes = class_order(name for shard in shards for name in shard.index["classes"].tolist())
    if not classes:
        return images
    places = {name: place for place, name in enumerate(classes)}
    parts = []
    for shard in shards:
        renumbered = np.array([*(places[name] for name in shard.index["classes"].tolist()), -1])
        parts.append(renumbered[shard.index["rows"][:, 3]])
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
    for place, reason in enumerate(WORTH_A_NOTE):
        if found := [shard for shard in shards if shard.index["unused_counts"][place]]:
            count = sum(int(shard.index["unused_counts"][place]) for shard in found)
            example = f"{found[0].file.name}/{found[0].index['unused_examples'][place]}"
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
        found = read_contents(file)
        inventory.count("labels", found.labels)
        for name, reason in found.unused:
            inventory.leave(f"{file.name}/{name}", reason)


def read_tars(splits: Mapping[str, Sequence[StoredFile]], max_pixels: int) -> Dataset:
    files = [file for own in splits.values() for file in own]
    shards = {f: _TarSet(f, max_pixels) for f in progress(files, "Indexing shards", len(files))}
    return Dataset(
        "WebDataset shards",
        {name: _join([shards[file] for file in own]) for name, own in splits.items()},
        _notes(list(shards.values())),
        used={file.name: "shards" for file in files},
        account=functools.partial(_account, files),
    )
