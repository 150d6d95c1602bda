"""The files that `select` writes: a list, a table to fill in and a contact sheet."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from selfsup.console import logger, quoted
from selfsup.data.formats import find_format
from selfsup.data.images import ImageSet
from selfsup.data.settings import DataSettings
from selfsup.data.writers.copies import copy_image, distinct_stems
from selfsup.errors import SelfsupError
from selfsup.storage.outputs import check_output, final_path, output_file
from selfsup.tasks.classification.sheets import write_sheet
from selfsup.tasks.classification.spreadsheet import write_csv

_ON_SHEET = 500


def check_worklist(out: Path, inputs: Iterable[Any]) -> None:
    """Refuse an `out` that cannot be written, or whose files would replace someone's work."""
    if out.suffix.lower() != ".txt":
        raise SelfsupError(f"The list goes into a file named like picks.txt, not {out}.")
    beside = [out.stem + ending for ending in (".csv", ".jpg", "_images/", "_previews/")]
    try:
        check_output(out, "picks", inputs, beside)
    except SelfsupError as error:
        if not (table := out.with_suffix(".csv")).is_file():
            raise
        hint = f"If {table} may hold labels, go on from them with --labelled {quoted(table)}"
        raise SelfsupError(f"{error} {hint}") from None


def write_worklist(images: ImageSet, out: Path, settings: DataSettings, table: bool) -> list[str]:
    """Write the files, with a `table` only for class labels. Returns the absolute paths listed."""
    images = images.in_format(find_format(images, settings).pixels)
    with output_file(out, "picks") as draft:
        paths = _as_files(images, draft)
        draft.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in paths))
        if table:
            write_csv(draft.with_suffix(".csv"), ("path", "label"), ((path, "") for path in paths))
        # Numbered as a spreadsheet numbers its rows, the header being the first.
        rows = enumerate(paths[:_ON_SHEET], 2 if table else 1)
        captions = [f"row {row}\n{Path(path).name}" for row, path in rows]
        write_sheet(images.subset(range(len(captions))), captions, draft.with_suffix(".jpg"))
    shown = "them" if len(captions) == len(paths) else f"the first {len(captions)}"
    sheet = out.with_suffix(".jpg")
    logger.info(f"Wrote {len(paths):,} images to {out}, best first. {sheet} shows {shown}.")
    if table:
        logger.info(f"Fill in the labels of {out.with_suffix('.csv')}, from the top.")
    return paths


def _as_files(images: ImageSet, out: Path) -> list[str]:
    """A tile, a frame or an image in a pack is saved beside `out`, so that it can be opened."""
    paths = images.paths()
    folder, previews = (out.with_name(f"{out.stem}_{name}") for name in ("images", "previews"))
    for index, stem in enumerate(distinct_stems(paths)):
        if not os.path.isfile(paths[index]) or len(paths[index].splitlines()) > 1:
            paths[index] = str(final_path(copy_image(images, index, folder, stem, previews)))
    return list(map(os.path.abspath, paths))
