"""File names of shards: expanding patterns, and finding the split in a name."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Sequence

from selfsup.data.dataset import UNSPLIT
from selfsup.data.names import split_name
from selfsup.errors import SelfsupError

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_SHARDS = 1_000_000


def expand(pattern: str, match: Callable[[str], list[str]] = glob.glob) -> list[str]:
    """The files of `train-{000..146}.tar`, `{a,b}.tar` or `train-*.tar`."""
    found = _BRACES.search(pattern)
    if found is None:
        is_glob = not os.path.exists(pattern) and re.search(r"[*?\[]", pattern)
        return sorted(match(pattern)) if is_glob else [pattern]
    if found[3] is not None:
        options = found[3].split(",")
    elif int(found[2]) - int(found[1]) > _MOST_SHARDS:
        raise SelfsupError(f"{pattern} names more than {_MOST_SHARDS:,} shards.")
    else:
        options = [str(n).zfill(len(found[1])) for n in range(int(found[1]), int(found[2]) + 1)]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [path for option in options for path in expand(before + option + after, match)]


def _split_of(path: str, root: str) -> str:
    """The split named by a shard's folder, or by a word of its name, as in `in1k-train-007.tar`."""
    words = re.split(r"[^a-z]+", path.removeprefix(root).lower())
    return next(filter(None, map(split_name, words)), UNSPLIT)


def by_split(paths: Sequence[str], root: str | None, notes: list[str]) -> dict[str, list[str]]:
    """The shards of each split. Their names count only if they were found in a folder, `root`."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        splits.setdefault(_split_of(path, root or os.path.dirname(path)), []).append(path)
    if root is None and len(splits.keys() - {UNSPLIT}) > 1:
        notes.append("These shards are read as one set. Give their folder to keep the splits.")
    if root is None or len(splits) == 1:
        return {UNSPLIT: list(paths)}
    if UNSPLIT in splits:
        raise SelfsupError(
            f"Other shards are named for a split, but {splits[UNSPLIT][0]} is not. Put train, val "
            "or test in its name, or move it away."
        )
    return splits
