"""Where the images of a list are, when the list or its root is a URL."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable

from selfsup.data.fingerprints import file_state
from selfsup.data.images import ImageSet
from selfsup.data.names import NameTable, is_url
from selfsup.data.readers.lists.cells import title
from selfsup.data.readers.lists.places import Places, file_name
from selfsup.data.readers.lists.table import Table, has_ending
from selfsup.data.readers.lists.titles import LABEL_TITLES, PATH_TITLES
from selfsup.data.readers.texts import Texts
from selfsup.data.store import remote

_ID_ENDINGS = (".jpg", ".png", ".jpeg", ".tif", "")
_TRIED = 3


class RemotePlaces(Places):
    """Each look is a request, so it tries fewer folders, and never searches by name."""

    def __init__(self, path: str, root: str | None, texts: Texts) -> None:
        file = remote.RemoteFile(path) if is_url(path) else None
        super().__init__(file.download() if file else path, None, texts)
        self.name, self._state = path, file.state if file else file_state(path)
        folder, _, name = path.rpartition("/")
        usual = [folder, f"{folder}/{os.path.splitext(name)[0]}", f"{folder}/images"]
        usual += [folder.rpartition("/")[0]] if folder.count("/") > 2 else []
        self._usual = [root.rstrip("/")] if root else usual
        self.root = self._usual[0]
        self._exists = functools.cache(remote.exists)

    def _place(self, name: str) -> tuple[str, str] | None:
        """The root, and the ending to add."""
        places = itertools.product(self._usual, ("",) if has_ending(name) else _ID_ENDINGS)
        return next((p for p in places if self._exists(f"{p[0]}/{name}{p[1]}")), None)

    def has(self, cell: str) -> bool:
        name = file_name(cell)
        if is_url(name) or title(name) in ("", *PATH_TITLES, *LABEL_TITLES):
            return is_url(name)
        return (has_ending(name) or not set(name) & set("\t,;|")) and bool(self._place(name))

    def settle(self, table: Table, column: int) -> Callable[[str], str | None]:
        names = list(map(file_name, filter(None, table.column(column))))
        if names and is_url(names[0]):
            return lambda cell: file_name(cell) or None
        place = next(filter(None, map(self._place, names[:_TRIED])), None)
        if place is None:
            raise self._not_found(table, names)
        self.root, ending = place
        return lambda cell: name if has_ending(name := file_name(cell) + ending) else None

    def images(self, names: NameTable, max_pixels: int) -> ImageSet:
        return remote.UrlSet(names, self.root, self._state, max_pixels)
