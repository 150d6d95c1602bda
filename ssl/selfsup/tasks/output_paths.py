"""Where `predict` writes, so that nothing of the user's is overwritten or read back in."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError


def without_earlier_output(source: ImageSet, out: Path) -> ImageSet:
    """`source` without the pictures that an earlier `predict` wrote into `out`."""
    inside = f"{out.resolve()}{os.sep}"
    fresh = [
        i for i in range(len(source)) if not os.path.realpath(source.path(i)).startswith(inside)
    ]
    return source.subset(fresh) if fresh else source


def relative_names(paths: Sequence[str]) -> list[str]:
    """`paths` below their common folder, so that equal file names do not collide."""
    paths = [os.path.abspath(path) for path in paths]
    root = os.path.commonpath([os.path.dirname(path) for path in paths] or [os.sep])
    return [os.path.relpath(path, root) for path in paths]


def picture_paths(out: Path, names: Sequence[str], source: ImageSet) -> list[Path]:
    """An output path for each of `names`. They all differ, and none is an input image."""
    originals = set(map(os.path.realpath, source.paths()))
    taken: set[str] = set()
    targets = []
    for name in names:
        if not name.lower().endswith((".jpg", ".jpeg", ".png")):
            name += ".jpg"
        while name.lower() in taken:  # some file systems ignore case
            stem, suffix = os.path.splitext(name)
            name = f"{stem}_{suffix}"
        taken.add(name.lower())
        if os.path.realpath(out / name) in originals:
            raise SelfsupError(f"Drawing would overwrite {out / name}. Choose another --out.")
        targets.append(out / name)
    return targets
