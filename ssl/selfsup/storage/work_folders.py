"""The folders that `train`, `auto` and `transfer` work in, and the names that are theirs."""

from __future__ import annotations

import re
from pathlib import Path

from selfsup.errors import SelfsupError
from selfsup.storage.records import read_json_or_empty

_CHECKPOINTS = r"(epoch|iter)_\d+\.pth|best(_\w+)?\.pth"
_OWN_NAMES = {
    "train": re.compile(
        rf"{_CHECKPOINTS}|initial\.pth|last_checkpoint|config\.(py|json)|run\.json"
        r"|metrics\.jsonl|report\.html|profile"
    ),
    "auto": re.compile(r"auto\.json|winner\.pth(\.json)?|last_checkpoint|report\.html"),
    "transfer": re.compile(r"settings\.json|transfer\.(json|png)"),
}


def holds_run(folder: Path) -> bool:
    """Whether starting afresh in `folder` would overwrite a run's results."""
    log = folder / "metrics.jsonl"
    has_metrics = log.is_file() and log.stat().st_size > 0
    return has_metrics or any(re.fullmatch(_CHECKPOINTS, p.name) for p in folder.glob("*.pth"))


def owner_of(folder: Path) -> str | None:
    """The command that works in `folder`, if any."""
    if holds_run(folder) or "status" in read_json_or_empty(folder / "run.json"):
        return "train"
    if (folder / "auto.json").is_file():
        return "auto"
    return "transfer" if "recipe" in read_json_or_empty(folder / "settings.json") else None


def is_reserved(path: Path) -> bool:
    """Whether `path` is a file that a work folder has, may come to have, or is recognised by."""
    own = path.name in (".lock", "train.log") or any(
        names.fullmatch(path.name) for names in _OWN_NAMES.values()
    )
    return own and owner_of(path.parent) is not None


def check_work_dir(folder: Path, command: str) -> None:
    """Refuse a folder of another command, and one with files that `command` would replace."""
    owner = owner_of(folder)
    if owner not in (None, command):
        raise SelfsupError(
            f"{folder} holds the work of `selfsup {owner}`. Choose another --work-dir."
        )
    for path in () if owner else folder.glob("*"):
        if _OWN_NAMES[command].fullmatch(path.name):
            raise SelfsupError(
                f"`selfsup {command}` would overwrite {path}. Use another --work-dir."
            )
