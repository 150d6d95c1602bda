"""Importing a user's own file, so that the types it registers can be named."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from selfsup.errors import SelfsupError


def import_plugins(names: Iterable[str]) -> None:
    """Import each Python file or module name, once."""
    for name in names:
        if str(name).endswith(".py"):
            _import_file(Path(name).resolve())
            continue
        if "" not in sys.path:
            sys.path.append("")  # a console script does not look in the current folder
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise SelfsupError(f"Cannot import '{name}': {error}.") from error


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise SelfsupError(f"No such file to import: {path}")
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
