"""Masks as polygons, which labelling tools let people drag."""

from __future__ import annotations

import numpy as np

# Just over half a pixel's diagonal, so that a staircase of single pixels becomes one edge.
_TOLERANCE = 0.75


def outlines(mask: np.ndarray) -> list[np.ndarray]:
    """(N, 2) x, y corners for each connected part of a boolean mask, within a pixel of its edge.

    Polygons have no holes, so a cut of no width leads to each hole and back.
    """
    import cv2

    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    if not width:
        return []
    # Contours pass through the pixels' centres. At twice the size, those round to their corners.
    doubled = (
        mask[top : top + height, left : left + width].astype(np.uint8).repeat(2, 0).repeat(2, 1)
    )
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents, rings = tree[0, :, 3], {}
    for number in np.argsort(parents, kind="stable").tolist():  # the outer ones first
        corners = cv2.approxPolyDP((contours[number] + 1) // 2, _TOLERANCE, closed=True)
        ring, parent = corners[:, 0] + (left, top), parents[number]
        if len(ring) >= 3 and parent < 0:
            rings[number] = ring
        elif len(ring) >= 3 and parent in rings:
            rings[parent] = bridged(rings[parent], ring)
    return list(rings.values())


def bridged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One polygon that leaves `first` where it is nearest to `second`, and comes back there."""
    from scipy.spatial import KDTree

    distances, nearest = KDTree(second).query(first)
    at = int(distances.argmin())
    detour = np.roll(second, -nearest[at], axis=0)
    return np.concatenate([first[: at + 1], detour, detour[:1], first[at:]])
