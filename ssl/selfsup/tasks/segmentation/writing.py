"""A segmenter's predictions as masks of class indices, with pictures to look at, or as a set."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from selfsup.data.images import ImageSet
from selfsup.data.writers.formats import Shape, write_voc_masks
from selfsup.data.writers.outlines import outlines
from selfsup.storage.atomic import atomic_path, write_json, write_text
from selfsup.storage.outputs import reserve
from selfsup.tasks import prelabels
from selfsup.tasks.inference import Prediction
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.output_paths import picture_paths, relative_names
from selfsup.tasks.results import Predictions
from selfsup.tasks.segmentation.drawing import class_colours, is_background, overlay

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
    format: str | None = None,
) -> Predictions:
    """Write `masks/`, `overlays/` and `legend.json`, which gives each index's name and colour.

    Files keep their paths below the images' common folder, so equal names do not collide.
    With a `format`, `out` is a set instead: of masks for `voc`, and else of polygons.
    """
    if format is not None:
        _write_set(
            model, prelabels.with_copies(model, images, predictions, out, format), out, format
        )
        return Predictions(out, summary=f"Pre-labelled {len(model.classes)} classes.")
    reserve(
        out, [LEGEND, "classes.txt", "masks/"]
    )  # predicted masks are never mixed with true ones
    names = relative_names(images.paths())
    stems = [os.path.splitext(name)[0] for name in names]
    masks = picture_paths(out, [f"masks/{stem}.png" for stem in stems])
    overlays = picture_paths(out, [f"overlays/{stem}.jpg" for stem in stems if pictures])
    legend = [
        {"index": index, "name": name, "colour": f"#{colour.tobytes().hex()}"}
        for index, (name, colour) in enumerate(
            zip(model.classes, class_colours(len(model.classes)))
        )
    ]
    write_json(out / LEGEND, {"format_version": FORMAT_VERSION, "classes": legend})
    write_text(out / "classes.txt", "".join(f"{name}\n" for name in model.classes))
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


def _write_set(
    model: LoadedModel, copies: Iterable[tuple[Path, Prediction]], out: Path, format: str
) -> None:
    if format == "voc":
        colours = class_colours(len(model.classes))
        colours[[name == "background" for name in model.classes]] = 0  # as CVAT has it
        write_voc_masks(out, ((f, each.result) for f, each in copies), model.classes, colours)
        return
    drawn = [index for index, name in enumerate(model.classes) if not is_background(name)]

    def shapes_of(mask: np.ndarray) -> list[Shape]:
        return [
            Shape(label, [*ring.min(0).tolist(), *ring.max(0).tolist()], [ring])
            for label, index in enumerate(drawn)
            for ring in outlines(mask == index)
        ]

    names, ids = [model.classes[index] for index in drawn], range(1, len(drawn) + 1)
    prelabels.write_shapes(copies, shapes_of, out, format, names, ids)
