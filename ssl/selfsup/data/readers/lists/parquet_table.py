"""The columns of Parquet files as a table, with the class names that Hugging Face stores."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from selfsup.data.readers.lists.table import NoList, Row, Table, as_cell
from selfsup.data.store.stored import StoredFile
from selfsup.errors import SelfsupError, missing_extra


@contextlib.contextmanager
def opened(file: StoredFile) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("pyarrow, which reads Parquet,", "parquet") from None
    try:
        with file.open() as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise SelfsupError(
            f"{file.name} is cut short, damaged or not a Parquet file ({error}). Copy it again. "
            "In a git clone, run `git lfs pull`."
        ) from None


def image_columns(schema: Any) -> dict[str, str]:
    """For each column of image files, the field that has their bytes."""
    from pyarrow import types

    found = {}
    for column in schema:
        if types.is_binary(column.type) or types.is_large_binary(column.type):
            found[column.name] = column.name
        elif types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
            found[column.name] = f"{column.name}.bytes"
    return found


def class_names(schema: Any) -> dict[str, list[str]]:
    """What the numbers stand for in each `ClassLabel` column, or list of them."""
    found = {}
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        for column, kind in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            if kind.get("_type") == "ClassLabel":
                names = list(map(str, kind["names"]))
                twice = len(set(names)) < len(names)
                found[column] = [
                    f"{name}#{n}" if twice and names.count(name) > 1 else name
                    for n, name in enumerate(names)
                ]
    return found


def _is_simple(kind: Any) -> bool:
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind)
    return not types.is_nested(kind.value_type if is_list else kind)


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else value


def parquet_table(
    files: Sequence[StoredFile], image: str | None = None, mask: str | None = None
) -> Table:
    """All rows of `files` in turn. The cells of the column `image` are the rows' numbers.

    Those of the column `mask` only say whether the row has one.
    """
    with opened(files[0]) as first:
        schema = first.schema_arrow
    images = image_columns(schema)
    columns = [c.name for c in schema if c.name not in images and _is_simple(c.type)]
    columns = [name for name in columns if not name.startswith("__index_level_")]
    columns += [mask] if mask else []

    def rows() -> Iterator[Row]:
        number = 0
        for file in files:
            with opened(file) as parquet:
                if missing := {*columns, *images} - set(parquet.schema_arrow.names):
                    raise SelfsupError(
                        f"{file.name} lacks the column '{min(missing)}' of {files[0].name}. Give "
                        "the files of one set."
                    )
                names = class_names(parquet.schema_arrow)
                for batch in parquet.iter_batches(1024, columns=columns, use_threads=False):
                    values = [
                        [as_cell(_named(v, names.get(c, []))) for v in batch[c].to_pylist()]
                        if c != mask
                        else ["mask" * valid for valid in batch[c].is_valid().to_pylist()]
                        for c in columns
                    ]
                    for cells in zip(*values) if values else [()] * len(batch):
                        number += 1
                        yield number, [str(number), *cells] if image else list(cells)

    name = files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
    table = Table(name, [image, *columns] if image else columns, rows)
    table.declared = frozenset(name for own in class_names(schema).values() for name in own)
    if not table.sample:
        raise NoList(f"{name} has no rows.")
    if others := [c.name for c in schema if c.name not in (*columns, image) and c.name[:2] != "__"]:
        table.notes.append(f"Nested or binary columns of {name} are not used: {', '.join(others)}.")
    return table
