"""Loading the libraries of a command in less time than Python would take by itself."""

from __future__ import annotations

import atexit
import gc
import importlib
import importlib.util
import sys
from typing import Any


def _adafactor(params: Any, **options: Any) -> Any:
    return importlib.import_module("transformers").Adafactor(params, **options)


def _import_mmengine() -> None:
    """Without transformers, all of which it would load for the sake of one optimiser."""
    if "transformers" in sys.modules or importlib.util.find_spec("transformers") is None:
        return
    sys.modules["transformers"] = None  # type: ignore[assignment]
    try:
        optimizers = importlib.import_module("mmengine.optim").OPTIMIZERS
    finally:
        del sys.modules["transformers"]
    optimizers.register_module("Adafactor", module=_adafactor, force=True)


def load(*modules: str) -> None:
    """Import `modules` for a process that runs one command. A longer-lived one is left alone.

    Imports make millions of objects that live to the end. The garbage collector would go through
    them again and again, and once more at exit.
    """
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        _import_mmengine()
        for name in modules:
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)
