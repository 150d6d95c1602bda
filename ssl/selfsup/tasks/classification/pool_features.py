"""The features that `select` chooses by: computed, or stored by `embed`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import quoted, warn_once
from selfsup.data.dataset import HELD_OUT
from selfsup.data.identity import among
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.names import split_name
from selfsup.data.opening import open_images
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.features import is_features_file, read_features
from selfsup.storage.seen import contains
from selfsup.tasks.features.embedding import finite, forward_all
from selfsup.tasks.output_paths import relative_names
from selfsup.weights.history import seen_by


class PoolFeatures:
    """Features read from a file of `embed`, or computed by weights where the file has none.

    Args:
        weights, images: Either may be a file of `embed`.
        open_encoder: Opens `weights` for some data, and is called only if they are needed.
        loading: For `forward_all`.

    Attributes:
        seen: What the weights were trained and validated on.
    """

    def __init__(
        self,
        weights: Any,
        images: Any,
        settings: DataSettings,
        open_encoder: Callable[[Any, DataSettings], Any],
        **loading: Any,
    ) -> None:
        self._file = next(filter(is_features_file, (images, weights)), None)
        self._weights = None if is_features_file(weights) else weights
        self.images = None if is_features_file(images) else images
        if self._file is None and images is None:
            raise SelfsupError("Say which IMAGES to choose from, or give an .npz file of `embed`.")
        self._settings, self._open_encoder, self._loading = settings, open_encoder, loading
        self._encoder: Any = None
        self.seen = seen_by(self._weights)
        if self._file is not None:
            self._content = content = read_features(self._file)
            self._stored, self._paths = finite(torch.from_numpy(content.features)), content.paths
            self.seen |= content.seen

    def pool(self) -> tuple[ImageSet, Tensor]:
        if self.images is not None:
            return self.of(open_images(self.images, self._settings))
        if not any(map(os.path.isfile, self._paths[:: len(self._paths) // 100 + 1])):
            raise SelfsupError(
                f"The images of {self._file}, such as {self._paths[0]}, are no files here. Run "
                f"this where `embed` ran, or name them: selfsup select {quoted(self._file)} IMAGES"
            )
        return FileSet(self._paths, max_pixels=self._settings.max_pixels), self._stored

    def held_out(self, pool: ImageSet, keys: np.ndarray) -> np.ndarray:
        """Which images of `pool` have one of `keys`, or were in a val or test split for `embed`."""
        if self._file is None:
            return among(pool, keys)
        known, flags = self._content.keys, self._content.held_out
        if self.images is None and known is not None:
            found = contains(keys, known)
        else:
            found = among(pool, keys)
        flags = _in_held_out_folders(self._paths) if flags is None else flags
        if self.images is not None:
            flags = np.append(flags, False)[places_in(pool, self._paths)]
        return found if flags.all() else found | flags  # such a split may be the pool on purpose

    def of(self, images: ImageSet) -> tuple[ImageSet, Tensor]:
        """The readable `images` and their features."""
        if self._file is None:
            return self._computed(images)
        places = np.array(places_in(images, self._paths))
        if (places >= 0).all():
            return images, self._stored[places]
        if self._weights is not None:
            self._check_weights()
            return self._computed(images)
        missing = f"{(places < 0).sum():,} images, such as {images.path(int(places.argmin()))}"
        if (places < 0).all():
            raise SelfsupError(
                f"{self._file} has no features for {missing}. To compute them, name the weights "
                f"too: selfsup select WEIGHTS {quoted(self._file)}"
            )
        warn_once(f"{self._file} has no features for {missing}, so they are left out.")
        return images.subset(np.flatnonzero(places >= 0)), self._stored[places[places >= 0]]

    def _computed(self, images: ImageSet) -> tuple[ImageSet, Tensor]:
        if self._encoder is None:
            source: Any = self.images or self._paths[:64]
            settings = dataclasses.replace(self._settings, source=source)
            self._encoder = self._open_encoder(self._weights, settings)
        features, kept = forward_all(self._encoder, images, self._settings, **self._loading)
        return images.subset(kept.numpy()), finite(features)

    def _check_weights(self) -> None:
        """New features are only comparable if the stored ones would come out the same."""
        sample = FileSet(self._paths[:8], max_pixels=self._settings.max_pixels)
        sample_read, again = self._computed(sample)
        stored = self._stored[places_in(sample_read, self._paths[:8])]
        if again.shape != stored.shape or (again - stored).norm() > 0.02 * stored.norm():
            raise SelfsupError(
                f"{self._file} was not made by these weights at this size. Give the WEIGHTS and "
                "--image-size that `embed` was given."
            )


def _in_held_out_folders(paths: Sequence[str]) -> np.ndarray:
    """For a file that records no splits: which paths lead through a folder named for one."""
    folders = [os.path.dirname(name) for name in relative_names(paths)]
    held = {
        folder
        for folder in set(folders)
        if any(split_name(name) in HELD_OUT for name in folder.split(os.sep))
    }
    return np.array([folder in held for folder in folders])


def places_in(images: ImageSet, paths: Sequence[str]) -> list[int]:
    """Where each image is in `paths`, or -1. Links are resolved only for equal file names."""
    own = [images.path(index) for index in range(len(images))]
    exact = {path: place for place, path in enumerate(paths)}
    names = {os.path.basename(path) for path in own if path not in exact}
    real = {
        os.path.realpath(p): place for place, p in enumerate(paths) if os.path.basename(p) in names
    }
    return [exact[path] if path in exact else real.get(os.path.realpath(path), -1) for path in own]
