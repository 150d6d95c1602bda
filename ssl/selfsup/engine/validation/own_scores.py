"""OpenSelfSup's form of validation, in which the data set scores the model's outputs itself."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.errors import SelfsupError
from selfsup.evaluation.balance import head_scores
from selfsup.evaluation.outcomes import Measured, Outcomes
from selfsup.models.model import Model
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.tasks.collect import join, own_rows

_INDEX = ""  # the key under which the indices of the readable images travel with the outputs


class _Samples(BatchSet):
    """A plain torch Dataset, batched."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Sequence[int], moment: Moment) -> Any:
        return default_collate([self.dataset[index] for index in indices])


def _call_in_test_mode(model: Any, batch: Any) -> Mapping[str, Tensor]:
    if isinstance(model, Model):
        if isinstance(batch, Mapping):
            batch = batch["inputs" if "inputs" in batch else "img"]
        batch = batch[0] if isinstance(batch, list | tuple) else batch
    elif hasattr(model, "data_preprocessor") and not isinstance(batch, Tensor):
        batch = model.data_preprocessor(batch, False)
    if isinstance(batch, Mapping):
        outputs = model(**batch, mode="test")
    else:
        outputs = model(*(batch if isinstance(batch, list | tuple) else [batch]), mode="test")
    if not isinstance(outputs, Mapping) or not all(
        isinstance(value, Tensor) and value.ndim for value in outputs.values()
    ):
        raise SelfsupError(
            "With mode='test' the model must return a dict of tensors with one row for each "
            f"sample, but it returned {outputs!r:.80}."
        )
    return outputs


class OwnScores:
    """Collects each output of `mode='test'` and hands it to `dataset.evaluate` on rank 0."""

    def __init__(
        self,
        dataset: Any,
        *,
        eval_param: Mapping[str, Any],
        logger: Any,
        batch_size: int | None,
        workers: int | None,
        shared: bool,
    ) -> None:
        self._held_out = isinstance(dataset, EvaluationSet) and not hasattr(dataset, "evaluate")
        evaluate = self._score_classes if self._held_out else getattr(dataset, "evaluate", None)
        if not callable(evaluate):
            raise SelfsupError(
                f"ValidateHook's dataset, a {type(dataset).__name__}, has no "
                "evaluate(results, keyword, logger) method. Add one, or use `evaluators`."
            )
        try:
            inspect.signature(evaluate).bind(None, keyword="", logger=logger, **eval_param)
        except TypeError as error:
            raise SelfsupError(
                f"ValidateHook cannot call {type(dataset).__name__}.evaluate(results, keyword, "
                f"logger, **eval_param): {error}."
            ) from None
        self._evaluate, self._readable = evaluate, np.arange(len(dataset))
        if len(dataset) == 0:
            raise SelfsupError("ValidateHook's dataset is empty.")
        self.dataset, self.eval_param, self.logger = dataset, eval_param, logger
        self.scored = dataset.images if isinstance(dataset, EvaluationSet) else None
        self.chooses = getattr(dataset, "chooses", True)
        self.batch_size, self.workers, self.shared = batch_size or 128, workers, shared

    def run(self, model: Any) -> dict[str, float]:
        def forward(batch: Any) -> dict[str, Tensor]:
            index = {_INDEX: batch["index"]} if self._held_out else {}
            return {**_call_in_test_mode(model, batch), **index}

        rows = own_rows(
            self.dataset if isinstance(self.dataset, BatchSet) else _Samples(self.dataset),
            forward,
            device=device_of(model),
            batch_size=self.batch_size,
            workers=self.workers,
            shared=self.shared,
        )
        outputs = join(rows)
        if _INDEX in outputs:
            self._readable = outputs.pop(_INDEX).numpy()
        scores = Measured()
        with ranks.together():
            for name, results in outputs.items():
                found = self._evaluate(results, keyword=name, logger=self.logger, **self.eval_param)
                scores |= found or {}
        return scores

    def _score_classes(
        self, results: Tensor, keyword: str, logger: Any = None, topk: Any = (1, 5)
    ) -> Mapping[str, Outcomes | float]:
        """The `evaluate` of HeldOutImages: top-k accuracy, or mAP with several labels an image."""
        if keyword == "features":
            raise SelfsupError(
                "This model gives features, not class scores, so it has no accuracy of its own. "
                "Give ValidateHook evaluators=['KNN'] in place of `dataset`."
            )
        if self.dataset.labels is None:
            raise SelfsupError("Accuracy needs labels, and these images have none.")
        labels = torch.from_numpy(self.dataset.labels[self._readable])
        if results.ndim != 2 or results.shape[: labels.ndim] != labels.shape:
            raise SelfsupError(
                f"'{keyword}' has shape {tuple(results.shape)}, but scoring needs a score for "
                f"each class for each of the {len(labels):,} images."
            )
        if labels.ndim == 2 and not results.isfinite().all():
            return {f"{keyword}_mAP": math.nan}
        groups = self.dataset.images.groups
        groups = None if groups is None else groups[self._readable]
        tops = np.atleast_1d(topk).tolist()
        return head_scores(keyword, results.float(), labels, groups, self.dataset.classes, tops)
