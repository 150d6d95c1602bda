"""The steps around a backbone's graph. No torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from selfsup.tasks.pipeline import CropPipeline, Result


class FeaturePipeline(CropPipeline):
    def finish(self, outputs: Mapping[str, Any], frames: Sequence[Any]) -> list[Result]:
        if len(outputs) == 1:  # whatever its maker called it
            outputs = {"features": next(iter(outputs.values()))}
        return super().finish(outputs, frames)
