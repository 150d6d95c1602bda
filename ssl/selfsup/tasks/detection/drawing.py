"""Boxes, masks and labels drawn over a picture."""

from __future__ import annotations

import colorsys
import functools
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from selfsup.data.targets import shapes as masks
from selfsup.data.targets.detections import Detections

_MASK_OPACITY = 110


def colour(label: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that neighbouring classes never look alike."""
    return tuple(
        round(255 * v) for v in colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.85, 0.95)
    )


@functools.cache
def _font() -> tuple[str, frozenset[int]]:
    """The file of a font that comes with matplotlib, and the characters that it has."""
    from matplotlib import ft2font, get_data_path

    path = os.path.join(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return path, frozenset(ft2font.FT2Font(path).get_charmap())


def caption(name: str, category_id: int) -> str:
    """A class's name, or its id if the font would show empty boxes."""
    name = " ".join(name.split())
    return name if _font()[1].issuperset(map(ord, name)) else f"id {category_id}"


def draw(
    picture: np.ndarray, found: Detections, classes: Sequence[str], category_ids: Sequence[int]
) -> Image.Image:
    canvas = Image.fromarray(picture)
    found = found.select(np.argsort(found.scores))  # the surest ends up on top
    boxes, labels = found.boxes.tolist(), found.labels.tolist()
    for code, (x1, y1, x2, y2), label in zip(found.masks or (), boxes, labels):
        left, top = max(int(x1), 0), max(int(y1), 0)
        inside = masks.decode(code)[top : int(y2) + 1, left : int(x2) + 1]
        stencil = Image.fromarray(np.ascontiguousarray(inside) * np.uint8(_MASK_OPACITY))
        canvas.paste(colour(label), (left, top), stencil)

    # Sized by the objects as well: on a mosaic of small ones, large labels would hide everything.
    typical = np.median(found.boxes[:, 2:] - found.boxes[:, :2]) if len(found) else 0
    text_size = max(10, round(min(max(canvas.size) / 45, typical / 6)))
    font, pen = ImageFont.truetype(_font()[0], text_size), ImageDraw.Draw(canvas)
    for box, label in zip(boxes, labels):
        pen.rectangle(box, outline=colour(label), width=max(1, text_size // 6))
    for box, label, score in zip(boxes, labels, found.scores.tolist()):
        text = f"{caption(classes[label], category_ids[label])} {score:.2f}"
        width, height = pen.textlength(text, font) + 4, text_size + 3
        x, y = max(min(box[0], canvas.width - width), 0), max(box[1] - height, 0)
        red, green, blue = colour(label)
        ink = "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 120 else "white"
        pen.rectangle((x, y, x + width, y + height), fill=colour(label))
        pen.text((x + 2, y), text, fill=ink, font=font)
    return canvas
