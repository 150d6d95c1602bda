"""A segmenter run on images: masks of class indices, and pictures to look at."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from selfsup.data.images import FileSet, ImageSet
from selfsup.data.segmentation import SegmentationSplits
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path, write_json
from selfsup.tasks.loaded import LoadedModel, in_batches
from selfsup.tasks.output_paths import picture_paths, relative_names, without_earlier_output
from selfsup.tasks.results import Predictions
from selfsup.tasks.segmentation.drawing import class_colours, overlay
from selfsup.tasks.segmentation.windows import MaskPredictor

if TYPE_CHECKING:
    from selfsup.tasks.detection.slicing import Slicing

LEGEND = "legend.json"
FORMAT_VERSION = 1
_LONGEST_OVERLAY = 2048


def predict(
    model: LoadedModel,
    images: str | Path,
    out: Path,
    *,
    split: str | None = None,
    pictures: bool = True,
    slicing: Slicing | None = None,
    batch_size: int | None = None,
) -> Predictions:
    """Write `masks/`, `overlays/` and `legend.json`, which gives each index's name and colour.

    Files keep their paths below the images' common folder, so equal names do not collide.
    """
    predictor = MaskPredictor(model, slicing, batch_size)
    if not (out / LEGEND).exists() and next((out / "masks").glob("*"), None):
        raise SelfsupError(
            f"{out / 'masks'} holds files that `predict` did not write. Choose another --out."
        )
    source = without_earlier_output(_open(model, images, split), out, LEGEND)
    names = relative_names([source.path(index) for index in range(len(source))])
    stems = [os.path.splitext(name)[0] for name in names]
    masks = picture_paths(out / "masks", [f"{stem}.png" for stem in stems], source)
    overlays = picture_paths(out / "overlays", [f"{stem}.jpg" for stem in stems], source)
    legend = [
        {"index": index, "name": name, "colour": f"#{colour.tobytes().hex()}"}
        for index, (name, colour) in enumerate(
            zip(model.classes, class_colours(len(model.classes)))
        )
    ]
    write_json(out / LEGEND, {"format_version": FORMAT_VERSION, "classes": legend})
    done = 0
    for index, picture, mask in in_batches(predictor, model.read(source), predictor.batch_size):
        with atomic_path(masks[index]) as scratch:
            Image.fromarray(mask).save(scratch, "PNG")
        if pictures:
            shown = model.preprocessing.pixels.picture(picture)
            drawn = overlay(shown, mask, model.classes, _LONGEST_OVERLAY)
            with atomic_path(overlays[index]) as scratch:
                Image.fromarray(drawn).save(scratch, "JPEG", quality=92)
        done += 1
    if not done:
        raise SelfsupError(f"No image in {images} can be read.")
    summary = f"Segmented {done:,} images into {len(model.classes)} classes."
    return Predictions(out / "masks", done, len(source) - done, summary)


def _open(model: LoadedModel, images: str | Path, split: str | None) -> ImageSet:
    if split is None:
        return model.open(images)
    paths = SegmentationSplits(str(images), model.data, boxes=True).images_of(split)
    return FileSet(paths, max_pixels=model.data.max_pixels)
