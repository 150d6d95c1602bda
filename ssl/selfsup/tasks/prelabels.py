"""Predictions as a set with its images, for people to correct in a labelling tool."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from selfsup.data.images import ImageSet
from selfsup.data.writers import formats
from selfsup.data.writers.copies import copy_image, distinct_stems
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.outputs import reserve
from selfsup.tasks.inference import Prediction
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.output_paths import relative_names

# Those of every format, so that pre-labels are never mixed into someone's set.
_SET_PARTS = (
    *("images/", "JPEGImages/", "previews/", "annotations/", "Annotations/", "labels/", "masks/"),
    *("SegmentationClass/", "ImageSets/", "classes.txt", "labelmap.txt", "data.yaml"),
)


def with_copies(
    model: LoadedModel, images: ImageSet, predictions: Iterable[Prediction], out: Path, format: str
) -> Iterator[tuple[Path, Prediction]]:
    """Copy each predicted image into the set's one folder of images, and yield its new file."""
    if format not in formats.IMAGE_FOLDERS:
        raise SelfsupError(f"Unknown --format '{format}'. {suggest(format, formats.IMAGE_FOLDERS)}")
    reserve(out, _SET_PARTS)
    images, folder = images.in_format(model.preprocessing.pixels), formats.IMAGE_FOLDERS[format]
    stems = distinct_stems(relative_names(images.paths()))
    for prediction in predictions:
        number = prediction.number
        yield copy_image(images, number, out / folder, stems[number], out / "previews"), prediction


def write_shapes(
    copies: Iterable[tuple[Path, Prediction]],
    shapes_of: Callable[[Any], Sequence[formats.Shape]],
    out: Path,
    format: str,
    classes: Sequence[str],
    ids: Sequence[int],
) -> int:
    """Write the objects that `shapes_of` finds in each result, and return their number."""
    count = 0

    def annotated() -> Iterator[formats.Annotated]:
        nonlocal count
        for file, (_, picture, result, _) in copies:
            shapes = shapes_of(result)
            count += len(shapes)
            yield formats.Annotated(file, picture.shape[1], picture.shape[0], shapes)

    if format == "coco":
        formats.write_coco(out, annotated(), classes, ids)
    else:
        (formats.write_voc if format == "voc" else formats.write_yolo)(out, annotated(), classes)
    return count
