"""Whether two runtimes found the same objects."""

from __future__ import annotations

import numpy as np

from selfsup.data.geometry import overlaps
from selfsup.tasks.detection.decoding import Found, select

_TIE = 1e-6


def compare(ours: Found, theirs: Found, exact: bool) -> tuple[int, int]:
    """How many detections match, and how many were compared.

    Detections with equal scores are left out, since NMS may keep any of them. A barely trained
    model gives many.
    """
    scores = theirs["scores"]
    untied = (np.abs(scores[:, None] - scores) < _TIE).sum(1) == 1
    if 2 * untied.sum() < len(scores):
        return 0, 0
    surplus = max(len(ours["scores"]) - len(scores), 0)
    return count_matches(ours, select(theirs, untied), exact), int(untied.sum()) + surplus


def count_matches(ours: Found, theirs: Found, exact: bool) -> int:
    """How many of `theirs` have a twin among `ours`: the same class, place, score and mask."""
    if not len(ours["scores"]) or not len(theirs["scores"]):
        return 0
    twins = theirs["labels"][:, None] == ours["labels"]
    twins &= np.abs(theirs["scores"][:, None] - ours["scores"]) < (1e-3 if exact else 0.1)
    close = np.abs(theirs["boxes"][:, None] - ours["boxes"]).max(2) < 0.25
    twins &= close if exact else close | (overlaps(theirs["boxes"], ours["boxes"]) > 0.75)
    if exact and "masks" in ours:
        for row, column in zip(*twins.nonzero()):
            twins[row, column] = np.abs(theirs["masks"][row] - ours["masks"][column]).max() < 0.02
    return int(twins.any(1).sum())
