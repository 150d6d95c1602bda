"""Aligned columns for the terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import zip_longest


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for first, *cells in rows:
        right = (cell.rjust(width) for cell, width in zip(cells, widths[1:]))
        print("  ".join([first.ljust(widths[0]), *right]).rstrip())


def wrapped(headings: Sequence[str]) -> list[Sequence[str]]:
    """A row of long headings as several rows, so that the columns stay narrow."""
    columns = (textwrap.wrap(each, 24, break_on_hyphens=False) for each in headings)
    return list(zip_longest(*columns, fillvalue=""))
