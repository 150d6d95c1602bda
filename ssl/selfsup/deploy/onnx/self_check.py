"""Comparing an exported graph with the torch model that it came from."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfsup.console import warn_once
from selfsup.deploy.runtimes.backends import open_runtime
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.signature import read_signature
from selfsup.errors import SelfsupError
from selfsup.tasks.graph import PROBE, Graph
from selfsup.tasks.pipeline import Pipeline
from selfsup.tasks.ports import INPUT

# Relative errors. A wrong graph is near 1; int8 is usually below 0.1.
_LARGEST_ERROR = {"fp32": 1e-3, "fp16": 0.05, "int8": 0.4}
_REMEDIES = {
    "fp32": "Its code may depend on the input's size: try --fixed-size or --batch-size 1.",
    "fp16": "Its values may overflow fp16: export it in fp32.",
    "int8": "Calibrate on more images like those it will see, or export it in fp16.",
}


class SelfCheck:
    """Compares each version of an exported graph with torch's outputs for some batches.

    `graph` wraps the model as it was loaded, so that fusion is checked too.
    """

    @torch.no_grad()
    def __init__(self, graph: Graph, pipeline: Pipeline, batches: Sequence[np.ndarray]) -> None:
        self._graph, self._pipeline, self._batches = graph, pipeline, batches
        self._values = [
            {name: rows.numpy() for name, rows in outputs.items() if graph.is_comparable(name)}
            for outputs in map(graph.outputs, map(torch.from_numpy, batches))
        ]

    def _run(self, backend: str, path: Path) -> list[dict[str, Any]]:
        options = RuntimeOptions(threads=torch.get_num_threads())
        runtime = open_runtime(backend, path, read_signature(path), options)
        return [runtime({INPUT: batch}) for batch in self._batches]

    def warn_of_openvino(self, path: Path, expected_error: float) -> None:
        """Each runtime rewrites an int8 graph in its own way, so their results can differ."""
        if importlib.util.find_spec("openvino") is None:
            return
        try:
            error = max(map(relative_error, self._run("openvino", path), self._values))
        except SelfsupError:
            error = float("inf")
        if error > 2 * expected_error + 0.05:
            warn_once("This int8 model is much less exact in OpenVINO than in ONNX Runtime.")

    def __call__(self, path: Path, precision: str) -> dict[str, float]:
        """Run the model in `path` in ONNX Runtime, and raise unless it agrees with torch."""
        try:
            results = self._run("onnxruntime", path)
            error = max(map(relative_error, results, self._values))
            if not error <= _LARGEST_ERROR[precision]:
                raise SelfsupError(f"Its outputs differ from torch's by {error:.1%}")
            final = [{k: v for k, v in each.items() if not k.startswith(PROBE)} for each in results]
            exact = precision == "fp32"
            agreement = self._graph.agreement(self._batches, final, self._pipeline, exact)
        except SelfsupError as failure:
            reason = str(failure).replace(str(path), "it").rstrip(".")  # the path is temporary
            raise SelfsupError(
                f"The {precision} export failed its check, so nothing was written. "
                f"{reason}. {_REMEDIES[precision]}"
            ) from failure
        return {"error": error} | agreement


def relative_error(ours: Mapping[str, Any], theirs: Mapping[str, np.ndarray]) -> float:
    """The largest relative error of any output. The levels of a pyramid count as one output."""
    sums: dict[str, np.ndarray] = {}
    for name in theirs.keys() & ours.keys():
        expected = theirs[name].astype(np.float64)
        if ours[name].shape != expected.shape or not np.isfinite(ours[name] - expected).all():
            return float("inf")
        squares = np.array([np.square(ours[name] - expected).sum(), np.square(expected).sum()])
        key = name.rstrip("0123456789")
        sums[key] = sums.get(key, 0) + squares
    return max((float(np.sqrt(a / max(b, 1e-24))) for a, b in sums.values()), default=0.0)
