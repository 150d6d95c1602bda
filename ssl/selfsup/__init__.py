"""Self-supervised pretraining with live validation.

The names here are the public API. They load on first use, so the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from selfsup.verbosity import with_verbose
from selfsup.version import __version__ as __version__

if TYPE_CHECKING:
    from selfsup.api.auto import auto as auto
    from selfsup.api.bench import bench as bench
    from selfsup.api.check import check as check
    from selfsup.api.doctor import doctor as doctor
    from selfsup.api.embed import embed as embed
    from selfsup.api.evaluate import evaluate as evaluate
    from selfsup.api.evaluate import score as score
    from selfsup.api.export import export as export
    from selfsup.api.load_model import load_model as load_model
    from selfsup.api.pack import pack as pack
    from selfsup.api.predict import predict as predict
    from selfsup.api.probe import probe as probe
    from selfsup.api.report import report as report
    from selfsup.api.run import Run as Run
    from selfsup.api.select import select as select
    from selfsup.api.train import train as train
    from selfsup.api.transfer import transfer as transfer
    from selfsup.backbones.base import Backbone as Backbone
    from selfsup.console import SelfsupWarning as SelfsupWarning
    from selfsup.engine.hooks.validate import ValidateHook as ValidateHook
    from selfsup.errors import SelfsupError as SelfsupError
    from selfsup.evaluation.base import Evaluator as Evaluator
    from selfsup.evaluation.base import Features as Features
    from selfsup.models.model import Model as Model
    from selfsup.models.plain import as_backbone as as_backbone
    from selfsup.registry import BACKBONES as BACKBONES
    from selfsup.registry import DATASETS as DATASETS
    from selfsup.registry import EVALUATORS as EVALUATORS
    from selfsup.registry import HOOKS as HOOKS
    from selfsup.registry import MODELS as MODELS
    from selfsup.registry import TASKS as TASKS
    from selfsup.registry import TRANSFORMS as TRANSFORMS
    from selfsup.tasks.base import Task as Task
    from selfsup.tasks.detection.slicing import Slicing as Slicing
    from selfsup.tasks.results import Predictions as Predictions
    from selfsup.tasks.results import Scores as Scores
    from selfsup.weights.load import load_backbone as load_backbone

# The commands' functions, by whether they print when `verbose` is not given.
_VERBOSE = ("train", "auto", "probe", "embed", "export")
_SILENT = (
    *("check", "select", "evaluate", "score", "predict", "load_model"),
    *("transfer", "bench", "report", "pack", "doctor"),
)
_NAMES = {
    "api.run": ("Run",),
    "api.evaluate": ("score",),
    "weights.load": ("load_backbone",),
    "backbones.base": ("Backbone",),
    "models.model": ("Model",),
    "models.plain": ("as_backbone",),
    "engine.hooks.validate": ("ValidateHook",),
    "errors": ("SelfsupError",),
    "console": ("SelfsupWarning",),
    "evaluation.base": ("Evaluator", "Features"),
    "registry": ("BACKBONES", "DATASETS", "EVALUATORS", "HOOKS", "MODELS", "TASKS", "TRANSFORMS"),
    "tasks.base": ("Task",),
    "tasks.results": ("Predictions", "Scores"),
    "tasks.detection.slicing": ("Slicing",),
}
_HOMES = {name: f"api.{name}" for name in (*_VERBOSE, *_SILENT)}
_HOMES |= {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_HOMES)


def _load(name: str) -> Any:
    found = getattr(importlib.import_module(f"selfsup.{_HOMES[name]}"), name)
    return with_verbose(found, name in _VERBOSE) if name in (*_VERBOSE, *_SILENT) else found


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'selfsup' has no attribute '{name}'")
    return globals().setdefault(name, _load(name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
