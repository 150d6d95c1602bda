"""metrics.jsonl: one JSON object for each logged step, continued across resumes."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.console import warn_once
from selfsup.storage.atomic import CannotWrite, strict_json, write_text

FILE_NAME = "metrics.jsonl"


def _whole_lines(folder: str | Path) -> list[str]:
    path = Path(folder, FILE_NAME)
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text.split("\n")[:-1]  # what follows the last newline was cut off by a crash


def read_metrics(folder: str | Path) -> list[dict[str, Any]]:
    """The valid lines of a run's metrics file. Scores that were not finite are None."""
    rows = []
    for number, line in enumerate(_whole_lines(folder), 1):
        row = None
        with contextlib.suppress(ValueError):
            row = json.loads(line)
        if isinstance(row, dict) and {"epoch", "iter"} <= row.keys():
            rows.append(row)
        elif line.strip():
            warn_once(f"{Path(folder, FILE_NAME)}, line {number} is damaged, and is left out.")
    return rows


class MetricsFile:
    """Appends to a run's metrics after the first `keep` lines of the run in `earlier`.

    A checkpoint records how many lines there were, so a resumed run drops exactly the lines
    that it is about to write again.
    """

    def __init__(self, folder: Path, keep: int = 0, earlier: Path | None = None) -> None:
        self.path = folder / FILE_NAME
        kept = _whole_lines(earlier or folder)[:keep]
        write_text(self.path, "".join(f"{line}\n" for line in kept))
        self.lines = len(kept)

    def append(self, row: Mapping[str, Any]) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(strict_json(dict(row))) + "\n")
        except OSError as error:
            raise CannotWrite.of(self.path, error) from error
        self.lines += 1

    def sync(self) -> None:
        """Put the lines on disk before a checkpoint counts on them."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())
