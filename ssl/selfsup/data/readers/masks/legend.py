"""What the values in a set's mask files mean: as stated, by a class file, or by convention."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from selfsup.data.readers.masks.class_files import Entry, read_classes
from selfsup.data.readers.masks.survey import MaskSurvey
from selfsup.data.readers.texts import Texts
from selfsup.data.settings import DataSettings
from selfsup.data.targets.legend import (
    STATED,
    Legend,
    Meanings,
    advice,
    spelled,
    stated_meanings,
    voc_colours,
)
from selfsup.data.targets.mask_files import BLANK, COLOUR, Stored, colour_values
from selfsup.errors import SelfsupError

# How many masks are read to find the classes, and to see how named classes are stored.
_SAMPLE_UNNAMED, _SAMPLE_NAMED = 2000, 50
_FEW = 32
_VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
_VOC_MASK = re.compile(r"/VOC20(07|12)/Segmentation\w+/[\d_]+\.png$")
_MAY_BE_TITLE = re.compile(r"\s|:$|class|label", re.I)
_BACKGROUND = re.compile(r"_*(background|bg)_*", re.I)
_VOID = re.compile(r"_*(void|ignored?|unlabell?ed|unknown|no.?data)_*", re.I)


class _Unclear(Exception):
    """Why the values have no certain meaning, and optionally the likeliest one."""


def find_legend(
    masks: Sequence[Stored], file: Path | None, texts: Texts, settings: DataSettings
) -> tuple[Legend, list[str]]:
    """The legend, and notes on it. `file` is the set's class file, if it has one."""
    ignore = settings.ignore_index
    if isinstance(ignore, bool) or not isinstance(ignore, int | None):
        raise SelfsupError(f"data.ignore_index must be a whole number or None, not {ignore!r}.")
    if settings.mask_values is not None:
        meanings = stated_meanings(settings.mask_values)
        seen = MaskSurvey(masks, _SAMPLE_UNNAMED, [low for low, _ in meanings])
        return Legend.of(meanings, coding=seen.coding, origin=STATED), []
    if masks[0].path.endswith("_labelIds.png"):
        return Legend.of(_cityscapes(), origin="Cityscapes"), []
    entries, origin = read_classes(file, texts) if file else [], str(file or "the masks")
    if file and file.name.lower() == "objectinfo150.txt":
        return Legend.of(_ade20k(entries), origin=origin), []
    if not file and _VOC_MASK.search(masks[0].path):
        entries, origin = [Entry(name, n) for n, name in enumerate(_VOC.split())], "PASCAL VOC"
    colours = [entry.colour for entry in entries if entry.colour is not None]
    most = _SAMPLE_NAMED if len(entries) > 2 else _SAMPLE_UNNAMED
    seen = MaskSurvey(masks, most, colours or (0, 255))
    if len(masks) > most == _SAMPLE_NAMED and _titles(seen, entries):  # or the last class is rare
        seen = MaskSurvey(masks, _SAMPLE_UNNAMED, (0, 255))
    try:
        meanings = _meanings(seen, entries, ignore)
        legend = Legend.of(meanings, coding=seen.coding, named=bool(entries), origin=origin)
        _check(legend, seen, meanings, ignore)
    except _Unclear as unclear:
        reason, *likeliest = unclear.args
        proposal = likeliest[0] if likeliest else _proposal(seen, entries)
        raise SelfsupError(f"Masks such as {masks[0].path} {reason}. {advice(proposal)}") from None
    found = ", ".join(f"{spelled(v)} is {meanings[v] or 'ignored'}" for v in list(meanings)[:8])
    ignored = [spelled(value) for value in seen.pixels if meanings.get(value, "") is None]
    notes = [f"Pixels of value {value} are ignored (data.ignore_index)." for value in ignored]
    if not entries or seen.lossy or seen.pixels.keys() == {0, 255}:
        notes.append(f"In the masks, {found}. classes.txt or {STATED} names the classes.")
    return legend, notes


def _meanings(seen: MaskSurvey, entries: list[Entry], ignore: int | None) -> Meanings:
    values = seen.pixels.keys()
    if seen.coding.one_hot and BLANK in values:
        raise _Unclear("have a band for each value, counted from 0, and pixels in none, as -1")
    if seen.coding.clear and not seen.coding.one_hot:
        raise _Unclear("have both black pixels, as 0, and transparent ones, as -1")
    may_be_binary = len(entries) <= 2 and all(e.colour in (None, 0, 255) for e in entries)
    names = [e.name for e in sorted(entries, key=lambda e: (e.colour or 0, e.value))]
    if [(e.name.lower(), e.value, e.colour) for e in entries[1:]] == [("background", 1, None)]:
        names.reverse()  # a list of names says nothing about which one is 255
    black, white = ("background", *names)[-2:] if names else ("0", "1")
    if seen.lossy:
        if may_be_binary and 0 < seen.between(216, 255) >= 30 * seen.between(40, 215):
            return {(0, 127): black, (128, 255): white}
        raise _Unclear(f"are JPEG files, which blurs classes. Save {seen.lossy} and all as PNG")
    if may_be_binary and values == {0, 255}:
        return {0: black, 255: white}
    for top in (255, 65535):
        is_apart = all(own <= {0, top} for own in seen.files if top in own)
        if values >= {0, 1, top} and may_be_binary and is_apart:
            likeliest = {v: spelled(v) for v in sorted(values)} | {0: black, 1: white, top: white}
            raise _Unclear(f"have 1 in some files and {top} in others", likeliest)
    ignored = dict.fromkeys(value for value in (BLANK, ignore) if value is not None)
    if entries:
        return _named(seen, entries, ignored)
    return _coloured(seen) if max(values, default=0) >= COLOUR else _numbered(seen, ignored)


def _named(seen: MaskSurvey, entries: list[Entry], ignored: dict[int, None]) -> Meanings:
    """By the class file's colours if the masks have those, else by its values."""
    # A value that the file itself states is a class, even if it is the usual one to ignore.
    classes = {e.value for e in entries if e.value == 255 and not _VOID.fullmatch(e.name)}
    by_value: dict[float, str | None] = {
        entry.value: entry.name for entry in sorted(entries, key=lambda entry: entry.value)
    }
    by_value |= {value: None for value in ignored if value not in classes}
    colours: dict[float, float] = {e.value: e.colour for e in entries if e.colour is not None}
    if max(seen.pixels, default=0) < COLOUR and not seen.pixels.keys() <= {*colours.values()}:
        if first := _titles(seen, entries):
            likeliest = {entry.value - first: entry.name for entry in entries[first:]}
            reason = f"lack the last class, and '{entries[0].name}' may be a title"
            raise _Unclear(reason, likeliest)
        return by_value
    colours = colours or dict(enumerate(colour_values(voc_colours(256)).tolist()))
    return {colours[value]: name for value, name in by_value.items() if value in colours}


def _titles(seen: MaskSurvey, entries: list[Entry]) -> int:
    """How many lines of a list of names may be titles, which would move every class up."""
    if not entries or not entries[-1].is_counted or entries[-1].value in seen.pixels:
        return 0
    top = [entry.name for entry in entries[:4]]
    background = (place for place, name in enumerate(top) if _BACKGROUND.fullmatch(name))
    is_odd = _MAY_BE_TITLE.search(top[0]) and not _VOID.fullmatch(top[0])
    return next(background, int(bool(is_odd) and entries[-1].value - 1 in seen.pixels))


def _coloured(seen: MaskSurvey) -> Meanings:
    colours = {v: spelled(v) if v >= COLOUR else "#" + f"{int(v):02x}" * 3 for v in seen.pixels}
    if len(colours) > 255 or seen.thin:
        raise _Unclear(f"hold {len(colours):,} colours, some only at edges or in stray pixels")
    return dict(sorted(colours.items(), key=lambda item: item[1]))


def _numbered(seen: MaskSurvey, ignored: dict[int, None]) -> Meanings:
    """Each value is a class, if it is beyond doubt that they are classes."""
    values = sorted(seen.pixels.keys() - ignored.keys()) or [0]
    # Tools mark what to ignore with a value far from the classes, such as -100 or 65535.
    far = [value for value in values if not 0 <= value < max(_FEW, 2 * len(values))]
    if len(far) == 1 and {0, 1} <= {*values} and 255 not in far and not seen.thin:
        likeliest = {value: spelled(value) for value in values} | {far[0]: None, 255: None}
        raise _Unclear(f"count from 0, and also hold {spelled(far[0])}", likeliest)
    strays = [value for value in seen.thin - ignored.keys() if value - 1 not in seen.pixels]
    if strays or any(value % 1 or value < 0 for value in values) or len(seen.thin) > 8:
        shown = ", ".join(map(spelled, sorted(strays or seen.thin or values)[:5]))
        raise _Unclear(f"hold stray or smoothed values, such as {shown}")
    sizes = {len(own) for own in seen.files}
    counts_up = len(sizes) > 2 and all(own == set(range(len(own))) for own in seen.files)
    if len(values) > 255 or (counts_up and len(values) > 8):
        raise _Unclear("seem to number objects", {0: "background", (1, math.inf): "object"})
    # Small numbers count from 0, also where the sample lacks some of them.
    if values[-1] < max(_FEW, 2 * len(values)):
        values = [value for value in range(int(values[-1]) + 1) if value not in ignored]
    elif 255 in ignored and 255 in seen.pixels:
        raise _Unclear("hold greys and 255. If each is a class, set data.ignore_index=None")
    return {value: spelled(value) for value in values} | ignored


def _check(legend: Legend, seen: MaskSurvey, meanings: Meanings, ignore: int | None) -> None:
    """Refuse a legend that fits few files, or that ignores much of what the masks mark."""
    unknown = [] if seen.lossy else [own for own in seen.files if not own <= meanings.keys()]
    if 2 * len(unknown) > len(seen.files):
        shown = ", ".join(map(spelled, sorted(unknown[0] - meanings.keys())[:5]))
        raise _Unclear(
            f"hold values of no class: {shown}. {legend.origin} must list every class, the "
            "background too"
        )
    hidden = seen.pixels[255] if ignore == 255 and meanings.get(255, "") is None else 0
    counted = [value for value in seen.pixels if meanings.get(value, "") is not None]
    marked = sum(seen.pixels[value] for value in counted if value)
    if hidden > marked:
        raise _Unclear(f"mark {hidden / (hidden + marked):.0%} with 255, which would be ignored")
    if len(counted) < 2 and (seen.no_data or len(seen.pixels) > len(counted)):
        raise _Unclear("have one class left after what is ignored, or is marked as no data")


def _proposal(seen: MaskSurvey, entries: list[Entry]) -> Meanings:
    """The likeliest meanings, for the user to correct."""
    names = [entry.name for entry in sorted(entries, key=lambda entry: entry.value)]
    values = sorted(seen.pixels.keys() | set(filter(math.isfinite, seen.no_data))) or [0]
    solid, top = [value for value in values if value not in seen.thin], values[-1]
    is_two = {value for value, _ in seen.pixels.most_common(2)} == {0, top}
    is_smoothed = len(values) > _FEW or (is_two and seen.thin and len(solid) not in (3, 4))
    if is_smoothed and top < COLOUR and len(names) <= 2:
        black, white = ("background", *(names or ["object"]))[-2:]
        return {(0, top / 2): black, (top / 2, top): white}
    common = sorted(sorted(solid, key=lambda value: -seen.pixels[value])[:_FEW])
    if len(names) != len(common):
        names = ["background", *(f"class_{number}" for number in range(1, len(common)))]
    rest = {(-math.inf, math.inf): None} if common != values else {}
    return dict(zip(common, names)) | rest


def _ade20k(entries: list[Entry]) -> Meanings:
    """A class has the first of its synonyms, and 0 stands for everything else."""
    names = [entry.name.split(",")[0] for entry in entries]
    return {0: None} | {
        entry.value: name if names.count(name) == 1 else f"{name} {entry.value}"
        for name, entry in zip(names, entries)
    }


def _cityscapes() -> Meanings:
    from torchvision.datasets import Cityscapes

    return {label.id: None if label.ignore_in_eval else label.name for label in Cityscapes.classes}
