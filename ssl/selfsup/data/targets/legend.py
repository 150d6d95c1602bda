"""The classes that the values in a set's mask files stand for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from selfsup.console import quoted
from selfsup.data.targets.boxes import class_name
from selfsup.data.targets.mask_files import COLOUR, Coding, Runs, colour_values
from selfsup.errors import SelfsupError

IGNORED = -1
STATED = "data.mask_values"

Span = tuple[float, float]
Meanings = Mapping[Any, str | None]  # the class of each value or `Span`. None: it is ignored.

_UNKNOWN = -2


@dataclass(frozen=True)
class Legend:
    """Turns mask files into class indices.

    Attributes:
        codes: The class of each span of values, or IGNORED. Of several spans, the shortest counts.
        named: The classes have names, and are not only numbers or colours.
        origin: Where the classes come from, for messages.
    """

    classes: tuple[str, ...] = ()
    codes: Mapping[Span, int] = field(default_factory=dict)
    coding: Coding = field(default_factory=Coding)
    named: bool = True
    origin: str = ""

    @classmethod
    def of(cls, meanings: Meanings, **fields: Any) -> Legend:
        """The classes are in the order of `meanings`."""
        classes = tuple(dict.fromkeys(name for name in meanings.values() if name is not None))
        codes = {
            key if isinstance(key, tuple) else (key, key): classes.index(name) if name else IGNORED
            for key, name in meanings.items()
        }
        return cls(classes, codes, **fields)

    def look_up(self, values: np.ndarray) -> np.ndarray:
        """The class of each value, or a number below IGNORED if it has none."""
        distinct, places = np.unique(values, return_inverse=True)
        classes = np.full(len(distinct), _UNKNOWN, np.int16)
        for low, high in sorted(self.codes, key=lambda span: span[0] - span[1]):
            classes[(low <= distinct) & (distinct <= high)] = self.codes[low, high]
        return classes[places]

    def read(self, runs: Runs) -> np.ndarray:
        """(H, W) int16 class indices, IGNORED where a pixel does not count."""
        classes = self.look_up(values := runs.values(self.coding))
        classes[runs.no_data & ((classes == _UNKNOWN) | (self.origin != STATED))] = IGNORED
        if odd := np.unique(values[classes == _UNKNOWN])[:5].tolist():
            names = (*self.classes, None)
            known = {span: names[code] for span, code in self.codes.items()}
            raise SelfsupError(
                f"{runs.path} holds values of no class: {', '.join(map(spelled, odd))}. The "
                f"classes come from {self.origin}, which must have every value, the background "
                f"too. {advice(known | {(-math.inf, math.inf): None})}"
            )
        return np.repeat(classes, runs.lengths).reshape(runs.shape)


def stated_meanings(stated: Any) -> Meanings:
    """`data.mask_values`, by rising value. Its keys are text after a config has been saved."""
    try:
        spans = {_span(str(key)): name for key, name in stated.items()}
        named = {span: None if n is None else class_name(str(n)) for span, n in spans.items()}
        if len(spans) < len(stated) or "" in named.values() or not any(named.values()):
            raise ValueError
    except (AttributeError, ValueError):
        raise SelfsupError(
            f"{STATED} must give each value, range or colour once, with a class or None, as in "
            f"{{0: 'background', '1..9': 'cell', '#ff0000': 'wall', 255: None}}, not {stated!r}."
        ) from None
    return dict(sorted(named.items(), key=lambda item: item[0]))


def _span(key: str) -> Span:
    if key.startswith("#"):
        red, green, blue = bytes.fromhex(key[1:])
        return (colour_values(np.array([[red, green, blue]])).item(),) * 2
    low, high = key.split("..") if ".." in key else (key, key)
    return float(low or "-inf"), float(high or "inf")


def spelled(key: float | Span) -> str:
    """A value or a span as `data.mask_values` has it."""
    if isinstance(key, tuple):
        return "..".join(map(spelled, key)) if key[0] != key[1] else spelled(key[0])
    if math.isinf(key):
        return ""
    return f"#{int(key) - COLOUR:06x}" if key >= COLOUR else f"{key:.12g}"


def advice(meanings: Meanings) -> str:
    keys = (key if key.lstrip("-").isdecimal() else repr(key) for key in map(spelled, meanings))
    pairs = ", ".join(f"{key}: {name!r}" for key, name in zip(keys, meanings.values()))
    line = quoted(f"{STATED}={{{pairs}}}")
    return f"State each value's class, or None to ignore it, as in: --cfg-options {line}"


def voc_colours(count: int) -> np.ndarray:
    """(count, 3) uint8: the palette of PASCAL VOC, made from the bits of each index."""
    index, colours = np.arange(count)[:, None], np.zeros((count, 3), np.uint8)
    for level in range(8):
        colours |= ((index >> 3 * level + np.arange(3) & 1) << 7 - level).astype(np.uint8)
    return colours
