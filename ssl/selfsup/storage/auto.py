"""auto.json: what `selfsup auto` has tried so far, from which it resumes and reports."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.storage.atomic import write_json
from selfsup.storage.records import check_version

FORMAT_VERSION = 1
FILE_NAME = "auto.json"
WINNER = "winner.pth"


@dataclass
class Candidate:
    """Weights that were scored, or a run that makes some.

    Attributes:
        role: 'start', 'teacher', 'try' or 'final'.
        weights: What it is as WEIGHTS. For a run, its folder inside auto's.
        options: A run's arguments of `train`.
        command: The one that repeats a finished run.
        scores: By name, with intervals.
        outcomes: The fields of the `Outcomes` that candidates are compared by.
        seconds: What scoring it took.
        error: Why it has no scores.
    """

    name: str
    role: str
    weights: str
    options: dict[str, Any] = field(default_factory=dict)
    command: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    outcomes: dict[str, Any] | None = field(default=None, repr=False)
    seconds: float = 0.0
    error: str | None = None


@dataclass
class Search:
    """What `auto` returns. It stands for the winner wherever WEIGHTS are expected.

    Attributes:
        request: The arguments that decide what is tried.
        spent: Seconds used so far.
        winner: The name of a candidate, once the search has ended.
        reason: Why that one won.
    """

    work_dir: Path
    request: dict[str, Any] = field(repr=False)
    candidates: list[Candidate] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)
    spent: float = 0.0
    winner: str | None = None
    reason: str = ""

    def __fspath__(self) -> str:
        return str(self.work_dir)

    def named(self, name: str | None) -> Candidate | None:
        return next((each for each in self.candidates if each.name == name), None)

    @property
    def winning_run(self) -> Path | None:
        """The winner's run folder, unless the winner is a start or is not known yet."""
        winner = self.named(self.winner)
        return self.work_dir / winner.weights if winner and winner.role != "start" else None

    def save(self) -> None:
        values = {k: v for k, v in dataclasses.asdict(self).items() if k != "work_dir"}
        write_json(self.work_dir / FILE_NAME, {"format_version": FORMAT_VERSION, **values})

    @classmethod
    def open(cls, folder: Path) -> Search:
        path = folder / FILE_NAME
        try:
            values = json.loads(path.read_bytes())
            check_version(values.pop("format_version"), FORMAT_VERSION, path)
            candidates = [Candidate(**each) for each in values.pop("candidates")]
            return cls(folder, candidates=candidates, **values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SelfsupError(f"Cannot read {path}: {error}. Start in a new --work-dir.") from None
