"""The pictures of a detection set.

Coordinates refer to the picture as a viewer shows it, with its EXIF rotation applied. An annotated
size that differs from that picture's is an error: the boxes would silently land elsewhere.
"""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

import numpy as np

from selfsup.console import progress
from selfsup.data.readers.boxes.files import shown_size
from selfsup.data.targets.boxes import Boxes, LabelledImage
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, PixelFormat

if TYPE_CHECKING:
    from selfsup.data.settings import DataSettings


def size_problem(image: LabelledImage, shown: tuple[int, int]) -> str | None:
    if shown == image.size or min(*shown, *image.size) == 0:
        return None
    remedy = "Correct the annotation, or restore the image that was labelled."
    if shown == image.size[::-1]:
        remedy = (
            "Boxes must refer to the picture with its EXIF rotation applied: label it that way, "
            "or remove the orientation tag."
        )
    return (
        f"{image.path} is annotated as {image.size[0]}x{image.size[1]} but shows as "
        f"{shown[0]}x{shown[1]}. {remedy}"
    )


def verify(images: Boxes, scoring: DataSettings | None = None) -> None:
    """Stop before any work is done if sizes disagree, or if the pictures are not there at all.

    With the settings for `scoring`, an unreadable header is treated as it would be then.
    """
    if len(images) and not any(map(os.path.isfile, images.paths)):
        raise SelfsupError(
            f"None of the {len(images)} images of {images.name} was found, such as "
            f"{images.paths[0]}. Put them beside the annotations or in an images/ folder."
        )
    problems = []
    for image in progress(images.images, "checking image sizes", len(images)):
        shown = shown_size(image.path)
        if scoring is not None and min(shown) == 0:
            load_to_score(image, scoring, [])
        if problem := size_problem(image, shown):
            problems.append(problem)
    if problems:
        more = f" `selfsup check` lists {len(problems) - 1} more." if len(problems) > 1 else ""
        raise SelfsupError(problems[0] + more)


def load(
    image: LabelledImage, longer_side: int | None, max_pixels: int, pixels: PixelFormat = RGB
) -> np.ndarray:
    """The picture; given `longer_side`, possibly a smaller one that is still at least that long."""
    from selfsup.data.pixels.decode import decode

    min_side = None
    if longer_side is not None and min(image.size) > 0:
        min_side = math.ceil(longer_side * min(image.size) / max(image.size))
    return decode(image.path, min_side=min_side, max_pixels=max_pixels, pixels=pixels)


def load_to_score(
    image: LabelledImage, settings: DataSettings, skipped: list[tuple[str, str]]
) -> np.ndarray | None:
    """The image at full size, in `settings.pixels`. None, and an entry in `skipped`, if the
    settings let it fail."""
    from selfsup.data.pixels.decode import UnreadableImage

    try:
        return load(image, None, settings.max_pixels, settings.pixels or RGB)
    except UnreadableImage as error:
        if not settings.skip_unreadable_val:
            raise SelfsupError(
                f"{error} Leaving it out would change the score. Repair the file, or set "
                "data.skip_unreadable_val=True (--skip-unreadable for selfsup evaluate)."
            ) from None
        skipped.append((image.path, error.reason))
        return None
