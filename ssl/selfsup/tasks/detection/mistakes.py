"""An image's true boxes beside a detector's, for a report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from selfsup.data.geometry import overlaps
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections
from selfsup.tasks.results import Example
from selfsup.tasks.sheets import thumbnail

_SURE = _MATCHING = 0.5
_MOST_SHOWN, _SIDE, _GAP = 50, 320, 4


def side_by_side(
    picture: np.ndarray, truth: Boxes, number: int, found: Detections, classes: Sequence[str]
) -> Example:
    """The boxes are kept apart from the picture, for the page to draw.

    Early in training no box is sure, so at least as many are shown as there are true ones.
    """
    image = truth.images[number]
    true = image.boxes[image.counted]
    names = [truth.classes[label] for label in image.labels[image.counted]]
    count = min(max((found.scores >= _SURE).sum(), len(true)), _MOST_SHOWN)
    found = found.select(np.argsort(-found.scores, kind="stable")[:count])
    own = [classes[label] for label in found.labels]
    missed, false = np.ones(len(true), bool), []
    for place, (name, shared) in enumerate(zip(own, overlaps(found.boxes, true))):
        shared = shared * missed * [name == other for other in names]
        if shared.max(initial=0) >= _MATCHING:
            missed[shared.argmax()] = False
        else:
            false.append(len(true) + place)
    small = thumbnail(picture, _SIDE)
    scale = np.tile(np.divide(small.shape, picture.shape)[1::-1], 2)
    shift = [small.shape[1] + _GAP, 0] * 2
    return Example(
        Path(image.path).name,
        np.hstack([small, np.full_like(small[:, :_GAP], 255), small]),
        np.concatenate([true * scale, found.boxes * scale + shift]),
        np.concatenate([np.full(len(true), np.nan), found.scores]),
        names + own,
        [*np.flatnonzero(missed).tolist(), *false],
    )
