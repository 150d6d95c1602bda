"""What the readers of all detection formats share."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from selfsup.data.pixels.decode import UnreadableImage, image_size
from selfsup.data.targets.boxes import Boxes

PREDICTIONS = "predictions.json"
# A folder of photographs may have a JSON or XML file for each: those are not all opened.
MOST_TRIED = 50


class Recognised(NamedTuple):
    """A set's format, its splits or else `all`, and a function that reads one of them."""

    format: str
    splits: Iterable[str]
    read: Callable[[str], Boxes]
    notes: Sequence[str] = ()


def start_of(path: Path) -> str:
    """Enough of a file to know its format by. Damage is reported when the file is parsed."""
    if not path.is_file():  # a pipe would block
        return ""
    try:
        with path.open("rb") as file:
            raw = file.read(65536)
    except OSError:
        return ""
    return raw.decode(json.detect_encoding(raw), "replace")


def shown_size(path: str) -> tuple[int, int]:
    """(width, height) of an image as a viewer shows it, or (0, 0) if it cannot be read."""
    try:
        return image_size(path)
    except UnreadableImage:
        return 0, 0
