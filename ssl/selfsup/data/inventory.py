"""Accounts for every file of a set: used as what, or unused and why."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from selfsup.data import names
from selfsup.data.readers import files

UNNAMED = "an image that no split, list or annotation names"
STRAY_TABLE = "a table or text that is no part of this layout"

_TABLES = (*names.TABLE_SUFFIXES, ".parquet", ".xlsx", ".xls", ".ods", ".mat")
_PART = re.compile(r"#(frame|x|t)=[^/]*$")  # a frame or tile of a file
_ANNOTATIONS = (".json", ".xml", ".yaml", ".yml", ".geojson")


class Inventory:
    """Files by role or by the reason why they are not used."""

    def __init__(self) -> None:
        self._roles: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._unused: dict[str, list[str]] = {}

    def use(self, paths: Iterable[str], role: str) -> None:
        for path in map(os.path.abspath, paths):
            path = _PART.sub("", path)
            self._roles.setdefault(path, role)

    def count(self, role: str, count: int) -> None:
        """For what has no path of its own on disk."""
        self._counts[role] += count

    def leave(self, path: str, reason: str) -> None:
        self._unused.setdefault(reason, []).append(path)

    def cover(self, folder: str, reasons: Mapping[str, str]) -> None:
        """Add the files below `folder` that have no role. `reasons` are of files or folders."""
        known = {os.path.abspath(path): reason for path, reason in reasons.items()}
        lister = functools.partial(files.list_folder, hidden=True)
        inherited: dict[str, str | None] = {}
        for prefix, found in files.walk(folder, lister=lister):
            home = os.path.abspath(os.path.join(folder, prefix))
            inherited[home] = why = known.get(home) or inherited.get(os.path.dirname(home))
            for name in list(filter(names.is_hidden, found.folders)):
                found.folders.remove(name)
                self.leave(os.path.join(folder, prefix, name, ""), "hidden")
            for name in set(found.files).difference(names.preferred(found.files)):
                known[os.path.join(home, name)] = "another form of the image beside it"
            for name in found.files:
                if (path := os.path.join(home, name)) not in self._roles:
                    reason = "hidden" if names.is_hidden(name) else known.get(path) or why
                    self.leave(os.path.join(folder, prefix, name), reason or _reason(name))

    def report(self) -> dict[str, Any]:
        used = Counter(self._roles.values()) + self._counts
        return {"used": dict(used), "unused": self._unused}


def _reason(name: str) -> str:
    if name.lower().endswith(".npy"):
        return "an array beside images"
    if names.is_image_name(name):
        return UNNAMED
    if names.is_unread_picture(name):
        return "a picture of a type that is not read"
    if names.is_video_name(name):
        return "a video, which data.frame_interval would add"
    if name.lower().endswith((*names.ARCHIVE_SUFFIXES, ".tar")):
        return "an archive, which must be unpacked first"
    if names.is_document(name):
        return "a document"
    if name.lower().endswith(_TABLES):
        return STRAY_TABLE
    if name.lower().endswith(_ANNOTATIONS):
        return "annotations or settings that are no part of this layout"
    return "not an image"
