"""What the values in a set's mask files mean."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.readers.masks.class_files import Entry, find_class_file, read_classes
from selfsup.data.readers.masks.mask_files import StoredMask, pack_colours, read_mask
from selfsup.data.readers.masks.pairing import Pairs
from selfsup.data.settings import DataSettings
from selfsup.data.targets.legend import IGNORED, Legend, hex_colour, voc_colours
from selfsup.errors import SelfsupError

# How many masks are read to find the classes, and to see how named classes are stored.
_SAMPLE_UNNAMED, _SAMPLE_NAMED = 2000, 50
_MOST_CLASSES = 255
_VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
_VOC_MASK = re.compile(r"/VOC20(07|12)/Segmentation\w+/[\d_]+\.png$")


def find_legend(pairs: Pairs, settings: DataSettings) -> Legend:
    """From the set's class file, or from a well-known set's convention, or else from the masks."""
    ignore = settings.ignore_index
    if isinstance(ignore, bool) or not isinstance(ignore, int | None):
        raise SelfsupError(f"data.ignore_index must be a whole number or None, not {ignore!r}.")
    masks, file = pairs.masks, find_class_file(pairs.homes)
    if masks[0].endswith("_labelIds.png"):
        return _cityscapes()
    entries = read_classes(file, pairs.texts) if file else []
    if file and file.name == "objectInfo150.txt":
        return _ade20k(entries, str(file))
    step = math.ceil(len(masks) / (_SAMPLE_NAMED if len(entries) > 2 else _SAMPLE_UNNAMED))
    seen = _Survey(masks[::step], settings.max_pixels)
    origin = str(file or "the masks")
    if not file and _VOC_MASK.search(masks[0]):
        entries, origin = [Entry(name, n) for n, name in enumerate(_VOC.split())], "PASCAL VOC"
    if len(entries) <= 2 and not any(entry.colour for entry in entries) and seen.is_binary:
        return _binary(entries, seen, origin)
    if seen.lossy:
        raise SelfsupError(f"{seen.lossy} is a JPEG, which blurs classes. Save the masks as PNG.")
    if seen.coloured or seen.colours <= {entry.colour for entry in entries}:
        return _of_colours(entries, seen, ignore, origin)
    legend = _of_values(entries, ignore, origin) if entries else _numbered(seen.values, ignore)
    if ignore not in seen.values - {entry.value for entry in entries}:
        return legend
    note = f"Pixels of value {ignore} are ignored (data.ignore_index)."
    return replace(legend, notes=(*legend.notes, note))


class _Survey:
    """What a sample of the masks holds."""

    def __init__(self, masks: Sequence[str], max_pixels: int) -> None:
        self.values: set[int] = set()
        self.colours: set[int] = set()
        self.coloured, self.lossy = False, ""
        self._palette: dict[int, int] = {}
        self._extreme = self._pixels = 0
        for path in masks:
            try:
                self._add(read_mask(path, max_pixels), path)
            except UnreadableImage as error:  # reported where it is used
                failure = error
        if not self._pixels:
            raise failure

    def _add(self, stored: StoredMask, path: str) -> None:
        if stored.values.dtype == np.uint8:
            counts = np.bincount(stored.values.ravel())
            values, counts = np.flatnonzero(counts), counts[counts > 0]
        else:
            values, counts = np.unique(stored.values, return_counts=True)
        colours = stored._replace(values=values).colours()
        self.values.update(values[:1000].tolist())
        self.colours.update(colours[:1000].tolist())
        self.lossy = path if stored.lossy else self.lossy
        self.coloured |= stored.coloured
        if stored.palette is not None:  # an optimiser gives each file a palette of its own
            for value, colour in zip(values.tolist(), colours.tolist()):
                self.coloured |= self._palette.setdefault(value, colour) != colour
        bands = np.stack([colours >> shift & 255 for shift in (0, 8, 16)])
        self._extreme += int(counts[(bands < 16).all(0) | (bands > 239).all(0)].sum())
        self._pixels += int(counts.sum())

    @property
    def is_blurred(self) -> bool:
        """Whether the masks are black and white, but for greys that smoothing or JPEG left."""
        if not self.lossy and len(self.colours) <= 64:
            return False
        return self._extreme > 0.9 * self._pixels and 239 < max(self.colours) >> 16 <= 255

    @property
    def is_binary(self) -> bool:
        return self.is_blurred or self.values == {0, 255}


def _binary(entries: list[Entry], seen: _Survey, origin: str) -> Legend:
    names = [entry.name for entry in sorted(entries, key=lambda entry: entry.value)]
    classes = ("background", *names)[-2:] if names else ("0", "1")
    note = f"The masks are black and white, so 255 is the class '{classes[1]}' and is not ignored."
    note += " Their edges are blurred, and are cut at 128." if seen.is_blurred else ""
    legend = Legend(classes, {0: 0, 255: 1}, named=bool(names), origin=origin, notes=(note,))
    return replace(legend, threshold=seen.is_blurred)


def _of_values(entries: list[Entry], ignore: int | None, origin: str) -> Legend:
    kept = sorted((entry for entry in entries if entry.value != ignore), key=lambda e: e.value)
    codes = {entry.value: place for place, entry in enumerate(kept)}
    codes |= {} if ignore is None else {ignore: IGNORED}
    notes = [
        f"The class '{entry.name}' has the value {ignore}, so it is ignored (data.ignore_index)."
        for entry in entries
        if entry not in kept
    ]
    return Legend(tuple(entry.name for entry in kept), codes, origin=origin, notes=tuple(notes))


def _numbered(found: set[int], ignore: int | None) -> Legend:
    values = sorted(found - {ignore})
    _limit(len(values))
    # Small numbers count from 0, also where the sample lacks some of them.
    if values and values[0] >= 0 and values[-1] < max(32, 2 * len(values)):
        values = [value for value in range(values[-1] + 1) if value != ignore]
    legend = _of_values([Entry(str(value), value) for value in values], ignore, "the masks")
    note = "The classes are the masks' values. Name them in classes.txt, one a line."
    return replace(legend, named=False, notes=(note,))


def _of_colours(entries: list[Entry], seen: _Survey, ignore: int | None, origin: str) -> Legend:
    voc = pack_colours(voc_colours(256)).tolist()
    if not entries:
        _limit(len(seen.colours))
        note = "The classes are the masks' colours. Name them in classes.csv, as name,r,g,b."
        codes = {colour: place for place, colour in enumerate(sorted(seen.colours))}
        classes = tuple(map(hex_colour, codes))
        return Legend(classes, codes, coloured=True, named=False, origin=origin, notes=(note,))
    by_value = _of_values(entries, ignore, origin)
    if entries[0].colour is not None:
        colours = {entry.value: entry.colour or 0 for entry in entries}
    elif seen.colours <= set(voc):
        colours = dict(enumerate(voc))
    else:
        raise SelfsupError(
            f"The masks are in colour, but {origin} gives no colours. Write each class as "
            "name,r,g,b in classes.csv instead."
        )
    codes = {colours[value]: place for value, place in by_value.codes.items() if value in colours}
    return replace(by_value, codes=codes, coloured=True)


def _limit(count: int) -> None:
    if count > _MOST_CLASSES:
        raise SelfsupError(
            f"The masks hold over {_MOST_CLASSES} values, so they are smoothed or number objects. "
            "Save one value for each class, or list the classes in classes.txt."
        )


def _ade20k(entries: list[Entry], origin: str) -> Legend:
    """A class has the first of its synonyms, and 0 stands for everything else."""
    names = [entry.name.split(",")[0] for entry in entries]
    distinct = [
        Entry(name if names.count(name) == 1 else f"{name} {entry.value}", entry.value)
        for name, entry in zip(names, entries)
    ]
    return _of_values(distinct, 0, origin)


def _cityscapes() -> Legend:
    from torchvision.datasets import Cityscapes

    scored = [label for label in Cityscapes.classes if not label.ignore_in_eval]
    codes = {label.id: IGNORED for label in Cityscapes.classes}
    codes |= {label.id: label.train_id for label in scored}
    return Legend(tuple(label.name for label in scored), codes, origin="Cityscapes")
