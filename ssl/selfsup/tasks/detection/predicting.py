"""A detector run on images: pictures to look at, and COCO results."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from selfsup.data.detection import Boxes, is_detection_set
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.names import IMAGE_SUFFIXES
from selfsup.data.readers.boxes import files
from selfsup.data.readers.files import files_in
from selfsup.data.targets.detections import category_ids_in, records, write_results
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path
from selfsup.tasks.detection.drawing import draw
from selfsup.tasks.detection.slicing import Slicing, predictor_of
from selfsup.tasks.loaded import LoadedModel, in_batches
from selfsup.tasks.output_paths import picture_paths, relative_names, without_earlier_output
from selfsup.tasks.results import Predictions

RESULTS = files.PREDICTIONS


def predict(
    model: LoadedModel,
    images: str | Path,
    out: Path,
    *,
    split: str | None = None,
    threshold: float = 0.5,
    pictures: bool = True,
    slicing: Slicing | None = None,
    max_detections: int | None = None,
    batch_size: int = 4,
) -> Predictions:
    """Write `out/predictions.json`, and for each image a picture of what scores over `threshold`.

    The file holds every detection, since mAP needs the weak ones too. Pictures keep their paths
    below the images' common folder, so equal names do not collide.
    """
    if not 0 <= threshold <= 1:
        raise SelfsupError(f"--threshold is a score from 0 to 1, not {threshold}.")
    source, ids, truth = _open(images, split, out, model)
    names = relative_names([source.path(i) for i in range(len(source))])
    targets = picture_paths(out, names, source) if pictures else []
    predictor = predictor_of(model, slicing, max_detections)
    done = objects = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal done, objects
        classes, category_ids = predictor.classes, predictor.category_ids
        if truth is not None:
            category_ids = category_ids_in(truth, classes, category_ids)
        for index, picture, found in in_batches(predictor, model.read(source), batch_size):
            sure = found.select(found.scores >= threshold)
            done, objects = done + 1, objects + len(sure)
            if pictures:
                shown = model.preprocessing.pixels.picture(picture)
                with atomic_path(targets[index]) as scratch:
                    draw(shown, sure, classes, category_ids).save(scratch, quality=92)
            yield from records(found, ids[index], names[index], classes, category_ids)
        if not done:
            raise SelfsupError(f"No image in {images} can be read.")

    write_results(out / RESULTS, rows())
    summary = f"Found {objects:,} objects that score at least {threshold:g} in {done:,} images."
    return Predictions(out / RESULTS, done, len(source) - done, summary, objects)


def _open(
    images: str | Path, split: str | None, out: Path, model: LoadedModel
) -> tuple[ImageSet, Sequence[int | str], Boxes | None]:
    """The images and their ids: a detection set's own, else numeric stems, else 1, 2, ...

    The last item is a detection set whose category ids the results must use.
    """
    truth = None
    if split is not None:
        chosen = DetectionSplits(images, model.data).as_given(split)
        return FileSet(chosen.paths), chosen.image_ids, chosen
    if is_detection_set(images, model.data):
        splits = DetectionSplits(images, model.data)
        sets = [splits.read(name) for name in splits.layout.readers]
        truth = max(sets, key=lambda found: len(found.classes), default=None)
        known = {image.path: image.image_id for found in sets for image in found.images}
        others = [path for found in sets for path in found.unlabelled if path not in known]
        others += _beside([*known, *others]) if os.path.isdir(images) else []
        taken = set(known.values())
        for path in dict.fromkeys(others):
            stem = Path(path).stem
            known[path] = os.path.relpath(path, images) if stem in taken else stem
            taken.add(stem)
        source: ImageSet = FileSet(list(known))
        if len(set(known.values())) == len(known):
            return source, list(known.values()), truth
    else:
        source = model.open(images)
    source = without_earlier_output(source, out, RESULTS)
    stems = [Path(source.path(index)).stem for index in range(len(source))]
    if all(map(str.isdecimal, stems)) and len(set(map(int, stems))) == len(stems):
        return source, list(map(int, stems)), truth
    return source, range(1, len(source) + 1), truth


def _beside(paths: Iterable[str]) -> list[str]:
    """The other images in the folders of `paths`, which are not annotated yet."""
    listed = {Path(os.path.abspath(path)) for path in paths}
    folders = sorted({path.parent for path in listed})
    found = (path for folder in folders for path in files_in(folder, *IMAGE_SUFFIXES))
    return [str(path) for path in found if path not in listed]
