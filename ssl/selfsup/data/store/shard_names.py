"""File names of shards: expanding patterns, and finding the split in a name."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from selfsup.data.dataset import HELD_OUT, UNSPLIT
from selfsup.data.names import split_name, without_query
from selfsup.errors import SelfsupError

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
# A held-out split of its own, such as `test_ood-00000-of-00002.parquet` beside `test-*`.
_OTHER_SPLIT = re.compile(
    r"(?:^|/)((?:test|val|valid|validation)_[a-z]\w*)(?:-[^/]*|\.\w+|/[^/]*)$"
)
_MOST_SHARDS = 1_000_000


def expand(pattern: str, match: Callable[[str], list[str]] = glob.glob) -> list[str]:
    """The files of `train-{000..146}.tar`, `{a,b}.tar` or `train-*.tar`."""
    found = _BRACES.search(pattern)
    if found is None:
        is_glob = not os.path.exists(pattern) and re.search(r"[*?\[]", without_query(pattern))
        return sorted(match(pattern)) if is_glob else [pattern]
    counts = (
        words.count(",") + 1 if words else max(1, int(last) - int(first) + 1)
        for first, last, words in _BRACES.findall(pattern)
    )
    if math.prod(counts) > _MOST_SHARDS:
        raise SelfsupError(f"{pattern} names more than {_MOST_SHARDS:,} shards.")
    if found[3] is not None:
        options = found[3].split(",")
    else:
        options = [str(n).zfill(len(found[1])) for n in range(int(found[1]), int(found[2]) + 1)]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [path for option in options for path in expand(before + option + after, match)]


def _split_of(path: str, root: str) -> str:
    """The split named by a shard's folder, or by a word of its name, as in `in1k-train-007.tar`."""
    words = re.split(r"[^a-z]+", without_query(path).removeprefix(root).lower())
    return next(filter(None, map(split_name, words)), UNSPLIT)


def by_split(paths: Sequence[str], root: str | None) -> dict[str, list[str]]:
    """The shards of each split, going by their paths below `root` or below their common folder."""
    if root is None:
        levels = zip(*(without_query(path).split("/")[:-1] for path in paths))
        root = "/".join(names[0] for names in takewhile(lambda own: len(set(own)) == 1, levels))
    splits: dict[str, list[str]] = {}
    for path in paths:
        splits.setdefault(_split_of(path, root), []).append(path)
    for name in [name for name in splits if name in HELD_OUT]:
        others = {
            path: found[1]
            for path in splits[name]
            if (found := _OTHER_SPLIT.search(without_query(path).removeprefix(root)))
        }
        if len(others) < len(splits[name]):
            splits[name] = [path for path in splits[name] if path not in others]
            for path, other in others.items():
                splits.setdefault(other, []).append(path)
    if len(splits) == 1:
        return {UNSPLIT: list(paths)}
    if UNSPLIT in splits:
        raise SelfsupError(
            f"Other shards are named for a split, but {splits[UNSPLIT][0]} is not. Put train, val "
            "or test in its name, or move it away."
        )
    return splits
