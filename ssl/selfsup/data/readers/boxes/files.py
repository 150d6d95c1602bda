"""What the readers of all detection formats share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from selfsup.data.targets.boxes import Boxes

PREDICTIONS = "predictions.json"


@dataclass(frozen=True)
class Recognised:
    """A recognised set: for each split it has, a function that reads it.

    A set without splits has the one entry `all`.
    """

    format: str
    readers: Mapping[str, Callable[[], Boxes]]
    notes: tuple[str, ...] = ()


def shown_size(path: str) -> tuple[int, int]:
    """(width, height) of an image as a viewer shows it, or (0, 0) if it cannot be read."""
    from selfsup.data.pixels.decode import UnreadableImage, image_size

    try:
        return image_size(path)
    except UnreadableImage:
        return 0, 0
