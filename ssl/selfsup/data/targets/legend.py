"""The classes that the values in a set's mask files stand for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from selfsup.data.readers.masks.mask_files import read_mask
from selfsup.errors import SelfsupError

IGNORED = -1
_UNKNOWN = -2


@dataclass(frozen=True)
class Legend:
    """Turns mask files into class indices.

    Attributes:
        codes: The class of each value, or of each colour if `coloured`. IGNORED is one of them.
        threshold: The masks are black and white with blurred edges, and are cut at mid-grey.
        named: The classes have names, and are not only numbers or colours.
        origin: Where the classes come from, for messages.
    """

    classes: tuple[str, ...]
    codes: Mapping[int, int]
    coloured: bool = False
    threshold: bool = False
    named: bool = True
    origin: str = ""
    notes: tuple[str, ...] = field(default=(), compare=False)

    def read(self, path: str, max_pixels: int) -> np.ndarray:
        """(H, W) int16 class indices, IGNORED where a pixel does not count."""
        stored = read_mask(path, max_pixels)
        values = stored.colours() if self.coloured else stored.values
        if self.threshold:
            values = np.where(stored.colours() >> 8 & 255 > 127, np.uint8(255), np.uint8(0))
        known = np.array(sorted(self.codes))
        classes = np.array([self.codes[value] for value in known.tolist()], np.int16)

        def look_up(wanted: np.ndarray) -> np.ndarray:
            places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
            return np.where(known[places] == wanted, classes[places], np.int16(_UNKNOWN))

        mask = look_up(np.arange(256))[values] if values.dtype == np.uint8 else look_up(values)
        if mask.min() == _UNKNOWN:
            odd = np.unique(values[mask == _UNKNOWN])[:5].tolist()
            shown = ", ".join(map(hex_colour if self.coloured or stored.coloured else str, odd))
            raise SelfsupError(
                f"{path} holds values of no class: {shown}. The classes come from {self.origin}. "
                "List every class in classes.txt, the background too, or set data.ignore_index. "
                "Masks must be saved without smoothing or JPEG compression."
            )
        return mask


def voc_colours(count: int) -> np.ndarray:
    """(count, 3) uint8: the palette of PASCAL VOC, made from the bits of each index."""
    index, colours = np.arange(count)[:, None], np.zeros((count, 3), np.uint8)
    for level in range(8):
        colours |= ((index >> 3 * level + np.arange(3) & 1) << 7 - level).astype(np.uint8)
    return colours


def hex_colour(colour: int) -> str:
    return f"#{colour:06x}"
