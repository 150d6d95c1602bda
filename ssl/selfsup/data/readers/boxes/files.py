"""What the readers of all detection formats share."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from selfsup.data.pixels.decode import UnreadableImage, image_size
from selfsup.data.targets.boxes import Boxes

PREDICTIONS = "predictions.json"
# A folder of photographs may have a JSON or XML file for each: those are not all opened.
MOST_TRIED = 50


@dataclass(frozen=True)
class Recognised:
    """A recognised set: for each split it has, a function that reads it.

    A set without splits has the one entry `all`.
    """

    format: str
    readers: Mapping[str, Callable[[], Boxes]]
    notes: tuple[str, ...] = ()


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
