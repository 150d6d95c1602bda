"""Where the images that a table names are."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from selfsup.data.fingerprints import file_state
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.names import NameTable, is_table_folder, is_url, split_name
from selfsup.data.readers import files
from selfsup.data.readers.lists.cells import clean
from selfsup.data.readers.lists.parquet_table import parquet_table
from selfsup.data.readers.lists.table import SUFFIXES, NoList, Table, has_ending, open_table
from selfsup.data.readers.texts import Texts
from selfsup.data.store.remote import UrlSet
from selfsup.data.store.stored import StoredFile
from selfsup.errors import SelfsupError

_TRIED = 20


def file_name(cell: str) -> str:
    return clean(cell).replace("\\", "/").removeprefix("./")


class Places:
    """Finds a table's images: in the usual folders or, failing that, by their names.

    Attributes:
        name: What messages call the table.
        root: The folder that the results of `locate` start from, once `settle` has chosen it.
    """

    def __init__(self, path: str, root: str | None, texts: Texts, urls: bool = True) -> None:
        self.path, self.name, self.texts, self._urls = path, path, texts, urls
        folder, stem = os.path.dirname(path) or ".", os.path.splitext(os.path.basename(path))[0]
        split = next(filter(split_name, re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", stem)), stem)
        above, own = os.path.split(os.path.abspath(folder))
        is_aside = is_table_folder(own)
        is_doubled = is_aside and os.path.basename(above) == own  # `meta/meta`, as Kaggle unpacks
        parent = os.path.normpath(os.path.join(folder, "../.." if is_doubled else ".."))
        inner = ["", stem, split, "images", f"{split}_images", "JPEGImages"]
        if split_name(split) and stem != split:  # `trainLabels.csv` is about `train/`
            inner.insert(0, split)
        near = [os.path.join(base, name) for base in (folder, parent) for name in inner]
        usual = dict.fromkeys(map(os.path.normpath, [*near, "."] if root is None else [root]))
        self._usual = list(filter(os.path.isdir, usual))
        self.root = root or (parent if is_aside else folder)
        self._split = split_name(split)
        self._by_name = False
        self._stems = functools.cache(_stems)
        self._homes: Counter[str] = Counter()
        if root is not None and not os.path.isdir(root):
            raise SelfsupError(f"The root of {path}, {root}, is not a folder.")

    def open(self, words: bool = False) -> Table:
        if self.name.lower().endswith(".parquet"):
            self._by_name = True
            return parquet_table([StoredFile(self.path)])
        try:
            return open_table(self.path, self.texts, self.has, self.name, words)
        except NoList:
            self._by_name = True
        try:
            return open_table(self.path, self.texts, self.has, self.name, words)
        except NoList as error:
            if not str(error).endswith("below it"):
                raise
            raise NoList(f"{error} name an image in {self.root}. {self._advice()}") from None

    def has(self, cell: str) -> bool:
        name = file_name(cell)
        if is_url(name) or not name:
            return is_url(name) and self._urls
        if any(self._in(root, name) for root in self._usual):
            return True
        return self._by_name and bool(self._namesakes(name))

    def settle(self, table: Table, column: int) -> Callable[[str], str | None]:
        """Choose the root. The result gives a cell's file, or None if it seems to name none."""
        names = list(map(file_name, filter(None, table.column(column))))
        if names and is_url(names[0]) and self._urls:
            return lambda cell: file_name(cell) or None
        tried = names[:: len(names) // _TRIED + 1]
        counts = [sum(bool(self._in(root, name)) for name in tried) for root in self._usual]
        if any(counts):
            self.root = self._usual[counts.index(max(counts))]
            return self._at_root
        if any(map(self._namesakes, tried)):
            return self._anywhere
        raise self._not_found(table, names)

    def _not_found(self, table: Table, names: list[str]) -> NoList:
        first = f"'{names[0]}'" if names else "its image"
        return NoList(
            f"{table.name}, line {table.sample[0][0]}: cannot find {first} or the images after it "
            f"in {self.root}. {self._advice()}"
        )

    def images(self, names: NameTable, max_pixels: int) -> ImageSet:
        if len(names) and is_url(names[0]):
            return UrlSet(names, self.root, file_state(self.path), max_pixels)
        return FileSet(names, self.root, max_pixels=max_pixels)

    @property
    def notes(self) -> list[str]:
        homes = [os.path.join(self.root, home, "") for home, _ in self._homes.most_common()]
        shown = ", ".join(homes[:3]) + (f" and {len(homes) - 3:,} more" if len(homes) > 3 else "")
        return [f"Found the images of {self.path} by name, in {shown}."] if homes else []

    def _advice(self) -> str:
        source = f"dict(type='ImageList', path={self.name!r}, root='FOLDER')"
        return f'State the folder that its names start from: --cfg-options "data.source={source}"'

    def _in(self, root: str, name: str) -> str | None:
        """The file in `root` that a name, or an id without its extension, stands for."""
        for spelling in self._spellings(name):
            if not has_ending(name):
                folder, base = os.path.split(spelling)
                if found := self._stems(os.path.join(root, folder)).get(base):
                    return os.path.join(folder, found)
            if os.path.isfile(os.path.join(root, spelling)):
                return spelling
        return None

    def _spellings(self, name: str) -> list[str]:
        """macOS stores accents apart from their letters, and old disks have no UTF-8 names."""
        if name.isascii():
            return [name]
        raw = name.encode(self.texts.opened.get(self.path, "utf-8"), "replace")
        forms = (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return list(dict.fromkeys([name, *forms, os.fsdecode(raw)]))

    def _at_root(self, cell: str) -> str | None:
        name = file_name(cell)
        if not has_ending(name):
            return self._in(self.root, name) if name else None
        return name if name.isascii() else self._in(self.root, name) or name

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for prefix, listing in files.walk(self.root, lister=files.look_into):
            for name in filter(has_ending, listing.files):
                found.setdefault(_stem(name), []).append(prefix + name)
        return found

    def _namesakes(self, name: str) -> list[str]:
        """The files whose path ends in `name`, or is the end of a `name` from another machine."""
        base, found = name.rpartition("/")[2], []
        for path in self._index.get(_stem(base), ()):
            own = path if has_ending(name) else path.rpartition(".")[0]
            if f"/{own}".endswith(f"/{name.lstrip('/')}") or name.endswith(f"/{own}"):
                found.append(path)
        if len(found) > 1 and self._split:
            parts = {path: re.split(r"[^a-z]+", os.path.dirname(path).lower()) for path in found}
            found = [path for path in found if self._split in map(split_name, parts[path])] or found
        return found

    def _anywhere(self, cell: str) -> str | None:
        name = file_name(cell)
        found = self._namesakes(name)
        if len(found) > 1:
            raise SelfsupError(
                f"'{name}' in {self.path} could be {found[0]} or {found[1]}. {self._advice()}"
            )
        if not found:
            return name if has_ending(name) else None
        self._homes[os.path.dirname(found[0])] += 1
        return found[0]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_ending(name) else name


def _stems(folder: str) -> dict[str, str]:
    """A folder's images by id. Of `1.jpg` and `1.png`, the JPEG counts."""
    names = filter(has_ending, files.look_into(folder).files)
    ranked = sorted(names, key=lambda name: -SUFFIXES.index(name[name.rfind(".") :].lower()))
    return {_stem(name): name for name in ranked}
