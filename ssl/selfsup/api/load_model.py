"""A trained model as a function from images to results."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.api.arguments import data_keys
from selfsup.data.batches.base import Moment
from selfsup.data.given import GivenImages
from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.deploy.loading import open_model
from selfsup.errors import SelfsupError
from selfsup.models.input_scale import fitted, keeps_format
from selfsup.tasks.base import task_of
from selfsup.tasks.loaded import LoadedModel
from selfsup.weights.load import weights_name


def load_model(
    weights: str | Path,
    *,
    image_size: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> TrainedModel:
    """Load a classifier, a detector or a segmenter once, to call it on images.

    Args:
        weights: A run, its folder, a checkpoint or an ONNX file.
        cfg_options: Keys of a config's `data` section, such as `{"data.channels": [2, 1, 0]}`.
        options: `batch_size`, and those of the model's task. A detector has `threshold`,
            `slicing` and `max_detections`, a segmenter `slicing`, and a classifier `recall`.
    """
    settings = DataSettings.from_config(data_keys(cfg_options))
    return TrainedModel(open_model(weights_name(weights), device, image_size), settings, options)


class TrainedModel:
    """Call it with an image for its result, or with a list for a list. Threads may share it.

    Attributes:
        kind: `classifier`, `detector` or `segmenter`.
        classes: The names of its classes.
    """

    def __init__(
        self, model: LoadedModel, settings: DataSettings, options: Mapping[str, Any]
    ) -> None:
        self._model, self._task, self._settings = model, task_of(model), settings
        self.kind, self.classes = model.description.kind, model.classes
        running, self._options = self._task.options_of(
            [self._task.predictor, self._task.answerer],
            {key: value for key, value in options.items() if value is not None},
        )
        self._predictor = self._task.predictor(model, **running)
        self._answerer = self._task.answerer(self._predictor, **self._options)
        is_stated = settings.channels is not None or settings.value_range is not None
        self._needs_format = is_stated or keeps_format(model.preprocessing, settings)
        self._lock = threading.Lock()  # a runtime holds the inputs of one run at a time

    def __repr__(self) -> str:
        return f"<{self.kind} {self._model.name} with {len(self.classes)} classes>"

    def __call__(self, images: Any, **options: Any) -> Any:
        """`images` is a path, a Pillow image or an array, or a list of them.

        An array is (H, W), (H, W, bands) in RGB order, or a stack of those with four axes.
        `options`, such as `threshold`, replace those of `load_model` for this call.
        """
        answerer = self._answerer
        if options := self._task.options(self._task.answerer, **options):
            answerer = self._task.answerer(self._predictor, **self._options | options)
        is_list = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        given = list(images) if is_list else [images]
        with self._lock:
            results = self._run(given) if given else []
        answers = [
            answerer(result, partial(_shown, self._in_format([image])))
            for result, image in zip(results, given)
        ]
        return answers if is_list else answers[0]

    def _in_format(self, given: Sequence[Any]) -> ImageSet:
        images = GivenImages(given, self._settings.max_pixels)
        if self._needs_format:  # the first images complete a stated format, and show their scale
            self._model.use(fitted(self._model.preprocessing, images, self._settings))
            self._needs_format = False
        return images.in_format(self._model.preprocessing.pixels)

    def _run(self, given: Sequence[Any]) -> list[Any]:
        """Not `infer`, whose workers and progress bar would cost more than one image does."""
        for image in given:
            if isinstance(image, str | os.PathLike) and os.path.isdir(image):
                raise SelfsupError(f"{image} is a folder. List its images, or use selfsup.predict.")
        dataset, size = self._predictor.batches(self._in_format(given), skip_unreadable=True)
        results: list[Any] = []
        for start in range(0, len(given), size):
            batch = dataset.batch(range(len(given))[start : start + size], Moment())
            if skipped := batch.get("skipped"):
                raise UnreadableImage(*skipped[0])
            results += self._predictor.run(batch)
        return results


def _shown(image: ImageSet) -> np.ndarray:
    return image.pixels.picture(image.load(0))
