"""Masks drawn over their pictures."""

from __future__ import annotations

import colorsys

import numpy as np

from selfsup.data import geometry

_BACKGROUNDS = ("background", "_background_", "bg", "0", "#000000")
_OPACITY = 0.5


def is_background(name: str) -> bool:
    return name.lower() in _BACKGROUNDS


def class_colours(count: int) -> np.ndarray:
    """(count, 3) uint8. Hues step by the golden ratio, so neighbours in the list differ."""
    colours = [colorsys.hsv_to_rgb(0.618 * n % 1, 0.9, 1 - n // 8 % 3 / 4) for n in range(count)]
    return np.rint(255 * np.array(colours)).astype(np.uint8)


def overlay(
    picture: np.ndarray, mask: np.ndarray, classes: tuple[str, ...], longest: int
) -> np.ndarray:
    """An RGB picture tinted by class, and shrunk to `longest`. A background is left clear."""
    size = geometry.scaled(mask.shape, min(1.0, longest / max(mask.shape)))
    picture, mask = geometry.resize_sharply(picture, size), geometry.resize_mask(mask, size)
    tinted = np.array([not is_background(name) for name in classes])[mask] & (mask >= 0)
    drawn = picture.copy()
    drawn[tinted] = (1 - _OPACITY) * picture[tinted] + _OPACITY * class_colours(len(classes))[
        mask[tinted]
    ]
    return drawn
