"""When a backbone that waits for its new head begins to learn."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

LONGEST_WAIT = 1000  # steps. A head has long caught up by then, and the backbone holds it back.


def thaw_share(thaw: float, first_stage: int, steps: int, bounded: bool) -> float:
    """`model.thaw` as a share of all `steps`. With a pool it refers to the stage before that."""
    waiting = thaw * first_stage
    return (min(waiting, LONGEST_WAIT) if bounded else waiting) / steps


def steps_within(seconds: float, pace: float, costs: Mapping[float, float], thaw: float) -> float:
    """How many steps fit, given their mean `pace` if the share `thaw` of them were frozen.

    `costs` are the seconds of single steps, by the progress at which they were timed.
    """
    frozen, thawed = ([costs[at] for at in costs if (at < thaw) is side] for side in (True, False))
    if thaw * seconds / pace <= LONGEST_WAIT or not (frozen and thawed):
        return seconds / pace
    saved = max(0.0, statistics.median(thawed) - statistics.median(frozen))
    return (seconds + LONGEST_WAIT * saved) / (pace + thaw * saved)
