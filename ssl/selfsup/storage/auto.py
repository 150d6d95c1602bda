"""auto.json: what `selfsup auto` has tried so far, from which it resumes and reports."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfsup.console import quoted
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import write_json
from selfsup.storage.records import check_version

# Version 1 has only searches for a backbone, and does not say which labels its scores are of.
FORMAT_VERSION = 2
FILE_NAME = "auto.json"
WINNER = "winner.pth"


@dataclass
class Candidate:
    """Weights that were scored, or a run that makes some.

    Attributes:
        role: 'start' or 'teacher' for weights. A run is a 'try', a 'fitted' teacher, the 'final'
            run or the 'classifier'.
        weights: What it is as WEIGHTS. For a run, its folder inside auto's.
        options: A run's arguments of `train`.
        command: The one that repeats a finished run.
        scores: By name, with intervals.
        outcomes: The fields of the `Outcomes` that candidates are compared by.
        labels: A digest of the labels that it was scored on.
        speed: Images a second.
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
    labels: str | None = field(default=None, repr=False)
    speed: float | None = None
    seconds: float = 0.0
    error: str | None = None


@dataclass
class Search:
    """What `auto` returns. It stands for the winner wherever WEIGHTS are expected.

    Attributes:
        request: The arguments that decide what is tried.
        minutes, spent: The budget, and the seconds that were used of it.
        metric: The score that candidates are compared by.
        winner: The name of a candidate, once the search has ended.
        reason: Why that one won.
        revisions: The commits of the hub's repositories, which a resumed search keeps to.
    """

    work_dir: Path
    request: dict[str, Any] = field(repr=False)
    candidates: list[Candidate] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)
    minutes: float | None = None
    spent: float = 0.0
    metric: str = "ranking_mAP"
    winner: str | None = None
    reason: str = ""
    revisions: dict[str, str] = field(default_factory=dict, repr=False)

    def __fspath__(self) -> str:
        return str(self.work_dir)

    def named(self, name: str | None) -> Candidate | None:
        return next((each for each in self.candidates if each.name == name), None)

    @property
    def winning_run(self) -> Path | None:
        """The winner's run folder, unless the winner is a start or is not known yet."""
        winner = self.named(self.winner)
        return self.work_dir / winner.weights if winner and winner.options else None

    def path(self, candidate: Candidate) -> str:
        """`candidate` as WEIGHTS."""
        return str(self.work_dir / candidate.weights) if candidate.options else candidate.weights

    def resume_command(self) -> str:
        flags = self.request | {"minutes": self.minutes or "MINUTES", "work_dir": self.work_dir}
        keys = {f"data.{key}": value for key, value in self.request["data_keys"].items()}
        del flags["data_keys"]
        return f"selfsup auto --resume {as_flags(flags, keys)}"

    def require_winner(self) -> None:
        if self.winner is None:
            raise SelfsupError(
                f"The search in {self.work_dir} is not finished, so it has no winner yet. If it "
                f"was stopped, run: {self.resume_command()}"
            )

    def save(self) -> None:
        values = {k: v for k, v in dataclasses.asdict(self).items() if k != "work_dir"}
        write_json(self.work_dir / FILE_NAME, {"format_version": FORMAT_VERSION, **values})

    @classmethod
    def open(cls, folder: Path) -> Search:
        path = folder / FILE_NAME
        try:
            values = json.loads(path.read_bytes())
            check_version(values.pop("format_version"), FORMAT_VERSION, path)
            values["request"].setdefault("task", "backbone")
            candidates = [Candidate(**each) for each in values.pop("candidates")]
            return cls(folder, candidates=candidates, **values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SelfsupError(f"Cannot read {path}: {error}. Start in a new --work-dir.") from None


def as_flags(options: Mapping[str, Any], keys: Mapping[str, Any]) -> str:
    """A function's `options` and config `keys`, as its command takes them in a shell."""
    words: list[Any] = []
    for name, value in options.items():
        if values := value if isinstance(value, list) else [value] * (value is not None):
            words += [f"--{name.replace('_', '-')}", *values]
    if keys:
        words += ["--cfg-options", *(f"{key}={value!r}" for key, value in keys.items())]
    return " ".join(map(quoted, words))
