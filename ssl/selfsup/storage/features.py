"""The .npz file that `embed` writes."""

from __future__ import annotations

import json
import os
import zipfile
from typing import Any, NamedTuple

import numpy as np

from selfsup.errors import SelfsupError
from selfsup.storage.records import check_version
from selfsup.storage.seen import Seen

FORMAT_VERSION = 2  # 1 lacks `seen`, `keys` and `held_out`


def is_features_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".npz")


class StoredFeatures(NamedTuple):
    """(N, D) float32 `features`, with a path each. Format 1 has no `keys` or `held_out`."""

    features: np.ndarray
    paths: list[str]
    keys: np.ndarray | None
    held_out: np.ndarray | None
    seen: Seen


def read_features(file: Any) -> StoredFeatures:
    try:
        with np.load(file) as content:
            features, paths = content["features"].astype(np.float32, copy=False), content["paths"]
            version = int(content.get("format_version", 1))
            keys, held_out, seen = (content.get(key) for key in ("keys", "held_out", "seen"))
            seen = None if seen is None else json.loads(seen.item())
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise SelfsupError(f"Cannot read {file} as a file of `selfsup embed`: {error}") from None
    check_version(version, FORMAT_VERSION, file)
    lengths = {rows.shape for rows in (paths, keys, held_out) if rows is not None}
    if features.ndim != 2 or lengths != {features.shape[:1]} or not features.size:
        raise SelfsupError(f"{file} must hold a row of `features` for each of its `paths`.")
    names = paths.astype(str).tolist()
    return StoredFeatures(features, names, keys, held_out, Seen.from_dict(seen, file))
