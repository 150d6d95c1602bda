"""Fingerprints of files: the keys of caches, and the hold-outs in checkpoints of format 1.

Such a checkpoint has `folder/name/size/checksum` for each file, with a checksum of three parts.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_SAMPLE_BYTES = 16384
_WHOLE, _CONTENT, _PLACE = slice(0, 4), slice(1, 4), slice(0, 2)


class Fingerprint(NamedTuple):
    """Digests of which files some images come from, and of the state those files are in."""

    which: str
    state: str


def digest(parts: Iterable[object]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(f"{part}\0".encode("utf-8", "surrogateescape"))
    return hasher.hexdigest()[:32]


def file_state(path: str | os.PathLike[str]) -> str:
    """Changes when the file does. The change time catches copies that keep the old date."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _fingerprint(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            size, checksum = os.fstat(file.fileno()).st_size, 0
            for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
                checksum = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, start), checksum)
    except (OSError, ValueError):  # such as an image inside a pack
        return None
    folder, name = os.path.split(os.path.abspath(path))
    return f"{os.path.basename(folder)}/{name}/{size}/{checksum:08x}"


def _part(fingerprint: str, part: slice) -> tuple[str, ...]:
    return tuple(fingerprint.split("/")[part])


def recognise(paths: Iterable[str], known: Sequence[str], *, edited: bool = False) -> list[int]:
    """The indices in `paths` of the `known` fingerprints. Each is found at most once.

    With `edited`, a file with other bytes counts if it alone has the same folder and name.
    """
    names = {fingerprint.split("/")[1] for fingerprint in known}
    named = ((place, path) for place, path in enumerate(paths) if os.path.basename(path) in names)
    candidates = {place: found for place, path in named if (found := _fingerprint(path))}
    places, wanted = [], list(known)
    for part in (_WHOLE, _CONTENT, *[_PLACE] * edited):
        alike, missing = defaultdict(list), []
        for place, found in candidates.items():
            alike[_part(found, part)].append(place)
        for fingerprint in wanted:
            matches = alike[_part(fingerprint, part)]
            if matches and (part != _PLACE or len(matches) == 1):
                places.append(matches.pop(0))
                del candidates[places[-1]]
            else:
                missing.append(fingerprint)
        wanted = missing
    return sorted(places)
