"""A file of its own for any image, with the pixels that it has in its source."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from selfsup.data.images import ImageSet
from selfsup.data.names import is_image_name
from selfsup.data.pixels.levels import missing

_LONGEST_STEM = 200  # bytes


def distinct_stems(names: Iterable[str]) -> list[str]:
    """File names without folders or endings, which differ even where case is ignored."""
    taken: dict[str, str] = {}
    for name in names:
        name = os.path.splitext(name)[0] if is_image_name(name) else name
        stem = re.sub(r"[^\w .()+-]+", "_", name).encode()[-_LONGEST_STEM:].decode(errors="ignore")
        stem = free = stem.strip("._ ") or "image"
        count = 1
        while free.lower() in taken:
            count += 1
            free = f"{stem}_{count}"
        taken[free.lower()] = free
    return list(taken.values())


def copy_image(images: ImageSet, index: int, folder: Path, stem: str, previews: Path) -> Path:
    """Copy an image's file, or save all the bands of a tile, a frame or an array.

    One that is no 8-bit picture also gets a PNG in `previews`, in the format of `images`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    source, is_picture = images.source(index), images.is_plain(index)
    if isinstance(source, str) and is_image_name(source):
        target = Path(shutil.copyfile(source, folder / (stem + os.path.splitext(source)[1])))
    else:
        bands = images.bands(index)
        values, count = bands.values, bands.values.shape[2]
        is_picture = values.dtype == np.uint8 and (count in (1, 3) or is_picture)
        target = folder / (stem + (".png" if is_picture else ".npy"))
        if is_picture:
            Image.fromarray(values[..., 0] if count == 1 else values).save(target)
        else:  # an array has no tag for "no data", and these values are read in the same way
            lowest = np.nan if values.dtype.kind == "f" else np.iinfo(values.dtype).min
            np.save(target, np.where(missing(bands, values), values.dtype.type(lowest), values))
    if not is_picture:
        previews.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images.pixels.picture(images.load(index))).save(previews / f"{stem}.png")
    return target
