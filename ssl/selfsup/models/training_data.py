"""The training images, unaugmented, for a model that looks at them before it trains."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import progress
from selfsup.data.batches import loading
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.batches.loading import TrainLoader
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.ops import ranks
from selfsup.ops.device import reusing_memory
from selfsup.ops.distributed import rank, world_size
from selfsup.storage.preprocessing import Preprocessing

Encoder = Callable[[Tensor], Tensor]  # from normalised images to (N, D) features


class TrainingData:
    """What `Model.initialize_from_data` is given.

    Attributes:
        from_weights: Whether this is the start of a run, from pretrained weights.
        seconds: The run's time budget, if it has one.
        epochs: About how often each image is seen, if that is known.
        dtype: What autocast computes in during the run. None: it is off.
    """

    chunk = 256  # images that are loaded at once

    def __init__(
        self,
        config: Mapping[str, Any],
        settings: DataSettings,
        loader: TrainLoader,
        *,
        preprocessing: Preprocessing,
        normalize: Callable[[Tensor], Tensor],
        device: torch.device,
        dtype: torch.dtype | None,
        resumed: bool,
    ) -> None:
        length, weights = config["train_cfg"], config["weights"]
        self.device, self.dtype, self.dataset, self.resumed = device, dtype, loader.dataset, resumed
        self.from_weights = not resumed and bool(weights) and not weights.startswith("random:")
        self.seconds = 60 * length["minutes"] if length.get("minutes") else None
        iters = length.get("max_iters")
        self.epochs = iters / len(loader) if iters else length.get("max_epochs")
        self._settings, self._loader = settings, loader
        self._normalize, self.preprocessing = normalize, preprocessing

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def _plain(self, images: ImageSet) -> EvaluationSet:
        lenient = dataclasses.replace(self._settings, skip_unreadable_val=True, cache_mb=0)
        return EvaluationSet(images, self.preprocessing, lenient)

    @cached_property
    def _images(self) -> EvaluationSet:
        own = getattr(self._loader.dataset, "images", None)
        return self._plain(own if isinstance(own, ImageSet) else open_splits(self._settings).train)

    def sample(self, count: int) -> np.ndarray:
        """The sorted indices of up to `count` images, the same in every run."""
        return np.sort(np.random.default_rng(0).permutation(len(self))[:count])

    def pixels(self, indices: Sequence[int] | np.ndarray) -> Tensor:
        """The centre crops of these images, leaving out unreadable ones."""
        return self._images.batch(list(indices))["inputs"]

    def encode(self, encoder: Encoder, pixels: Tensor) -> Tensor:
        """Features on the device. Batches have one shape, so that no row depends on the others."""
        size = 32 if self.device.type == "cpu" else 128
        parts = []
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, self.dtype is not None):
            for part in self._normalize(pixels.to(self.device)).split(size):
                rows = torch.arange(size, device=self.device).clamp_(max=len(part) - 1)
                padded = part[rows].contiguous(memory_format=torch.channels_last)
                parts.append(encoder(padded)[: len(part)].float())
        return torch.cat(parts)

    def map(self, function: Encoder, indices: np.ndarray, label: str) -> Tensor:
        """One row for each image, on the CPU, from `function` of their pixels.

        The processes share the work. An unreadable image's row is 0.
        """
        with ranks.together(watch=True) as alive, reusing_memory(self.device):
            found = []
            for batch in self._chunks(indices, label):
                if len(batch["index"]):
                    found.append((batch["index"], function(batch["inputs"]).cpu()))
                alive()
        parts = [part for own in ranks.from_all(found) for part in own]
        rows = parts[0][1].new_zeros(len(indices), parts[0][1].shape[1])
        for index, values in parts:
            rows[np.searchsorted(indices, index.numpy())] = values
        return rows

    def _chunks(self, indices: np.ndarray, label: str) -> Iterator[dict[str, Any]]:
        own = loading.in_order(len(indices), self.chunk)[rank() :: world_size()]
        requests = [(indices[list(places)].tolist(), moment) for places, moment in own]
        workers = min(self._loader.workers, max(0, len(requests) - 1))
        with contextlib.closing(loading.load(self._images, requests, workers)) as batches:
            yield from progress(batches, label, len(requests))

    def labelled(self, count: int) -> tuple[Tensor, Tensor, Sequence[str]] | None:
        """Pixels, labels and classes of up to `count` labelled images that training may see."""
        bank = open_splits(self._settings).bank
        if bank is None or len(bank) < 10:
            return None
        chosen = np.sort(np.random.default_rng(0).permutation(len(bank))[:count])
        batch = self._plain(bank).batch(chosen.tolist())
        return batch["inputs"], batch["labels"], bank.classes
