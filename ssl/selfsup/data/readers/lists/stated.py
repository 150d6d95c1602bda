"""`data.columns`: what the user states about a table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from selfsup.console import quoted
from selfsup.data.readers.lists.cells import title
from selfsup.data.readers.lists.table import Table
from selfsup.errors import SelfsupError, suggest

Stated = Mapping[str, Any]

_ROLES = ("path", "label", "mask", "split", "group", "box")
_KEYS = (*_ROLES, "separator", "val", "test")


def checked(columns: Any) -> dict[str, Any]:
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise SelfsupError(f"data.columns must look like dict(label='species'), not {columns!r}.")
    for key, value in columns.items():
        if key not in _KEYS:
            raise SelfsupError(f"data.columns has no key '{key}'. {suggest(key, _KEYS)}")
        several = key in ("label", "box", "val", "test")
        if not all(
            isinstance(v, str | int | None) for v in (listed(value) if several else [value])
        ):
            raise SelfsupError(f"data.columns.{key} must be a name or a number, not {value!r}.")
    return dict(columns)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def folder_level(value: Any) -> int:
    """1 for '..', the folder that holds an image; 2 for '../..'; 0 for a column's name."""
    is_folder = isinstance(value, str) and re.fullmatch(r"\.\.(/\.\.)*/?", value)
    return value.count("..") if is_folder else 0


def named_columns(stated: Stated) -> list[str | int]:
    names = [name for role in _ROLES for name in listed(stated.get(role))]
    return [name for name in names if not folder_level(name)]


def position(table: Table, name: str | int) -> int | None:
    """Where a column is. It is known by its title, in any case, or by its number from 0."""
    if isinstance(name, int):
        return name if 0 <= name < table.width else None
    header = table.header or []
    found = [c for c, own in enumerate(header) if own == name]
    found = found or [c for c, own in enumerate(table.titles) if own and own == title(name)]
    if len(found) > 1:
        raise SelfsupError(f"{table.name} has two columns called '{name}'. Rename one.")
    return found[0] if found else None


def fits(table: Table, stated: Stated) -> bool:
    """Whether the table has every column that `stated` names. A run may read others too."""
    return all(position(table, name) is not None for name in named_columns(stated))


def positions(table: Table, stated: Stated, role: str) -> list[int]:
    found = []
    for name in listed(stated.get(role)):
        if folder_level(name):
            continue
        if (at := position(table, name)) is None:
            numbers = f"Without a header, columns are numbered 0 to {table.width - 1}."
            hint = suggest(str(name), table.header) if table.header else numbers
            raise SelfsupError(
                f"{table.name} has no column {name!r} for data.columns.{role}. {hint}"
            )
        found.append(at)
    return found


def line_to_paste(**roles: Any) -> str:
    values = ", ".join(f"{role}={value!r}" for role, value in roles.items())
    return "--cfg-options " + quoted(f"data.columns=dict({values})")
