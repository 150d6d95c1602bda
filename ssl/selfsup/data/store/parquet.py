"""Images inside Parquet files, as Hugging Face data sets store them."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.console import progress
from selfsup.data.dataset import UNSPLIT, Dataset
from selfsup.data.fingerprints import Fingerprint, digest
from selfsup.data.images import Chain, ImageSet
from selfsup.data.names import NameTable
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.readers.lists.cells import MASK_TITLES, title
from selfsup.data.readers.lists.columns import find_columns
from selfsup.data.readers.lists.entries import Entries
from selfsup.data.readers.lists.parquet_table import (
    class_names,
    image_columns,
    opened,
    parquet_table,
)
from selfsup.data.readers.lists.read import join_lists
from selfsup.data.readers.lists.stated import checked, line_to_paste
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache_folder import cache_folder, locked, make_room_for
from selfsup.data.store.stored import StoredFile
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.atomic import atomic_path

_USUAL_COLUMNS = ("image", "img", "jpg", "png", "pixel_values")  # as Hugging Face names them
_ROW_BYTES = 24  # of a copy's table: offset, length and checksum


def _leaf(column: Any) -> Any:
    """The column's values. A struct column, such as Hugging Face's, is read with one field."""
    return column.flatten()[0] if column.type.num_fields else column


@functools.lru_cache(maxsize=2)
def _row_group(file: StoredFile, field: str, group: int) -> Any:
    with opened(file) as parquet:
        return _leaf(parquet.read_row_group(group, [field], use_threads=False).column(0))


class _ParquetSet(ImageSet):
    """One file. Parquet can only read whole row groups, so its images are copied to the cache.

    The copy has the image files end to end, then a table with a row for each.
    """

    def __init__(self, file: StoredFile, field: str, max_pixels: int) -> None:
        self.file, self._field, self.max_pixels = file, field, max_pixels
        self.copy = cache_folder() / f"{digest([file.place, file.state, field])}.shard"
        self._names = NameTable()
        with opened(file) as parquet:
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
            self.bytes = sum(group.total_byte_size for group in groups)
            named = field.removesuffix("bytes") + "path"
            if any(column.path == named for column in parquet.schema):
                for batch in parquet.iter_batches(columns=[named], use_threads=False):
                    for name in _leaf(batch.column(0)).to_pylist():
                        self._names.append(os.path.basename(name or ""))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def path(self, index: int) -> str:
        name = self._names[index] if len(self._names) else ""
        return f"{self.file.name}/{index}-{name}" if name else f"{self.file.name}/{index}"

    def unpack(self) -> None:
        with locked(self.copy.stem):
            if self.copy.exists():
                return
            rows = array("q")
            with (
                opened(self.file) as parquet,
                atomic_path(self.copy) as scratch,
                open(scratch, "wb") as out,
            ):
                for batch in parquet.iter_batches(16, columns=[self._field], use_threads=False):
                    for data in _leaf(batch.column(0)).to_pylist():
                        rows.extend((out.tell(), len(data or b""), zlib.crc32(data or b"")))
                        out.write(data or b"")
                out.write(rows.tobytes())

    def _copied(self, index: int) -> bytes | None:
        """None if the copy is gone or damaged."""
        with contextlib.suppress(OSError, ValueError), open(self.copy, "rb", buffering=0) as file:
            end = file.seek(_ROW_BYTES * (index - len(self)), os.SEEK_END)
            offset, length, checksum = array("q", file.read(_ROW_BYTES))
            if 0 < length <= end and offset >= 0:
                data = os.pread(file.fileno(), length, offset)
                return data if zlib.crc32(data) == checksum else None
        return None

    def encoded(self, index: int) -> bytes:
        if data := self._copied(index):
            return data
        group = int(self._starts.searchsorted(index, side="right")) - 1
        data = _row_group(self.file, self._field, group)[index - int(self._starts[group])].as_py()
        if not data:
            raise UnreadableImage(self.path(index), "its row holds no image bytes")
        return data

    def fingerprint(self, indices: np.ndarray) -> Fingerprint:
        return self.file.fingerprint(indices, self._field)


def holds_images(file: StoredFile) -> bool:
    """False for a table that only lists the paths of images."""
    with opened(file) as parquet:
        return bool(image_columns(parquet.schema_arrow))


def _image_column(file: StoredFile, schema: Any, stated: Any) -> str:
    found = list(image_columns(schema))
    chosen = [c for c in found if c == stated] if stated else found
    chosen = [c for c in chosen if c in _USUAL_COLUMNS] or chosen
    if len(chosen) != 1:
        advice = f"State one, as in: {line_to_paste(path=found[0])}" if found else "Move it away."
        raise SelfsupError(f"{file.name} has images in the columns {found}. {advice}")
    return chosen[0]


def _read_split(
    files: Sequence[StoredFile], settings: DataSettings, parts: list[_ParquetSet]
) -> Dataset:
    """The files as one table with images. Each file's set is also added to `parts`."""
    stated = checked(settings.columns)
    with opened(files[0]) as parquet:
        schema = parquet.schema_arrow
    column = _image_column(files[0], schema, stated.get("path"))
    if len(named := class_names(schema)) == 1:
        stated.setdefault("label", next(iter(named)))
    if named:  # never split the names of a ClassLabel, even if they contain commas
        stated.setdefault("separator", None)
    fields = image_columns(schema)
    usual = (name for name in fields if title(name) in (*MASK_TITLES, "label") and name != column)
    mask = stated.get("mask", next(usual, None))
    if mask is not None and mask not in fields:
        raise SelfsupError(f"{files[0].name} has no masks in '{mask}'. {suggest(mask, fields)}")
    table = parquet_table(files, column, mask)
    columns = find_columns(table, stated | {"mask": mask} if mask else stated, 0)
    entries = Entries(table, columns, lambda cell: cell)
    chains = []
    for name in [column, mask] if mask and columns.mask else [column]:
        parts += (own := [_ParquetSet(file, fields[name], settings.max_pixels) for file in files])
        chains.append(Chain(own))
    splits, paths = entries.splits(*chains), [file.name for file in files]
    if len(folders := sorted(set(map(os.path.dirname, paths)))) > 1:
        table.notes.append(f"Files in both {folders[0]} and {folders[1]} are read as one split.")
    return Dataset("", splits, table.notes, used=dict.fromkeys(paths, "shards"))


def read_parquet(splits: Mapping[str, Sequence[StoredFile]], settings: DataSettings) -> Dataset:
    parts: list[_ParquetSet] = []
    found = {name: _read_split(files, settings, parts) for name, files in splits.items()}
    dataset = found[UNSPLIT] if UNSPLIT in found else join_lists(found)
    dataset.kind = "Parquet"
    if make_room_for({part.copy: part.bytes for part in parts}):
        for part in progress(parts, "Unpacking Parquet", len(parts)):
            part.unpack()
    else:
        dataset.notes.append(
            "The images do not fit in the cache folder, so shuffled reading decodes a whole row "
            "group for each. Raise SELFSUP_CACHE_MB, or make a pack with `selfsup pack`."
        )
    return dataset
