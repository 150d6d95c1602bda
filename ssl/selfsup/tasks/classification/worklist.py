"""The files that `select` writes: a list, a table to fill in and a contact sheet."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from selfsup.console import logger
from selfsup.data.formats import find_format
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path, check_writable
from selfsup.tasks.classification.sheets import write_sheet
from selfsup.tasks.classification.spreadsheet import write_csv

_ON_SHEET = 500
_UNFILLED = re.compile(rb'(\xef\xbb\xbf)?path,label\n("([^"]|"")*",""\n)*')


def check_worklist(out: Path, inputs: Iterable[Any]) -> None:
    """Refuse an `out` that cannot be written, or whose files would replace someone's work."""
    if out.suffix.lower() != ".txt":
        raise SelfsupError(f"The list goes into a file named like picks.txt, not {out}.")
    table, sheet = out.with_suffix(".csv"), out.with_suffix(".jpg")
    given = {os.path.realpath(path) for path in inputs if isinstance(path, str)}
    for target in (out, table, sheet):
        check_writable(target)
        if os.path.realpath(target) in given:
            raise SelfsupError(f"Will not overwrite {target}, an input. Choose another --out.")
    if table.exists() and not _UNFILLED.fullmatch(table.read_bytes()):
        raise SelfsupError(
            f"Will not overwrite {table}, which may hold labels. Choose another --out, and pass "
            f"--labelled {table} to go on from them."
        )
    if sheet.exists() and not out.exists():
        raise SelfsupError(f"The contact sheet would overwrite {sheet}. Choose another --out.")


def write_worklist(images: ImageSet, out: Path, settings: DataSettings) -> list[str]:
    """Write the three files, and return the absolute paths that they list."""
    images = images.in_format(find_format(images, settings).pixels)
    paths = [_as_file(images, index, out) for index in range(len(images))]
    with atomic_path(out) as scratch:
        scratch.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in paths))
    table = out.with_suffix(".csv")
    write_csv(table, ("path", "label"), ((path, "") for path in paths))
    # Numbered as a spreadsheet numbers its rows, the header being the first.
    captions = [f"row {row}\n{Path(path).name}" for row, path in enumerate(paths[:_ON_SHEET], 2)]
    sheet = write_sheet(images.subset(range(len(captions))), captions, out.with_suffix(".jpg"))
    shown = "them" if len(captions) == len(paths) else f"the first {len(captions)}"
    logger.info(
        f"Wrote {len(paths):,} images to {out}, best first. {sheet} shows {shown}. "
        f"Fill in the labels of {table}, from the top."
    )
    return paths


def _as_file(images: ImageSet, index: int, out: Path) -> str:
    """An image in a pack, a shard or an array is saved beside `out`, so that it can be opened."""
    path = images.path(index)
    if not os.path.isfile(path) or len(path.splitlines()) > 1:
        name = re.sub(r"[^\w.-]+", "_", path)[-150:].strip("._")
        path = os.fspath(out.with_name(f"{out.stem}_images") / f"{name}.png")
        with atomic_path(path) as scratch:
            Image.fromarray(images.pixels.picture(images.load(index))).save(scratch)
    return os.path.abspath(path)
