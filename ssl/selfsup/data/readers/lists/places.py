"""Where the images that a table names are."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from selfsup.console import quoted
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.names import NameTable, is_image_folder, is_table_folder, is_url, split_name
from selfsup.data.readers import files
from selfsup.data.readers.lists.cells import KNOWN_TITLES, clean, title
from selfsup.data.readers.lists.parquet_table import parquet_table
from selfsup.data.readers.lists.stated import Stated, line_to_paste, named_columns
from selfsup.data.readers.lists.table import SUFFIXES, NoList, Table, has_suffix, read_table
from selfsup.data.readers.texts import Texts
from selfsup.data.store import remote
from selfsup.data.store.stored import StoredFile
from selfsup.errors import SelfsupError

Locate = Callable[[str], str | None]  # a cell's file, or None if it names none

_TRIED = 20
# macOS stores accents apart from their letters, so names are compared in one form.
_composed = functools.partial(unicodedata.normalize, "NFC")


def file_name(cell: str) -> str:
    return clean(cell).replace("\\", "/").removeprefix("./")


class Places:
    """Finds a table's images: in the usual folders or, failing that, by their names.

    Attributes:
        name: What messages call the table.
        root: The folder that the located files start from, once `settle` has chosen it.
    """

    def __init__(self, path: str, root: str | None, texts: Texts, urls: bool = True) -> None:
        if root is not None and not os.path.isdir(root):
            raise SelfsupError(f"The root of {path}, {root}, is not a folder.")
        self.path, self.name, self.texts, self._urls = path, path, texts, urls
        folder, stem = os.path.dirname(path) or ".", os.path.splitext(os.path.basename(path))[0]
        split = next(filter(split_name, re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", stem)), stem)
        inner = ["", stem, "images", f"{split}_images", "JPEGImages"]
        if split != stem:  # `trainLabels.csv` is about `train/`
            inner.insert(0, split)
        near = [os.path.join(folder, up, name) for up in ("", "..") for name in inner]
        usual = dict.fromkeys(map(os.path.normpath, [*near, "."] if root is None else [root]))
        self._usual = list(filter(os.path.isdir, usual))
        while is_table_folder(os.path.basename(os.path.abspath(folder))):
            folder = os.path.normpath(os.path.join(folder, ".."))
        self.root, self._split = root or folder, split_name(split)
        self._listings: dict[tuple[str, str], dict[str, str]] = {}
        self._homes: Counter[str] = Counter()
        self._start = self.root

    def of_masks(self) -> Places:
        """For a column of masks, whose names may start from `masks/`, and never from `images/`."""
        places = copy.copy(self)
        usual = [root for root in self._usual if not is_image_folder(os.path.basename(root))]
        places._usual = [*(os.path.join(root, "masks") for root in usual[:1]), *usual, self.root]
        places.root, places._homes = self._start, Counter()
        return places

    def open(self, stated: Stated) -> Table:
        if self.name.lower().endswith(".parquet"):
            return parquet_table([StoredFile(self.path)])
        at = stated["path"] if isinstance(stated.get("path"), int) else 0
        # A numbered column is one word, unless a `separator` says that it holds several labels.
        least = at + 1 + ("separator" in stated)
        words = any(isinstance(name, int) and name >= least for name in named_columns(stated))
        return read_table(self.path, self.texts, self.name, lambda r: self.find(r)[0], at, words)

    def find(self, rows: list[list[str]]) -> tuple[int | None, list[int]]:
        """The first of `rows` that names an image, and the columns in which it does."""
        tests = (lambda name: has_suffix(name) and not is_url(name), self._is_near, self._namesakes)
        for test, (row, cells) in itertools.product(tests, enumerate(rows[:_TRIED])):
            if found := [c for c, name in enumerate(map(file_name, cells)) if name and test(name)]:
                # A URL beside a file's name only says where the file came from.
                return row, [c for c in found if not is_url(cells[c])] or found
        return None, []

    def settle(self, table: Table, column: int) -> Locate:
        """Choose the root, by where the first images of `column` are."""
        names = list(map(file_name, filter(None, table.column(column))))
        if names and is_url(names[0]) and self._urls:
            return lambda cell: file_name(cell) or None
        if locate := self._choose_root(names):
            return locate
        first = names[0] if names else ""
        source = f"dict(type='ImageList', path={self.name!r}, root='FOLDER')"
        columns = line_to_paste(path=1, label=0)
        raise NoList(
            f"{table.name}, line {table.sample[0][0]}: cannot find '{first}' or the images after "
            f"it in {self.root}. State the folder that its names start from: --cfg-options "
            + quoted(f"data.source={source}")
            + (f" If a label comes before each name, state: {columns}" if " " in first else "")
        )

    def images(self, names: NameTable, max_pixels: int) -> ImageSet:
        if len(names) and is_url(names[0]):
            return remote.UrlSet(names, self.root, max_pixels)
        return FileSet(names, self.root, max_pixels=max_pixels)

    @property
    def notes(self) -> list[str]:
        homes = [os.path.join(self.root, home, "") for home, _ in self._homes.most_common()]
        shown = ", ".join(homes[:3]) + (f" and {len(homes) - 3:,} more" if len(homes) > 3 else "")
        return [f"Found the images of {self.path} by name, in {shown}."] if homes else []

    def _choose_root(self, names: list[str]) -> Locate | None:
        tried = names[:: len(names) // _TRIED + 1]
        counts = [sum(bool(self._in(root, name)) for name in tried) for root in self._usual]
        if any(counts):
            self.root = self._usual[counts.index(max(counts))]
            return self._at_root
        return self._by_name if any(map(self._namesakes, tried)) else None

    def _is_near(self, name: str) -> bool:
        return self._urls if is_url(name) else any(self._in(root, name) for root in self._usual)

    def _in(self, root: str, name: str) -> str | None:
        """The file in `root` that a name, or an id without its suffix, stands for."""
        if has_suffix(name) and os.path.isfile(os.path.join(root, name)):
            return name
        return self._listed(root, name)

    def _listed(self, root: str, name: str, mark: str = "") -> str | None:
        """As `_in`, from one listing of each folder. With the `mark` '/' it finds a subfolder."""
        folder, base = os.path.split(name)
        if (known := self._listings.get((root, folder))) is None:
            stored = folder if folder.isascii() else self._listed(root, folder, "/") or folder
            listing = files.look_into(os.path.join(root, stored))
            images = sorted(filter(has_suffix, listing.files), key=_suffix_rank, reverse=True)
            names = {own: own for own in listing.files} | {_stem(own): own for own in images}
            names |= {f"{own}/": own for own in listing.folders}
            known = {_composed(key): os.path.join(stored, own) for key, own in names.items()}
            self._listings[root, folder] = known
        return known.get(_composed(base) + mark)

    def _at_root(self, cell: str) -> str | None:
        if not has_suffix(name := file_name(cell)):
            return self._listed(self.root, name)
        return name if name.isascii() else self._listed(self.root, name) or name

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for prefix, listing in files.walk(self.root, lister=files.look_into):
            for name in filter(has_suffix, listing.files):
                found.setdefault(_stem(name), []).append(prefix + name)
        return found

    def _namesakes(self, name: str) -> list[str]:
        """The files whose path ends in `name`, or is the end of a `name` from another machine."""
        found = []
        for path in self._index.get(_stem(name.rpartition("/")[2]), ()):
            own = path if has_suffix(name) else _stem(path)
            if f"/{own}".endswith(f"/{name.lstrip('/')}") or name.endswith(f"/{own}"):
                found.append(path)
        if len(found) > 1 and self._split:  # `train.csv` is about `jpg/train/`
            parts = {path: re.split(r"[^a-z]+", os.path.dirname(path).lower()) for path in found}
            found = [path for path in found if self._split in map(split_name, parts[path])] or found
        return found

    def _by_name(self, cell: str) -> str | None:
        found = self._namesakes(name := file_name(cell))
        if len(found) > 1:
            source = f"data.source=dict(type='ImageList', path={self.name!r}, root='FOLDER')"
            raise SelfsupError(
                f"'{name}' in {self.path} could be {found[0]} or {found[1]}. State the folder: "
                f"--cfg-options {quoted(source)}"
            )
        if not found:
            return name if has_suffix(name) else None
        self._homes[os.path.dirname(found[0])] += 1
        return found[0]


class RemotePlaces(Places):
    """For a list or a root at a URL. Each look is a request, so it never searches by name."""

    def __init__(self, path: str, root: str | None, texts: Texts) -> None:
        file = remote.RemoteFile(path) if is_url(path) else None
        super().__init__(file.download() if file else path, None, texts)
        self.name = file.name if file else path
        folder, _, name = self.name.rpartition("/")
        usual = [folder, f"{folder}/{os.path.splitext(name)[0]}", f"{folder}/images"]
        usual += [folder.rpartition("/")[0]] if folder.count("/") > 2 else []
        self._usual = [root.rstrip("/")] if root else usual
        self.root, self._start, self._index = self._usual[0], self._usual[0], {}
        self._exists = functools.cache(remote.exists)

    def images(self, names: NameTable, max_pixels: int) -> ImageSet:
        return remote.UrlSet(names, self.root, max_pixels)

    def _choose_root(self, names: list[str]) -> Locate | None:
        for name, root in itertools.product(names[:3], self._usual):
            if found := self._in(root, name):
                self.root, suffix = root, found.removeprefix(name)
                return lambda cell: own if has_suffix(own := file_name(cell) + suffix) else None
        return None

    def _in(self, root: str, name: str) -> str | None:
        if title(name) in KNOWN_TITLES:
            return None
        suffixes = ("",) if has_suffix(name) else (".jpg", ".png", ".jpeg", ".tif", "")
        names = (name + end for end in suffixes)
        return next((own for own in names if self._exists(remote.joined(root, own))), None)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_suffix(name) else name


def _suffix_rank(name: str) -> int:
    """Of `1.jpg` and `1.png`, the id `1` means the first in SUFFIXES."""
    return SUFFIXES.index(name[name.rfind(".") :].lower())
