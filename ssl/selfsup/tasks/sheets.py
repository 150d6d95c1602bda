"""Several pictures as one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps


def contact_sheet(rows: Sequence[Sequence[np.ndarray]], side: int) -> np.ndarray:
    """Rows of uint8 RGB pictures, each fitted into a square of `side` pixels."""
    step = side + 4
    sheet = Image.new("RGB", (step * len(rows[0]) - 4, step * len(rows) - 4), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            tile = ImageOps.pad(Image.fromarray(image), (side, side), color="white")
            sheet.paste(tile, (x * step, y * step))
    return np.array(sheet)


def thumbnail(picture: np.ndarray, side: int) -> np.ndarray:
    """An RGB picture, shrunk if it is longer than `side`."""
    small = Image.fromarray(picture)
    small.thumbnail((side, side))
    return np.asarray(small)
