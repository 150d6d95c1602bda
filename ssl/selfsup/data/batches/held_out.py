"""A run's held-out images, as validation sees them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.dataset import match_classes
from selfsup.data.opening import open_dataset, resolve_settings, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from selfsup.storage.preprocessing import Preprocessing


@DATASETS.register_module()
class HeldOutImages(EvaluationSet):
    """For ValidateHook's `dataset`: the held-out part of the run's data, or of `source`.

    The hook supplies the other arguments. Labels are matched to the model's `classes` by name.
    """

    def __init__(
        self,
        source: str | Mapping[str, Any] | None = None,
        data: DataSettings | None = None,
        preprocessing: Preprocessing | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        data = data or DataSettings()
        if source is not None:
            data = dataclasses.replace(data, val_source=None)
            data = dataclasses.replace(data, source=open_dataset(source, data))
        if preprocessing is None:
            sizes = resolve_settings(data)
            preprocessing = Preprocessing().for_new_model(sizes.image_size, sizes.crop_ratio)
            preprocessing = preprocessing.with_pixels(data.pixels or preprocessing.pixels)
        splits = supervised_splits(data)
        images, self.chooses = splits.queries, splits.chooses
        if classes and source is not None and images.classes:
            if not set(classes) & set(images.classes):
                raise SelfsupError(f"{source} has none of the classes that the model knows.")
            images = match_classes(images, tuple(dict.fromkeys((*classes, *images.classes))))
        super().__init__(images, preprocessing, data)
