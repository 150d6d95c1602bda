"""Images as a model is scored on them: resized, centre-cropped and never replaced."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.pixels.resize import center_view, center_views, resize_side
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import cached
from selfsup.errors import SelfsupError
from selfsup.storage.preprocessing import Preprocessing

__all__ = ["EvaluationSet", "center_view"]


class EvaluationSet(BatchSet):
    """Batches of `inputs`, `index` and, for labelled images, `labels`.

    The pixels are the same with and without the cache.
    """

    def __init__(
        self,
        images: ImageSet,
        preprocessing: Preprocessing | Mapping[str, Any],
        settings: DataSettings | None = None,
    ) -> None:
        if isinstance(preprocessing, Mapping):
            preprocessing = Preprocessing.from_dict(preprocessing)
        self.preprocessing, self.settings = preprocessing, settings or DataSettings()
        self.images = cached(
            images.in_format(preprocessing.pixels), resize_side(preprocessing), self.settings
        )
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
                    raise SelfsupError(
                        f"{error} Leaving it out would change the result. Repair or remove the "
                        "file, or set data.skip_unreadable_val=True."
                    ) from None
                skipped.append((self.images.path(index), error.reason))
        return pixels[: len(kept)], np.array(kept, dtype=np.int64)

    def evaluate(
        self,
        results: torch.Tensor,
        keyword: str,
        logger: Any = None,
        topk: int | Sequence[int] = (1, 5),
    ) -> dict[str, float]:
        """Top-k accuracy in percent of (N, classes) scores, in OpenSelfSup's form.

        With several labels an image, the one score is `{keyword}_mAP`.
        """
        if keyword == "features":
            raise SelfsupError(
                "This model gives features, not class scores, so it has no accuracy of its own. "
                "Give ValidateHook evaluators=['KNN'] in place of `dataset`."
            )
        scores = torch.as_tensor(results).detach().float().cpu()
        labels = torch.from_numpy(self._labels_for(len(scores)))
        if scores.ndim != 2 or len(scores) != len(labels):
            raise SelfsupError(
                f"'{keyword}' has shape {tuple(scores.shape)}, but scoring needs one row of "
                f"class scores for each of the {len(labels):,} images."
            )
        if labels.ndim == 2:
            values = {f"{keyword}_mAP": mean_average_precision(scores.numpy(), labels.numpy())}
        else:
            ks = [topk] if isinstance(topk, int) else list(topk)
            hits = scores.topk(min(max(ks), scores.shape[1])).indices == labels[:, None]
            hits &= ~scores.isnan().any(dim=1, keepdim=True)
            values = {f"{keyword}_top{k}": 100 * int(hits[:, :k].sum()) / len(hits) for k in ks}
        if isinstance(logger, logging.Logger):  # the hook prints the scores it is handed
            logger.debug(", ".join(f"{key}: {value:.2f}" for key, value in values.items()))
        return values

    def _labels_for(self, rows: int) -> np.ndarray:
        if self.labels is None:
            raise SelfsupError("Accuracy needs labels, and these images have none.")
        if rows == len(self) or not self.settings.skip_unreadable_val:
            return self.labels
        # Workers left the unreadable images out, and cannot tell this process which they were.
        chunks = np.array_split(np.arange(len(self)), len(self) // 256 + 1)
        return self.labels[np.concatenate([self._one_by_one(part, [])[1] for part in chunks])]


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score

    if scores.shape != labels.shape:
        raise SelfsupError(f"Got scores for {scores.shape[1]} classes, not {labels.shape[1]}.")
    if not np.isfinite(scores).all() or not (labels == 1).any():
        return float("nan")
    per_class = [
        average_precision_score(truth[truth >= 0], score[truth >= 0])
        for truth, score in zip(labels.T, scores.T)
        if (truth == 1).any()
    ]
    return 100 * float(np.mean(per_class))
