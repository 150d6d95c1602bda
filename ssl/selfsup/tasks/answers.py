"""What a model that is called from Python gives for one image."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from selfsup.tasks.inference import Predictor

Shown = Callable[[], np.ndarray]  # reads an image again, as RGB bytes to look at

_NOTEBOOK_SIDE = 800


@dataclass(frozen=True, eq=False)
class Answer:
    """It keeps no pixels of a file, which `draw` reads again."""

    classes: tuple[str, ...] = field(repr=False)
    _shown: Shown = field(repr=False)

    def draw(self) -> Image.Image:
        """The image with this result drawn in."""
        raise NotImplementedError

    def _repr_png_(self) -> bytes:
        drawn, file = self.draw(), io.BytesIO()
        drawn.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        drawn.save(file, "PNG")
        return file.getvalue()


class Answerer:
    """Turns a predictor's result into an answer. By default that is the result itself.

    The keywords of a subclass's constructor become options of `load_model`.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.description = predictor, predictor.model.description

    def __call__(self, result: Any, shown: Shown) -> Any:
        return result

    def uncertainty(self, result: Any) -> float:
        """How much a label for this image would settle, from 0 up. `select` prefers high values."""
        return 0.0
