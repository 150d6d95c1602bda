"""The warning for features that have collapsed."""

from __future__ import annotations

from collections.abc import Mapping

# Untrained nets also put all images close together, so these limits lie well below theirs.
MIN_SPREAD = 1e-3
MIN_RANKME = 1.02


def collapse_warning(scores: Mapping[str, float | None]) -> str | None:
    """A warning when `spread` or `rankme`, under any prefix, shows collapse."""
    for key, value in scores.items():
        name = key.rpartition("/")[2]
        if value is None:
            continue
        if name == "spread" and value < MIN_SPREAD:
            sign = f"all images get nearly the same feature (spread {value:.2g})"
        elif name == "rankme" and value < MIN_RANKME:
            sign = f"they all lie on one line (effective rank {value:.3g})"
        else:
            continue
        return (
            f"The features have collapsed: {sign}. Try a lower learning rate, a longer warm-up "
            "or a larger batch, and check that the images differ."
        )
    return None
