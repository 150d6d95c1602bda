"""Evaluators from configs, names and plain functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.outcomes import as_numbers
from selfsup.literals import parse_value
from selfsup.registry import EVALUATORS


class FunctionEvaluator(Evaluator):
    """A function from `Features` to a dict of scores. Its `needs` and `task` attributes count."""

    def __init__(self, function: Callable[..., Any], labelled: bool = True, **options: Any) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.task = getattr(function, "task", Evaluator.task)
        self.needs = frozenset(getattr(function, "needs", Evaluator.needs if labelled else ()))
        try:
            inspect.signature(function).bind(None, **options)
        except TypeError as error:
            raise SelfsupError(f"Cannot call evaluator {self.name}(features): {error}.") from None
        self.function = functools.partial(function, **options)

    def __call__(self, data: Any) -> dict[str, float]:
        scores = self.function(data)
        try:
            return as_numbers(scores)
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise SelfsupError(
                f"Evaluator {self.name} must return a dict of numbers, not {scores!r:.80}."
            ) from None


def build_evaluators(specs: Any, labelled: bool = True) -> list[Evaluator]:
    """Build each of: `dict(type=...)`, 'NAME' or 'NAME(key=value)', an `Evaluator`, a function.

    A plain function gets the labels and the bank where the data is `labelled`.
    """
    if not isinstance(specs, list | tuple):
        specs = [specs]
    return [_build(spec, labelled) for spec in specs]


def _from_text(text: str) -> dict[str, Any]:
    name, bracket, rest = text.partition("(")
    arguments = parse_value(f"dict({rest}") if bracket else {}
    if not isinstance(arguments, dict) or None in arguments:
        raise SelfsupError(f'Cannot read the evaluator {text!r}. Write it like "KNN(k=[20,200])".')
    return {**arguments, "type": name.strip()}


def _build(spec: Any, labelled: bool) -> Evaluator:
    if isinstance(spec, Evaluator):
        return spec
    if isinstance(spec, str):
        spec = _from_text(spec)
    elif callable(spec):
        spec = {"type": spec}
    if not isinstance(spec, Mapping) or "type" not in spec:
        raise SelfsupError(f"An evaluator is dict(type=...), a name or a function, not {spec!r}.")
    found = EVALUATORS.lookup(spec["type"])
    if not inspect.isclass(found):
        options = {key: value for key, value in spec.items() if key != "type"}
        return FunctionEvaluator(found, labelled, **options)
    built = EVALUATORS.build(spec)
    return built if isinstance(built, Evaluator) else FunctionEvaluator(built, labelled)


def default_evaluators(labelled: bool, few: bool = False) -> list[Evaluator]:
    """What a validation runs unless told otherwise. `few`: too few labels are held out."""
    with_labels = ["LeaveOneOut", "KNN"] if few else ["KNN"]
    return build_evaluators([*(with_labels if labelled else ()), "RankMe", "Spread"])
