"""A finished or paused run, as Python sees it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.reports.verdict import Verdict, verdict_of
from selfsup.storage.metrics import read_metrics
from selfsup.storage.run_folder import read_summary
from selfsup.storage.work_folders import holds_run


@dataclass(frozen=True)
class Run:
    """A run's outcome. It can be passed in place of its folder, as a path or as WEIGHTS.

    Attributes:
        scores: The last validation's scores.
        history: The lines of metrics.jsonl.
    """

    work_dir: Path
    scores: dict[str, float]
    history: list[dict[str, Any]] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.work_dir)

    __str__ = __fspath__

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """The run in `folder`, as far as it has come."""
        path = Path(folder).expanduser().resolve()
        summary = read_summary(path)
        if not summary and not holds_run(path):
            raise SelfsupError(f"{os.fspath(folder)} is not a run folder.")
        return cls(path, summary.get("scores", {}), read_metrics(path))

    @property
    def verdict(self) -> Verdict:
        """Whether the run ended better than it began, and how surely."""
        return verdict_of(self.work_dir)

    def _repr_html_(self) -> str:
        from selfsup.reports.page import fragment

        return fragment(self.work_dir)
