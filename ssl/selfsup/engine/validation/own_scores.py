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
from selfsup.evaluation.arrays import class_outcomes
from selfsup.evaluation.outcomes import Measured, Outcomes
from selfsup.models.model import Model
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.tasks.collect import join, own_rows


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
        if not callable(getattr(dataset, "evaluate", None)):
            raise SelfsupError(
                f"ValidateHook's dataset, a {type(dataset).__name__}, has no "
                "evaluate(results, keyword, logger) method. Add one, or use `evaluators`."
            )
        try:
            inspect.signature(dataset.evaluate).bind(None, keyword="", logger=logger, **eval_param)
        except TypeError as error:
            raise SelfsupError(
                f"ValidateHook cannot call {type(dataset).__name__}.evaluate(results, keyword, "
                f"logger, **eval_param): {error}."
            ) from None
        if len(dataset) == 0:
            raise SelfsupError("ValidateHook's dataset is empty.")
        self.dataset, self.eval_param, self.logger = dataset, eval_param, logger
        self.batch_size, self.workers, self.shared = batch_size or 128, workers, shared

    def run(self, model: Any) -> dict[str, float]:
        ours = getattr(type(self.dataset), "evaluate", None) is EvaluationSet.evaluate

        def forward(batch: Any) -> dict[str, Tensor]:
            return {**_call_in_test_mode(model, batch), **({"": batch["index"]} if ours else {})}

        rows = own_rows(
            self.dataset if isinstance(self.dataset, BatchSet) else _Samples(self.dataset),
            forward,
            device=device_of(model),
            batch_size=self.batch_size,
            workers=self.workers,
            shared=self.shared,
        )
        outputs = join(rows)
        read = outputs.pop("") if ours and outputs else None
        scores = Measured()
        with ranks.together():
            for name, results in outputs.items():
                found = self.dataset.evaluate(
                    results, keyword=name, logger=self.logger, **self.eval_param
                )
                scores |= found or {}
                if read is not None and all(map(math.isfinite, found.values())):
                    scores |= self._outcomes(name, results, read.numpy())
        return scores

    def _outcomes(self, name: str, results: Tensor, read: np.ndarray) -> dict[str, Outcomes]:
        """What our own data set has just reported, image by image."""
        labels, groups = torch.from_numpy(self.dataset.labels[read]), self.dataset.images.groups
        topk = np.atleast_1d(self.eval_param.get("topk", (1, 5))).tolist()
        found = class_outcomes(
            results.float(), labels, None if groups is None else groups[read], topk
        )
        return {f"{name}_{key}": outcomes for key, outcomes in found.items()}
