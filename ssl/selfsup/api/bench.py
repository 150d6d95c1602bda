"""Latency, memory and accuracy of one model in several runtimes."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfsup.api.arguments import check_at_least, data_keys
from selfsup.deploy.bench.files import ModelFiles
from selfsup.deploy.bench.machine import usable_cores
from selfsup.deploy.bench.turns import Turns
from selfsup.deploy.runtimes.backends import BACKENDS
from selfsup.deploy.runtimes.base import parse_device
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.file_kinds import is_engine, is_onnx
from selfsup.tasks.description import DETR_RULES
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.weights.load import weights_name

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "auto")
_ITERATIONS = 100


def bench(
    model: str | Path,
    backend: str | Sequence[str] | None = None,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    evaluate: bool = True,
    weights: str | Path | None = None,
    device: str | None = None,
    device_id: int | None = None,
    threads: int | None = None,
    batch_size: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    precision: str | None = None,
    iterations: int | None = None,
    warmup: int | None = None,
    repeats: int = 1,
    stream: bool = False,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    detr: str | None = None,
    class_ids: str | None = None,
    imports: Sequence[str] = (),
    cfg_options: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Measure `model` in each back end, one fresh process after the other.

    `model` is an ONNX file, a TensorRT engine, or WEIGHTS, which are exported as needed.
    The other arguments are the options of `selfsup bench`.

    Returns:
        A flat dict for each back end. One that could not run has `error` in place of figures.
    """
    model = weights_name(model)
    names = _backends(backend, Path(model))
    check_at_least(1, threads=threads, batch_size=batch_size)
    check_at_least(1, iterations=iterations, repeats=repeats)
    check_at_least(0, warmup=warmup, device_id=device_id)
    _check_choice("precision", precision, PRECISIONS)
    _check_choice("--detr rule", detr, DETR_RULES)
    _check_choice("--class-ids rule", class_ids, ("category", "index"))
    device, device_id = parse_device(device, device_id)
    keys = data_keys(cfg_options)
    if stated := sorted(keys.keys() & {"channels", "value_range"}):
        raise SelfsupError(f"bench reads pixels as the model states. Leave out data.{stated[0]}.")
    normalisation = _normalisation(mean, std)
    choice = None if data is None else ScoredSplit(data, split, weights or model, keys)
    with tempfile.TemporaryDirectory(prefix="selfsup-bench-") as folder:
        turns = Turns(
            files=ModelFiles(model, weights, precision, image_size, choice, detr, Path(folder)),
            device=device,
            device_id=device_id,
            threads=threads or usable_cores(),
            stream=stream,
            batch_size=batch_size,
            normalisation=normalisation,
            imports=imports,
            evaluate=evaluate,
            class_ids=class_ids,
            iterations=iterations or (_ITERATIONS if data is None else None),
            warmup=warmup,
            repeats=repeats,
        )
        return [{"backend": name, "model": model} | turns.take(name) for name in names]


def _backends(given: str | Sequence[str] | None, model: Path) -> list[str]:
    if not given:
        return ["onnxruntime" if is_onnx(model) else "tensorrt" if is_engine(model) else "torch"]
    entries = [given] if isinstance(given, str) else given
    names = [name.strip() for entry in entries for name in entry.split(",")]
    for name in names:
        _check_choice("back end", name, BACKENDS)
    return list(dict.fromkeys(names))


def _normalisation(mean: Sequence[float] | None, std: Sequence[float] | None) -> dict[str, Any]:
    given = {key: tuple(values) for key, values in (("mean", mean), ("std", std)) if values}
    for key, values in given.items():
        if not all(0 <= v <= 1 and (v or key == "mean") for v in values):
            raise SelfsupError(f"--{key} takes values on the 0 to 1 scale, not {values}.")
    return given


def _check_choice(what: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise SelfsupError(f"Unknown {what} '{value}'. {suggest(value, choices)}")
