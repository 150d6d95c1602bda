"""Checks of evaluators' options and inputs, with messages for whoever wrote the config."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Features


def _refuse(owner: object, key: str, wanted: str, value: Any) -> SelfsupError:
    return SelfsupError(f"'{key}' of {type(owner).__name__} must be {wanted}, not {value!r}.")


def whole(owner: object, key: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise _refuse(owner, key, f"a whole number from {least} up", value)
    return value


def positive(owner: object, key: str, value: Any, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < below:
        limit = f" and below {below:g}" if below < math.inf else ""
        raise _refuse(owner, key, f"a number above 0{limit}", value)
    return float(value)


def _as_list(value: Any) -> list[Any]:
    """One value or several. An empty list counts as one value, which the checks then refuse."""
    return list(value) if isinstance(value, list | tuple) and value else [value]


def wholes(owner: object, key: str, value: Any) -> list[int]:
    return list(dict.fromkeys(whole(owner, key, item) for item in _as_list(value)))


def positives(owner: object, key: str, value: Any) -> list[float]:
    return sorted({positive(owner, key, item) for item in _as_list(value)})


def checked_labels(owner: object, labels: Tensor | None, multi_label: bool = False) -> Tensor:
    name = type(owner).__name__
    if labels is None or not len(labels):
        raise SelfsupError(
            f"{name} needs labelled images. Use class folders or a list with labels, or add a "
            "labelled set with --val-data. RankMe and Spread need no labels."
        )
    if labels.ndim > 1 and not multi_label:
        raise SelfsupError(f"{name} needs one label an image. For several, use LinearSVM or KNN.")
    return labels.long() if labels.ndim == 1 else labels


def both_labels(owner: object, data: Features, multi_label: bool = False) -> tuple[Tensor, Tensor]:
    """The labels of the bank and of the queries."""
    return (
        checked_labels(owner, data.bank_labels, multi_label),
        checked_labels(owner, data.query_labels, multi_label),
    )


def class_count(data: Features) -> int:
    given = [t for t in (data.bank_labels, data.query_labels) if t is not None and len(t)]
    return max(len(data.classes), *(int(t.max()) + 1 if t.ndim == 1 else t.shape[1] for t in given))
