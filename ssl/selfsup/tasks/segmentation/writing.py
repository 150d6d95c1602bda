"""A segmenter's predictions as masks of class indices, and as pictures to look at."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path, write_json
from selfsup.tasks.inference import Prediction
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.output_paths import picture_paths, relative_names
from selfsup.tasks.results import Predictions
from selfsup.tasks.segmentation.drawing import class_colours, overlay

LEGEND = "legend.json"
FORMAT_VERSION = 1
_LONGEST_OVERLAY = 2048


def write(
    model: LoadedModel,
    images: ImageSet,
    predictions: Iterable[Prediction],
    out: Path,
    *,
    pictures: bool = True,
) -> Predictions:
    """Write `masks/`, `overlays/` and `legend.json`, which gives each index's name and colour.

    Files keep their paths below the images' common folder, so equal names do not collide.
    """
    if not (out / LEGEND).exists() and next((out / "masks").glob("*"), None):
        raise SelfsupError(
            f"{out / 'masks'} holds files that `predict` did not write. Choose another --out."
        )
    names = relative_names(images.paths())
    stems = [os.path.splitext(name)[0] for name in names]
    masks = picture_paths(out / "masks", [f"{stem}.png" for stem in stems], images)
    overlays = picture_paths(out / "overlays", [f"{stem}.jpg" for stem in stems], images)
    legend = [
        {"index": index, "name": name, "colour": f"#{colour.tobytes().hex()}"}
        for index, (name, colour) in enumerate(
            zip(model.classes, class_colours(len(model.classes)))
        )
    ]
    write_json(out / LEGEND, {"format_version": FORMAT_VERSION, "classes": legend})
    done = 0
    for index, picture, mask, _ in predictions:
        with atomic_path(masks[index]) as scratch:
            Image.fromarray(mask).save(scratch, "PNG")
        if pictures:
            shown = model.preprocessing.pixels.picture(picture)
            drawn = overlay(shown, mask, model.classes, _LONGEST_OVERLAY)
            with atomic_path(overlays[index]) as scratch:
                Image.fromarray(drawn).save(scratch, "JPEG", quality=92)
        done += 1
    summary = f"Segmented {done:,} images into {len(model.classes)} classes."
    return Predictions(out / "masks", summary=summary)
