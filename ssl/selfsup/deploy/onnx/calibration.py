"""The pictures that an export is calibrated and checked on."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selfsup.console import progress, warn_once
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images, open_splits, with_open_source
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.deploy.samples import sample_pictures
from selfsup.errors import SelfsupError
from selfsup.models.input_scale import check_scale
from selfsup.storage.pixel_format import PixelFormat
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.ports import INPUT

_REMEDY = "Calibrate on images in the units of the data.value_range that it was trained with."


def training_images(source: str | Path, settings: DataSettings | None = None) -> ImageSet:
    """The images to calibrate on. Those that a set is validated on are left out."""
    settings = with_open_source(settings or DataSettings(str(source)))
    everything = open_images(str(source), settings)
    return everything if len(everything) == 1 else open_splits(settings).train


class Calibration:
    """A seeded sample of the user's images, and a few others for the check."""

    def __init__(self, source: str | Path | ImageSet, count: int, pixels: PixelFormat) -> None:
        images = source if isinstance(source, ImageSet) else training_images(source)
        check_scale(pixels, images, _REMEDY)
        self._images = images.in_format(pixels)
        self._order = np.random.default_rng(0).permutation(len(self._images)).tolist()
        self._count = min(count, len(self._order))

    def _take(self, order: list[int], count: int) -> Iterator[np.ndarray]:
        taken = 0
        for index in order:
            try:
                yield self._images.load(index)
            except UnreadableImage as error:
                warn_once(f"{error} Calibration goes on without it.")
                continue
            if (taken := taken + 1) == count:
                return
        if not taken:
            raise SelfsupError("None of the calibration images is readable.")

    def others(self, count: int) -> list[np.ndarray]:
        """Images for the check. They differ from the calibration's if the set is large enough."""
        return (list(self._take(self._order[::-1], count)) * count)[:count]

    def feeds(self, pipeline: Pipeline) -> Iterator[dict[str, np.ndarray]]:
        copies = pipeline.signature.batch_size or 1
        for image in progress(self._take(self._order, self._count), "calibrating", self._count):
            yield pipeline.prepare([pipeline.typical_part(image)] * copies)[0]


def check_batches(
    pipeline: Pipeline, size: tuple[int, int], pictures: Calibration | None
) -> list[np.ndarray]:
    """Inputs that differ from the traced ones in every way that the graph allows."""
    signature, divisor = pipeline.signature, pipeline.description.size_divisor
    few, many = (signature.batch_size or count for count in (1, 3))
    if pictures is not None:
        images = list(map(pipeline.typical_part, pictures.others(few + many)))
    else:  # not square, so that a detector's input has padding
        lower = max(size[0] * 5 // 7, 1), size[1]
        images = sample_pictures(few + many, lower, 1, pipeline.preprocessing.pixels)
    batches = [pipeline.prepare(part)[0][INPUT] for part in (images[:few], images[few:])]
    if signature.size == (None, None):
        step = max(divisor, 32)
        for axis, batch in enumerate(batches):  # one taller and one wider
            margins = [(0, 0), (0, 0), (0, step * (axis == 0)), (0, step * (axis == 1))]
            batches[axis] = np.pad(batch, margins, "constant" if divisor > 1 else "symmetric")
    return batches
