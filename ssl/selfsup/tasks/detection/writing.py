"""A detector's predictions as COCO results with pictures to look at, or as a set."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.data.dataset import BOXES, Dataset
from selfsup.data.images import ImageSet
from selfsup.data.readers.boxes.files import PREDICTIONS
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections, category_ids_in, records, write_results
from selfsup.data.targets.shapes import decode
from selfsup.data.writers.formats import Shape
from selfsup.data.writers.outlines import outlines
from selfsup.storage.atomic import atomic_path
from selfsup.storage.outputs import reserve
from selfsup.tasks import prelabels
from selfsup.tasks.detection.answers import checked_threshold
from selfsup.tasks.detection.drawing import draw
from selfsup.tasks.inference import Prediction
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.output_paths import picture_paths, relative_names
from selfsup.tasks.results import Predictions


def write(
    model: LoadedModel,
    images: ImageSet,
    predictions: Iterable[Prediction],
    out: Path,
    *,
    threshold: float = 0.5,
    pictures: bool = True,
    format: str | None = None,
) -> Predictions:
    """Write `out/predictions.json`, and for each image a picture of what scores over `threshold`.

    The file holds every detection, since mAP needs the weak ones too. Pictures keep their paths
    below the images' common folder, so equal names do not collide. With a `format`, `out` is a
    set instead, of the images and the objects that reach `threshold`.
    """
    checked_threshold(threshold)
    if format is not None:
        copies = prelabels.with_copies(model, images, predictions, out, format)
        shapes_of, known = partial(_shapes, threshold=threshold), model.description.category_ids
        count = prelabels.write_shapes(copies, shapes_of, out, format, model.classes, known)
        summary = f"Pre-labelled {count:,} objects that score at least {threshold:g}."
        return Predictions(out, summary=summary, objects=count)
    annotated = _annotations(images, model.data.source)
    names, ids = relative_names(images.paths()), _image_ids(images, annotated, model.data.source)
    reserve(out, [PREDICTIONS])
    targets = picture_paths(out, names) if pictures else []
    classes, category_ids = model.classes, model.description.category_ids
    if annotated:
        fullest = max(annotated, key=lambda boxes: len(boxes.classes))
        category_ids = category_ids_in(fullest, classes, category_ids)
    counts = []

    def rows() -> Iterator[dict[str, Any]]:
        for number, picture, found, _ in predictions:
            sure = found.select(found.scores >= threshold)
            counts.append(len(sure))
            if pictures:
                shown = model.preprocessing.pixels.picture(picture)
                with atomic_path(targets[number]) as scratch:
                    draw(shown, sure, classes, category_ids).save(scratch, quality=92)
            yield from records(found, ids[number], names[number], classes, category_ids)

    write_results(out / PREDICTIONS, rows())
    found = f"{sum(counts):,} objects that score at least {threshold:g}"
    summary = f"Found {found} in {len(counts):,} images."
    return Predictions(out / PREDICTIONS, summary=summary, objects=sum(counts))


def _shapes(found: Detections, threshold: float) -> list[Shape]:
    sure = found.select(found.scores >= threshold)
    boxes, labels = sure.boxes.tolist(), sure.labels.tolist()
    if sure.masks is None:
        return list(map(Shape, labels, boxes))
    frames = sure.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]].round(2)  # for an empty mask
    rings = [outlines(decode(code) > 0) or [frame] for code, frame in zip(sure.masks, frames)]
    return list(map(Shape, labels, boxes, rings))


def _annotations(images: ImageSet, source: Any) -> list[Boxes]:
    """The splits of a detection set that `images` come from. The results must use their ids."""
    if isinstance(images.targets, Boxes):
        return [images.targets]
    is_set = isinstance(source, Dataset) and source.targets == BOXES
    return [part.boxes for part in source.splits.values()] if is_set else []


def _image_ids(images: ImageSet, annotated: list[Boxes], source: Any) -> Sequence[int | str]:
    """A detection set's own ids, else the files' stems if they are numbers, else 1, 2, ..."""
    paths = images.paths()
    stems = [Path(path).stem for path in paths]
    if known := {image.path: image.image_id for boxes in annotated for image in boxes.images}:
        taken = set(known.values())
        for path, stem in zip(paths, stems):
            known.setdefault(path, os.path.relpath(path, str(source)) if stem in taken else stem)
            taken.add(stem)
        if len(set(ids := [known[path] for path in paths])) == len(ids):
            return ids
    if all(map(str.isdecimal, stems)) and len(set(map(int, stems))) == len(stems):
        return list(map(int, stems))
    return range(1, len(paths) + 1)
