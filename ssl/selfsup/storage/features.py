"""The .npz file that `embed` writes."""

from __future__ import annotations

import os
import zipfile
from typing import Any

import numpy as np

from selfsup.errors import SelfsupError
from selfsup.storage.records import check_version

FORMAT_VERSION = 1


def is_features_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".npz")


def read_features(file: Any) -> tuple[np.ndarray, list[str]]:
    """The (N, D) float32 features, and their paths."""
    try:
        with np.load(file) as content:
            features, paths = content["features"].astype(np.float32, copy=False), content["paths"]
            version = int(content.get("format_version", 1))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise SelfsupError(f"Cannot read {file} as a file of `selfsup embed`: {error}") from None
    check_version(version, FORMAT_VERSION, file)
    if features.ndim != 2 or paths.shape != features.shape[:1] or not features.size:
        raise SelfsupError(f"{file} must hold a row of `features` for each of its `paths`.")
    return features, paths.astype(str).tolist()
