"""Images as a model is scored on them: resized to its square, with no augmentation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.pictures import cannot_skip
from selfsup.data.fingerprints import Fingerprint, digest
from selfsup.data.images import ImageSet, Wrapper
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.pixels.resize import center_view, center_views, resize_side
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import cached
from selfsup.errors import SelfsupError
from selfsup.storage.preprocessing import Preprocessing


class _Squares(Wrapper):
    """Oblong images at a model's size. Cached in their own shape, they would be resized twice."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing) -> None:
        super().__init__(images)
        self._preprocessing, self._side = preprocessing, preprocessing.image_size

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        return center_view(self._images.load(index, self._side), self._preprocessing)

    def size(self, index: int) -> tuple[int, int]:
        return self._side, self._side

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        found = self._images.fingerprint(indices)
        return found and Fingerprint(digest([found.which, "square", self._side]), found.state)


def _are_oblong(images: ImageSet) -> bool:
    try:
        return bool(np.diff(images.sample_sizes()).any())
    except SelfsupError:  # no sampled image is readable, which loading will report
        return False


class EvaluationSet(BatchSet):
    """Batches of `inputs`, `index` and, for labelled images, `labels`.

    The pixels are the same with and without the cache.
    """

    def __init__(
        self,
        images: ImageSet,
        preprocessing: Preprocessing,
        settings: DataSettings | None = None,
    ) -> None:
        self.preprocessing, self.settings = preprocessing, settings or DataSettings()
        source = images.in_format(preprocessing.pixels)
        if preprocessing.whole_image and self.settings.cache_mb != 0 and _are_oblong(images):
            source = _Squares(source, preprocessing)
        self.images = cached(source, resize_side(preprocessing), self.settings)
        self.labels, self.classes = images.labels, images.classes

    def __len__(self) -> int:
        return len(self.images)

    def order(self, seed: int, epoch: int) -> np.ndarray:
        return np.arange(len(self))

    def batch(self, indices: Sequence[int], moment: Moment | None = None) -> dict[str, Any]:
        chosen = np.array(indices, dtype=np.int64)
        block = self.images.block(chosen) if len(chosen) else None
        skipped: list[tuple[str, str]] = []
        if block is None:
            pixels, chosen = self._one_by_one(chosen, skipped)
        else:
            pixels = center_views(block, self.preprocessing)
        batch: dict[str, Any] = {
            "inputs": torch.from_numpy(pixels).permute(0, 3, 1, 2),
            "index": torch.from_numpy(chosen),
        }
        if self.labels is not None:
            batch["labels"] = torch.from_numpy(self.labels[chosen])
        if skipped:
            batch["skipped"] = skipped
        return batch

    def _one_by_one(
        self, indices: np.ndarray, skipped: list[tuple[str, str]]
    ) -> tuple[np.ndarray, np.ndarray]:
        size, side = self.preprocessing.image_size, resize_side(self.preprocessing)
        kind = self.preprocessing.pixels
        pixels = np.empty((len(indices), size, size, kind.channels), kind.level_type)
        kept: list[int] = []
        for index in indices.tolist():
            try:
                pixels[len(kept)] = center_view(self.images.load(index, side), self.preprocessing)
                kept.append(index)
            except UnreadableImage as error:
                if not self.settings.skip_unreadable_val:
                    raise cannot_skip(error) from None
                skipped.append((self.images.path(index), error.reason))
        return pixels[: len(kept)], np.array(kept, dtype=np.int64)
