"""What each member of a WebDataset shard is: an image, its label, or unused and why."""

from __future__ import annotations

import json
import re
import tarfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from selfsup.data.names import is_hidden, is_image_name, is_unread_picture
from selfsup.data.store.stored import StoredFile
from selfsup.errors import SelfsupError

COMPANION = "a further picture of another image's sample"
BROKEN_LINK = "a link, which is not followed"
UNREAD_PICTURE = "a picture of a type that is not read"
STRAY_LABEL = "a label of no image"

_LABEL_ENDING = re.compile(r"\.(cls|class|label|cls\.txt|json)$", re.I)
_MASK_PART = re.compile(r"mask|seg|label|depth|^gt$", re.I)
_LARGEST_LABEL = 2**20

Key = tuple[str, int]  # a name without its ending, and how often that name came before


@dataclass
class Member:
    """`sample` is the name up to its first dot, which WebDataset's files of one sample share."""

    name: str
    own: Key
    sample: Key
    offset: int
    length: int
    label: str | None = None


@dataclass
class Contents:
    """`labels` counts the members that label an image. `unused` has names and reasons."""

    images: list[Member] = field(default_factory=list)
    labels: int = 0
    unused: list[tuple[str, str]] = field(default_factory=list)


def read_contents(file: StoredFile) -> Contents:
    found = Contents()
    try:
        with file.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            pictures, labels = _sort(archive, found)
            stream.seek(archive.offset)
            # tarfile takes a cut or a damaged header for the end.
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except OSError as error:
        raise SelfsupError(f"Cannot read the shard {file.name}: {error.strerror}.") from None
    except tarfile.TarError as error:
        raise SelfsupError(
            f"The shard {file.name} is compressed, cut short or not a tar file ({error}). "
            "Decompress it, or copy it again."
        ) from None
    _pair(pictures, labels, found)
    return found


def _files(archive: tarfile.TarFile) -> Iterator[tuple[str, tuple[int, int] | None]]:
    """Each member's name, and the offset and length of its content if it has any."""
    places: dict[str, tuple[int, int] | None] = {}
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every one
        name = member.name.removeprefix("./")
        if member.isreg():
            places[name] = member.offset_data, member.size
        elif member.islnk():  # tar stores the second name of one file as a link to the first
            places[name] = places.get(member.linkname.removeprefix("./"))
        if not member.isdir():
            yield name, places.get(name)


def _sort(archive: tarfile.TarFile, found: Contents) -> tuple[list[Member], list[Member]]:
    pictures: list[Member] = []
    labels: list[Member] = []
    # Class folders that each count from 0, joined without their folders, repeat their names.
    seen: dict[str, set[str]] = {}
    repeats: Counter[str] = Counter()
    last = ""
    for name, place in _files(archive):
        folder, slash, base = name.rpartition("/")
        ending = _LABEL_ENDING.search(name)
        if any(is_hidden(part) for part in name.split("/") if part not in (".", "..")):
            found.unused.append((name, "hidden"))
        elif place is None:
            found.unused.append((name, BROKEN_LINK))
        elif ending is None and not is_image_name(base):
            why = UNREAD_PICTURE if is_unread_picture(base) else "neither an image nor a label"
            found.unused.append((name, why))
        else:
            own = name[: ending.start()] if ending else name.rpartition(".")[0]
            sample = folder + slash + base.partition(".")[0]
            part = name[len(sample) :] if ending or name.endswith(".npy") else own[len(sample) :]
            if part in seen.setdefault(sample, set()) and (sample != last or name in seen[sample]):
                seen[sample].clear()
                repeats[sample] += 1
            seen[sample].update((part, name))
            last, turn = sample, repeats[sample]
            member = Member(name, (own, turn), (sample, turn), *place)
            if ending is None:
                pictures.append(member)
            elif (label := _label(archive, member)) is None:
                found.unused.append((name, "holds no label"))
            else:
                member.label = label
                labels.append(member)
    return pictures, labels


def _label(archive: tarfile.TarFile, member: Member) -> str | None:
    if member.length > _LARGEST_LABEL:
        return None
    assert archive.fileobj is not None
    archive.fileobj.seek(member.offset)
    text = archive.fileobj.read(member.length).decode("utf-8-sig", "backslashreplace").strip()
    if member.name.lower().endswith(".json"):
        try:
            record = json.loads(text)
            value = next(record[key] for key in ("cls", "label", "class") if key in record)
        except (ValueError, TypeError, StopIteration, RecursionError):
            return None
        text = str(value) if isinstance(value, int | str) else ""
    return None if text in ("", "-1") else unicodedata.normalize("NFC", text)


def _pair(pictures: list[Member], labels: list[Member], found: Contents) -> None:
    by_key: dict[Key, Member] = {}
    for label in sorted(labels, key=lambda member: member.name.lower().endswith(".json")):
        if by_key.setdefault(label.own, label) is not label:
            found.unused.append((label.name, "its image has another label file"))
    arrays = {image.name for image in pictures if image.name.lower().endswith(".npy")}
    plain = {i.sample for i in pictures if i.own == i.sample and i.name not in arrays}
    photographed = {image.sample for image in pictures if not _MASK_PART.search(_part(image))}
    used = set()
    for image in pictures:
        # `1.mask.png` accompanies `1.jpg`, but `cat.2.jpg` is one of a numbered series.
        part = _part(image)
        is_array = image.name in arrays
        is_further = image.sample in plain and (part.isalpha() or is_array)
        is_mask = image.sample in photographed and _MASK_PART.search(part)
        if (is_further or is_mask) and (image.own not in by_key or is_array):
            found.unused.append((image.name, COMPANION))
            continue
        # `a.jpg.cls` is how some tools name the label of `a.jpg`.
        keys = (image.own, (image.name, image.own[1]), image.sample)
        if key := next((key for key in keys if key in by_key), None):
            image.label = by_key[key].label
            used.add(key)
        found.images.append(image)
    found.labels = len(used)
    found.unused += [(label.name, STRAY_LABEL) for key, label in by_key.items() if key not in used]


def _part(image: Member) -> str:
    return image.own[0][len(image.sample[0]) + 1 :]
