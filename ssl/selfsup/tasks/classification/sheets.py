"""Pictures about classes: captioned contact sheets and the confusion matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.storage.atomic import atomic_path

_SIDE, _GAP, _LINE = 144, 6, 13
_SHOWN_SIDE = 320
_MATRIX_CLASSES = 30


def thumbnail(images: ImageSet, index: int, side: int) -> np.ndarray:
    """An RGB square that holds the whole image. It is grey if that can no longer be read."""
    try:
        picture = Image.fromarray(images.pixels.picture(images.load(index, side)))
    except UnreadableImage:
        return np.full((side, side, 3), 200, np.uint8)
    return np.asarray(ImageOps.pad(picture, (side, side), color="white"))


def _font(size: int) -> ImageFont.FreeTypeFont:
    from matplotlib.font_manager import findfont

    return ImageFont.truetype(findfont("DejaVu Sans"), size)


def captioned(picture: np.ndarray, lines: Sequence[str]) -> Image.Image:
    """An RGB picture at a size that suits a screen, above some lines of text."""
    shown = ImageOps.contain(Image.fromarray(picture), (_SHOWN_SIDE, _SHOWN_SIDE))
    canvas = Image.new("RGB", (_SHOWN_SIDE, shown.height + 20 * len(lines) + _GAP), "white")
    canvas.paste(shown)
    pen = ImageDraw.Draw(canvas)
    for row, line in enumerate(lines):
        text = line.encode(errors="replace").decode()
        pen.text((0, shown.height + 20 * row + 3), text, "black", _font(15))
    return canvas


def write_sheet(images: ImageSet, captions: Sequence[str], out: Path) -> Path:
    """The images in reading order, each above its caption, in the format of `out`'s ending."""
    font, columns = _font(10), min(len(images), 10)
    width = _SIDE + _GAP
    height = width + _LINE * max(caption.count("\n") + 1 for caption in captions)
    sheet = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for index, caption in enumerate(captions):
        tile = Image.new("RGB", (_SIDE, height), "white")  # it cuts long captions off
        tile.paste(Image.fromarray(thumbnail(images, index, _SIDE)))
        text = caption.encode(errors="replace").decode()
        ImageDraw.Draw(tile).multiline_text((0, _SIDE + 1), text, "black", font, spacing=2)
        sheet.paste(tile, (index % columns * width + _GAP // 2, index // columns * height))
    with atomic_path(out) as scratch:
        sheet.save(scratch, quality=90)
    return out


def plot_confusion(matrix: np.ndarray, classes: Sequence[str], out: Path) -> Path:
    """Counts, shaded by their share of the row. Of many classes, the most confused ones."""
    from matplotlib.figure import Figure

    errors = matrix.sum(0) + matrix.sum(1) - 2 * matrix.diagonal()
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MATRIX_CLASSES])
    shares = (matrix / matrix.sum(1, keepdims=True).clip(1))[np.ix_(shown, shown)]
    names = [classes[c][:30].encode(errors="replace").decode().replace("$", r"\$") for c in shown]
    side = 3 + 0.4 * len(shown)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    if len(shown) < len(classes):
        axes.set_title(f"The {len(shown)} most confused of {len(classes):,} classes")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), names)
    for y, x in zip(*shares.nonzero()):
        colour = "white" if shares[y, x] > 0.55 else "black"
        count = str(matrix[shown[y], shown[x]])
        axes.text(x, y, count, ha="center", va="center", color=colour, fontsize=8)
    with atomic_path(out) as scratch:
        figure.savefig(scratch, dpi=110, format="png")
    return out
