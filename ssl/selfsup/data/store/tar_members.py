"""Sorts the members of a WebDataset shard into images, their labels, and unused files."""

from __future__ import annotations

import itertools
import json
import re
import tarfile
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from typing import BinaryIO

from selfsup.data.names import is_hidden, is_image_name, is_unread_picture
from selfsup.data.store.stored import StoredFile
from selfsup.errors import SelfsupError

_COMPANION = "a further picture of another image's sample"
_LINK = "a link, which is not followed"
_UNREAD_PICTURE = "a picture of a type that is not read"
_STRAY_LABEL = "a label of no image"
WORTH_A_NOTE = (_COMPANION, _LINK, _UNREAD_PICTURE, _STRAY_LABEL)

_LABEL_ENDING = re.compile(r"\.(cls|class|label|cls\.txt|json)$", re.I)
_MASK_PART = re.compile(r"mask|seg|label|depth|^gt$", re.I)
_LARGEST_LABEL = 2**20


@dataclass
class Member:
    name: str
    offset: int
    length: int
    label: str | None = None


@dataclass
class Contents:
    """`labels` counts the members that label an image. `unused` has (name, reason) pairs."""

    images: list[Member] = field(default_factory=list)
    labels: int = 0
    unused: list[tuple[str, str]] = field(default_factory=list)


def read_contents(file: StoredFile) -> Contents:
    found = Contents()
    try:
        with file.open() as stream:
            pictures, labels = _read_members(stream, found.unused)
    except OSError as error:
        raise SelfsupError(f"Cannot read the shard {file.name}: {error.strerror}.") from None
    except tarfile.TarError as error:
        raise SelfsupError(
            f"The shard {file.name} is compressed, cut short or not a tar file ({error}). "
            "Decompress it, or copy it again."
        ) from None
    _pair(file.name, pictures, labels, found)
    return found


def _read_members(
    stream: BinaryIO, unused: list[tuple[str, str]]
) -> tuple[list[Member], list[Member]]:
    """The pictures and the label files. All other members are added to `unused`."""
    pictures, labels, spans = [], [], {}
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while (info := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps every header
            name, target = info.name.removeprefix("./"), info.linkname.removeprefix("./")
            if info.isdir():
                continue
            if info.isreg():
                spans[name] = info.offset_data, info.size
            elif info.islnk() and target in spans:  # a hard link: a second name for one file
                spans[name] = spans[target]
            if any(is_hidden(part) for part in name.split("/") if part not in (".", "..")):
                unused.append((name, "hidden"))
            elif name not in spans:
                unused.append((name, _LINK))
            elif is_image_name(name):
                pictures.append(Member(name, *spans[name]))
            elif not _LABEL_ENDING.search(name):
                why = _UNREAD_PICTURE if is_unread_picture(name) else "neither an image nor a label"
                unused.append((name, why))
            elif label := _read_label(stream, name, *spans[name]):
                labels.append(Member(name, *spans[name], label))
            else:
                unused.append((name, "holds no label"))
        stream.seek(archive.offset)
        # tarfile takes a cut or a damaged header for the end of the archive.
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
    return pictures, labels


def _read_label(stream: BinaryIO, name: str, offset: int, length: int) -> str | None:
    if length > _LARGEST_LABEL:
        return None
    stream.seek(offset)
    text = stream.read(length).decode("utf-8-sig", "backslashreplace").strip()
    if name.lower().endswith(".json"):
        try:
            record = json.loads(text)
            value = next(record[key] for key in ("cls", "label", "class") if key in record)
        except (ValueError, TypeError, StopIteration, RecursionError):
            return None
        text = str(value) if isinstance(value, int | str) else ""
    return None if text == "-1" else unicodedata.normalize("NFC", text)


def _split_name(name: str) -> tuple[str, str, bool]:
    """`a/1.mask.png` as its sample `a/1`, its part `mask`, and whether it is a .npy array."""
    folder, slash, base = name.rpartition("/")
    sample, _, part = base.rpartition(".")[0].partition(".")
    return folder + slash + sample, part, name.lower().endswith(".npy")


def _pair(shard: str, pictures: list[Member], labels: list[Member], found: Contents) -> None:
    """Leave out each sample's extra pictures, and give the others their labels."""
    # A stem has several labels where shards that each count from 0 were joined into one.
    by_stem: dict[str, list[Member]] = {}
    for label in sorted(labels, key=lambda member: member.name.lower().endswith(".json")):
        same_stem = by_stem.setdefault(_LABEL_ENDING.sub("", label.name), [])
        if same_stem and same_stem[0].name != label.name:
            found.unused.append((label.name, "its image has another label file"))
        else:
            same_stem.append(label)
    names = [_split_name(picture.name) for picture in pictures]
    has_main = {sample for sample, part, is_array in names if not part and not is_array}
    has_photo = {sample for sample, part, _ in names if not _MASK_PART.search(part)}
    labelled = defaultdict(list)
    for picture, (sample, part, is_array) in zip(pictures, names):
        stem = picture.name.rpartition(".")[0]
        # `1.mask.png` belongs to `1.jpg`, but `cat.2.jpg` is one of a numbered series.
        is_extra = sample in has_main and (part.isalpha() or is_array)
        is_mask = sample in has_photo and _MASK_PART.search(part)
        if (is_extra or is_mask) and (stem not in by_stem or is_array):
            found.unused.append((picture.name, _COMPANION))
            continue
        found.images.append(picture)
        # The label of `a.rgb.jpg` is in `a.rgb.cls`, `a.rgb.jpg.cls` or `a.cls`.
        key = next((key for key in (stem, picture.name, sample) if key in by_stem), None)
        labelled[key].append(picture)
    for stem, own in by_stem.items():
        images = labelled[stem]
        if not images:
            found.unused += [(label.name, _STRAY_LABEL) for label in own]
            continue
        names_repeat = len(own) > 1 or len({image.name for image in images}) < len(images)
        if names_repeat and len(own) != len(images):
            raise SelfsupError(
                f"{shard} has {len(images)} image(s) and {len(own)} label(s) named {stem}, so they "
                "cannot be paired. Give each sample a name of its own."
            )
        found.labels += len(own)
        for image, label in zip(images, itertools.cycle(own)):
            image.label = label.label
