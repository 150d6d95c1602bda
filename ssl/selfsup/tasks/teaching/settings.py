"""A config's `pseudo_labels` section, and the stages of a run that has one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from selfsup.data.dataset import BOXES
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.registry import check_arguments
from selfsup.tasks.base import task_of

SECTION = "pseudo_labels"

# A student that is to label the pool itself needs longer than one that has a teacher, and boxes
# take longer to learn than masks.
_START, _BOXES_START, _TAUGHT_START = 0.35, 0.6, 0.25


def labelling_limits(config: Mapping[str, Any]) -> dict[str, int]:
    """The dotted keys that `--minutes` has set besides the length. Repeating a run takes them."""
    section = config.get(SECTION) or {}
    keys = filter(section.get, ("images", "teacher_images"))
    return {f"{SECTION}.{key}": section[key] for key in keys}


@dataclasses.dataclass(frozen=True)
class Teaching:
    """docs/pool.md explains the keys."""

    pool: Any = None
    teacher: str | None = None
    start: float | None = None
    rounds: int = 1
    images: int | None = None
    teacher_images: int | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Teaching | None:
        """None for a run without a pool or a teacher."""
        check_arguments(cls, section := config.get(SECTION) or {}, SECTION)
        settings = cls(**section)
        if settings.pool is None and settings.teacher is None:
            return None
        own = _BOXES_START if task_of(config["model"]).targets == BOXES else _START
        start = settings.start or (_TAUGHT_START if settings.teacher else own)
        return dataclasses.replace(settings, start=start)

    def __post_init__(self) -> None:
        if self.start is not None and not is_number(self.start, 0.01, 0.99):
            raise SelfsupError(f"{SECTION}.start is a share of the run, not {self.start!r}.")
        for key in ("rounds", "images", "teacher_images"):
            value = getattr(self, key)
            if (value is not None or key == "rounds") and not is_number(value, 1, whole=True):
                raise SelfsupError(f"{SECTION}.{key} is a count above 0, not {value!r}.")

    def start_step(self, steps: int) -> int:
        """How many of a run's steps see the annotated images alone."""
        return max(1, round((self.start or _START) * steps))

    def round_starts(self, steps: int) -> list[int]:
        first = self.start_step(steps)
        return [first + (steps - first) * number // self.rounds for number in range(self.rounds)]

    def round_at(self, step: int, steps: int) -> int:
        """The round that follows `step` of `steps`, from 1. It is 0 before the first."""
        return sum(start <= step for start in self.round_starts(steps))
