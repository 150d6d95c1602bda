"""The registries that configs name their types from."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine import registry as roots
from mmengine.logging import logger as mmengine_logger

from selfsup.errors import SelfsupError, suggest


def _gpu_of_log_file(find: Callable[[], Any] = mmengine_logger._get_device_id) -> Any:
    """Every mmengine logger asks for this, and a registry makes one.

    mmengine takes the GPU at LOCAL_RANK, and fails where there is none: with more CPU processes
    than GPUs, or when Slurm shows each task only its own.
    """
    try:
        return find()
    except IndexError:
        return 0


mmengine_logger._get_device_id = _gpu_of_log_file


class Registry(roots.Registry):
    """An mmengine registry that builds registered types only, and explains mistakes.

    mmengine's own falls back to importing any dotted name, which would let the model
    description in an untrusted checkpoint call `os.system`.
    """

    def __init__(
        self, name: str, locations: list[str], parent: roots.Registry | None = None
    ) -> None:
        locations = [f"selfsup.{location}" for location in locations]
        super().__init__(name, parent=parent, scope="selfsup", locations=locations)

    def names(self) -> list[str]:
        """The types registered here, without those inherited from mmengine."""
        self.import_from_location()
        return sorted(self.module_dict)

    def lookup(self, kind: Any) -> Callable[..., Any]:
        """The class or function registered as `kind`."""
        if callable(kind):
            return kind
        self.import_from_location()
        inherited = self.parent.module_dict if self.parent is not None else {}
        name = str(kind).removeprefix("selfsup.")
        found = self.module_dict.get(name) or inherited.get(name)
        if found is None:
            choices = [*self.module_dict, *inherited]
            raise SelfsupError(f"Unknown {self.name} '{kind}'. {suggest(name, choices)}")
        return found

    def check(self, cfg: Any) -> None:
        """Refuse an unknown type or key, without building anything."""
        factory, arguments, what = self._parse(cfg)
        check_keys(arguments, argument_names(factory), what)

    def build(self, cfg: Any, default_args: Mapping[str, Any] | None = None) -> Any:  # type: ignore[override]
        """Call the type that `cfg` names with its other keys. A bare name is a config too."""
        factory, arguments, what = self._parse(cfg)
        arguments = {**(default_args or {}), **arguments}
        check_arguments(factory, arguments, what)
        return factory(**arguments)

    def _parse(self, cfg: Any) -> tuple[Callable[..., Any], dict[str, Any], str]:
        if isinstance(cfg, str):
            cfg = {"type": cfg}
        if not isinstance(cfg, Mapping) or "type" not in cfg:
            raise SelfsupError(f"A {self.name} needs dict(type=...), but got {cfg!r}.")
        arguments = {key: value for key, value in cfg.items() if key not in ("type", "_scope_")}
        factory = self.lookup(cfg["type"])
        if str(getattr(factory, "__module__", "")).startswith(("mmengine.", "mmcv.")):
            _check_nested(arguments)  # their wrappers build these with the permissive registries
        return factory, arguments, f"{self.name} '{cfg['type']}'"


def _check_nested(value: Any) -> None:
    if isinstance(value, Mapping):
        stock = (each for each in vars(roots).values() if isinstance(each, roots.Registry))
        kind = value.get("type")
        known = not isinstance(kind, str) or any(kind in each.module_dict for each in stock)
        if not known or "_scope_" in value:
            raise SelfsupError(f"Unknown type '{kind}' inside an mmengine or mmcv wrapper.")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _check_nested(item)


def argument_names(factory: Callable[..., Any]) -> set[str] | None:
    """The keywords `factory` takes, following `**kwargs` up its base classes. None: any."""
    chain = [factory]
    if inspect.isclass(factory):
        chain = [
            vars(base)["__init__"] for base in factory.__mro__[:-1] if "__init__" in vars(base)
        ]
        chain = chain or [lambda: None]
    names: set[str] = set()
    for function in chain:
        parameters = inspect.signature(function).parameters.values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            return names - {"self"}
    return None


def check_keys(keys: Iterable[str], known: Collection[str] | None, what: str) -> None:
    """Refuse a key outside `known`, and suggest the nearest. None allows all."""
    for key in keys:
        if known is not None and key not in known:
            hint = suggest(key, known) if known else "It takes none."
            raise SelfsupError(f"Unknown key '{key}' for {what}. {hint}")


def check_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], what: str) -> None:
    """Refuse keys that `factory` does not take, and name those it lacks."""
    check_keys(arguments, argument_names(factory), what)
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise SelfsupError(f"Cannot build {what}: {error}.") from None


def _modules(pattern: str) -> list[str]:
    """The dotted names of the package's files that match `pattern`."""
    root = Path(__file__).parent
    return sorted(".".join(p.relative_to(root).with_suffix("").parts) for p in root.glob(pattern))


_TASKS = _modules("tasks/*/task.py")  # each imports what registers with its task

# Checkpoints name types from these two, so they inherit nothing.
BACKBONES = Registry("backbone", _modules("backbones/[!_]*.py"))
MODELS = Registry("model", [*_modules("methods/[!_]*.py"), *_TASKS])
TASKS = Registry("task", _TASKS)

DATASETS = Registry(
    "data set",
    [
        "data.readers.recognise",
        "data.views",
        "data.batches.boxes",
        "data.batches.masks",
        "data.batches.held_out",
        *_TASKS,
    ],
    roots.DATASETS,
)
TRANSFORMS = Registry("transform", ["data.views"], roots.TRANSFORMS)
EVALUATORS = Registry("evaluator", ["evaluation", *_TASKS])
HOOKS = Registry("hook", [*_modules("engine/hooks/[!_]*.py"), *_TASKS], roots.HOOKS)
LOOPS = Registry("loop", ["engine.loops"], roots.LOOPS)
OPTIMIZERS = Registry("optimizer", ["engine.optimization"], roots.OPTIMIZERS)
PARAM_SCHEDULERS = Registry("schedule", ["engine.schedules"], roots.PARAM_SCHEDULERS)
VISBACKENDS = Registry("log back end", ["engine.loggers"], roots.VISBACKENDS)
