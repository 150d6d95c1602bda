"""Where `predict` writes, so that no two results collide and none is read back in."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from selfsup.data.images import ImageSet
from selfsup.storage.outputs import Output, reserve


def without_earlier_output(source: ImageSet, out: Path) -> ImageSet:
    """`source` without the pictures that an earlier `predict` wrote into `out`."""
    output = Output(out, "predictions")
    earlier = {os.path.realpath(output.folder / name) for name in output.recorded()}
    if not earlier:
        return source
    fresh = [i for i in range(len(source)) if os.path.realpath(source.path(i)) not in earlier]
    return source.subset(fresh) if fresh else source


def relative_names(paths: Sequence[str]) -> list[str]:
    """`paths` below their common folder, so that equal file names do not collide."""
    paths = [os.path.abspath(path) for path in paths]
    root = os.path.commonpath([os.path.dirname(path) for path in paths] or [os.sep])
    return [os.path.relpath(path, root) for path in paths]


def picture_paths(out: Path, names: Sequence[str]) -> list[Path]:
    """A path of its own in the draft `out` for each of `names`, refused now if it is not free."""
    taken: set[str] = set()
    targets = []
    for name in names:
        if not name.lower().endswith((".jpg", ".jpeg", ".png")):
            name += ".jpg"
        while name.lower() in taken:  # some file systems ignore case
            stem, suffix = os.path.splitext(name)
            name = f"{stem}_{suffix}"
        taken.add(name.lower())
        targets.append(name)
    reserve(out, targets)
    return [out / name for name in targets]
