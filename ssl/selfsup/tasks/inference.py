"""The one loop that runs a trained model over images."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.pictures import Pictures
from selfsup.data.batches.workers import default_workers
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.tasks.collect import NOTHING_READABLE, run_batches
from selfsup.tasks.loaded import LoadedModel


class Prediction(NamedTuple):
    """A model's result for one image.

    Attributes:
        number: The image's place in its set.
        picture: The whole image (H, W, C), unless its task's `Predictor` loads it in another way.
        result: What the `Predictor` gave: by default a dict of the model's outputs.
        mask: The true mask, in a set that has masks.
    """

    number: int
    picture: np.ndarray
    result: Any
    mask: np.ndarray | None = None


class Predictor:
    """Turns pictures into results. A subclass may slice them, or load them in another way."""

    def __init__(
        self, model: LoadedModel, batch_size: int | None = None, default_batch_size: int = 32
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise SelfsupError(f"The batch size must be positive, not {batch_size}.")
        self.model, self.batch_size = model, batch_size or default_batch_size

    def batches(self, images: ImageSet, skip_unreadable: bool) -> tuple[BatchSet, int]:
        """What loads the pictures, and how many it should load at once."""
        pictures = Pictures(images, skip_unreadable)
        return pictures, pictures.fitting_batch(self.batch_size)

    def __call__(self, pictures: Sequence[np.ndarray]) -> Sequence[Any]:
        return self.model.run(pictures)

    def run(self, batch: dict[str, Any]) -> Sequence[Any]:
        """The results for one batch of the set that `batches` gave."""
        return self(batch["inputs"])


def infer(
    predictor: Predictor,
    images: ImageSet,
    *,
    skip_unreadable: bool = False,
    keep: Callable[[Prediction], Any] = lambda prediction: prediction,
    workers: int | None = None,
    together: bool = False,
) -> Iterator[Any]:
    """Yield `keep(prediction)` for each readable image, in order.

    With `together`, all processes call this, and each gets a share of the images.
    """

    def run(batch: dict[str, Any]) -> list[Any]:
        numbers, pictures = list(map(int, batch["index"])), batch["inputs"]
        masks = batch["labels"] if isinstance(dataset, Pictures) else [None] * len(numbers)
        return list(map(keep, map(Prediction, numbers, pictures, predictor.run(batch), masks)))

    if not len(images):
        raise SelfsupError("There are no images to run the model on.")
    model, count = predictor.model, 0
    dataset, size = predictor.batches(images.in_format(model.preprocessing.pixels), skip_unreadable)
    if workers is None and size < predictor.batch_size and not together:
        workers = min(1, default_workers(model.device.type))  # more would hold many large pictures
    options: dict[str, Any] = {"device": model.device, "batch_size": size, "workers": workers}
    for items in run_batches(dataset, run, together=together, **options):
        count += len(items)
        yield from items
    if not count and not together:
        raise SelfsupError(NOTHING_READABLE)
