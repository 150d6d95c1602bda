"""The module that is traced for export: a model's inference path, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from selfsup.tasks.pipeline import Pipeline

Outputs = dict[str, Tensor]

# Outputs under this prefix serve the self-check, and are cut from the finished graph.
PROBE = "probe_"


class Graph(nn.Module):
    """Normalised images in, named tensors out, each with the batch first.

    In fp16 and int8, the last layer before each output other than `features` stays in fp32.

    Attributes:
        postprocess: As in `Description`. Only a detector's graph can be other than `full`.
    """

    postprocess = "full"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def outputs(self, images: Tensor) -> Outputs:
        return {"features": self.model(images)}

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(images).values())

    def size_axes(self, name: str) -> tuple[int, ...]:
        """The axes of an output whose length follows the image's size."""
        return ()

    def decoding(self) -> dict[str, Any]:
        """Plain values that the pipeline needs, which become `Description.decoding`."""
        return {}

    def eager_arguments(self, images: Tensor) -> dict[str, Any]:
        """Keywords for `eager`, which are computed on the CPU and not timed by `bench`."""
        return {}

    def eager(self, images: Tensor, **arguments: Any) -> Mapping[str, Any]:
        """The outputs without tracing, in torch's fastest way. Each has an item for each image."""
        return self.outputs(images)

    def is_comparable(self, name: str) -> bool:
        """Whether the self-check compares this output with torch's, value by value."""
        return True

    def agreement(
        self,
        batches: Sequence[np.ndarray],
        results: Sequence[Mapping[str, Any]],
        pipeline: Pipeline,
        exact: bool,
    ) -> dict[str, float]:
        """Further figures of the self-check, from a runtime's `results` for `batches`.

        Raises SelfsupError if they are too far from torch's. `exact` is true in fp32.
        """
        return {}


class PredictGraph(Graph):
    """The tensors that the model's own `predict` names."""

    def outputs(self, images: Tensor) -> Outputs:
        return dict(self.model(images, mode="predict"))
