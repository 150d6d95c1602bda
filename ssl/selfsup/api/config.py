"""Reading a config, applying options to it, and refusing its mistakes before any work starts."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config

from selfsup.data.dataset import BOXES, MASKS
from selfsup.data.settings import DataSettings, absolute
from selfsup.errors import SelfsupError, suggest
from selfsup.plugins import import_plugins
from selfsup.registry import (
    DATASETS,
    LOOPS,
    MODELS,
    OPTIMIZERS,
    PARAM_SCHEDULERS,
    argument_names,
    check_keys,
)
from selfsup.storage.recipes import config_root, recipes
from selfsup.tasks.base import task_of
from selfsup.tasks.teaching.settings import SECTION, Teaching

ConfigSource: TypeAlias = str | Path | Mapping[str, Any] | Config

# Keys that these sections may hold besides the defaults in configs/_base_/runtime.py.
_SECTIONS = {
    "train_dataloader": ("dataset",),
    "optim_wrapper": ("optimizer", "paramwise_cfg"),
    "auto_scale_lr": (),
    "randomness": (),
    "amp": (),
}
# Keys that mmengine or OpenSelfSup would act on, and what does their job here.
_ELSEWHERE = {
    "load_from": "weights",
    "resume": "the --resume flag",
    "resume_from": "the --resume flag",
    "total_epochs": "train_cfg.max_epochs",
    "optimizer_config": "optim_wrapper",
    "lr_config": "param_scheduler",
    "checkpoint_config": "default_hooks.checkpoint",
    "log_config": "default_hooks.logger",
    "use_fp16": "amp",
    "val_dataloader": "a ValidateHook",
    "val_evaluator": "a ValidateHook",
    "visualizer": "vis_backends",
}
_OPTIM_DICTS = ("optimizer", "clip_grad", "paramwise_cfg")
_SWITCHES = (
    *("sync_bn", "find_unused_parameters", "report", "auto_scale_lr.enable"),
    "activation_checkpointing",
    *("randomness.deterministic", "optim_wrapper.decay_norm_and_bias"),
)
_LOWEST = {
    "train_dataloader.batch_size": 1,
    "train_dataloader.max_batch_size": 1,
    "train_dataloader.total_batch": 1,
    "train_dataloader.num_workers": 0,
    "train_cfg.max_epochs": 1,
    "train_cfg.max_iters": 1,
    "optim_wrapper.accumulative_counts": 1,
    "data.image_size": 8,
    "randomness.seed": 0,
}


def _copy(value: Any) -> Any:
    """Copy into plain dicts and lists. Data sets and functions are shared, not copied."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return str(value) if isinstance(value, Path) else value


def _merge(base: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return changes
    keep = isinstance(base, dict) and not changes.pop("_delete_", False)
    merged = dict(base) if keep else {}
    return {**merged, **{key: _merge(merged.get(key), item) for key, item in changes.items()}}


def base_files(path: Path) -> list[Path]:
    """The files that a config names in `_base_`."""
    files = (path.parent / name for name in Config._get_base_files(str(path)))
    return [file for file in files if file.is_file()]


def _values(config: Config) -> dict[str, Any]:
    values = _copy(config._cfg_dict)
    if values.get("adapt") is True and config.filename and Path(config.filename).is_file():
        # mmengine lets True replace the section of a `_base_`, and with it the defaults.
        sections = (read_config(base).get("adapt") for base in base_files(Path(config.filename)))
        values["adapt"] = next((s for s in sections if isinstance(s, dict)), {}) | {"enable": True}
    return values


def read_config(source: ConfigSource) -> dict[str, Any]:
    if isinstance(source, Config):
        return _values(source)
    if isinstance(source, Mapping):
        return _copy(source)
    path, known = Path(source), recipes()
    if not path.is_file():
        if str(source) not in known:
            raise SelfsupError(
                f"'{source}' is neither a config file nor a recipe. {suggest(path.stem, known)}"
            )
        path = known[str(source)]
    try:
        read = Config.fromfile(path, import_custom_modules=False, lazy_import=False)
    except SelfsupError:
        raise
    except Exception as error:  # a config is a program, so it can raise anything
        raise SelfsupError(f"Cannot read the config {path}: {error}") from error
    values = _values(read)
    imports = (values.get("custom_imports") or {}).get("imports") or []
    for number, name in enumerate(imports if isinstance(imports, list) else []):
        if name.endswith(".py") and (path.parent / name).is_file():
            imports[number] = str((path.parent / name).resolve())
    return values


def load_config(source: ConfigSource) -> dict[str, Any]:
    """A recipe's name, a file or a dict, over the `recipe` that it names or else the defaults."""
    values = read_config(source)
    base = values.pop("recipe", None)
    if values.get("adapt") is True:  # must not replace the recipe's other keys for adapting
        values["adapt"] = {"enable": True}
    config = _merge(load_config(base) if base else _defaults(), values)
    if isinstance(config["amp"], bool):
        config["amp"] = {**_defaults()["amp"], "enable": config["amp"]}
    return config


def _defaults() -> dict[str, Any]:
    return read_config(config_root() / "_base_" / "runtime.py")


def set_option(config: dict[str, Any], dotted: str, value: Any) -> None:
    """Set `a.b.0.c`. The last key may be new: `check` and the registries judge those."""
    *parents, last = dotted.split(".")
    check_keys(dotted.split(".")[:1], {*config, "model", "custom_imports"}, "the config")
    node: Any = config
    for depth, key in enumerate([*parents, last]):
        where = ".".join(parents[:depth])
        place: Any = key
        if isinstance(node, list):
            if not key.isdigit() or int(key) >= len(node):
                raise SelfsupError(f"{dotted}: {where} is a list of {len(node)}, counted from 0.")
            place = int(key)
        elif not isinstance(node, dict):
            raise SelfsupError(f"{dotted}: {where} is {node!r}, which has no keys.")
        if depth == len(parents):
            node[place] = _copy(value)
            return
        if isinstance(node, dict) and node.get(key) is None:
            node[key] = {}
        elif isinstance(node[place], tuple):
            node[place] = list(node[place])
        node = node[place]


def _check_top_level(config: dict[str, Any], known: set[str]) -> None:
    """Allow a file's own variables, but refuse misspelt keys and those that have no effect here."""
    for key in sorted(config.keys() - known):
        value, optimizer = config[key], config["optim_wrapper"].get("optimizer") or {}
        unused = (
            key == "optimizer" and isinstance(value, dict) and {**optimizer, **value} != optimizer
        )
        instead = "optim_wrapper.optimizer" if unused else _ELSEWHERE.get(key) if value else None
        if instead:
            raise SelfsupError(f"The config key '{key}' has no effect here. Use {instead}.")
        if not key.startswith("_") and difflib.get_close_matches(key, known, cutoff=0.85):
            check_keys([key], known, "the config")


def _check_types(config: dict[str, Any]) -> None:
    for dotted in _SWITCHES:
        section, _, key = dotted.rpartition(".")
        value = (config[section] if section else config)[key]
        if value not in (True, False):
            raise SelfsupError(f"{dotted} must be True or False, not {value!r}.")
    if (amp := config["amp"]["enable"]) not in (True, False, "bfloat16", "auto", None):
        raise SelfsupError(f"amp.enable must be True or False, 'bfloat16' or 'auto', not {amp!r}.")
    sections = {f"optim_wrapper.{key}": config["optim_wrapper"].get(key) for key in _OPTIM_DICTS}
    sections["train_dataloader.dataset"] = config["train_dataloader"].get("dataset")
    sections |= {f"param_scheduler.{n}": each for n, each in enumerate(config["param_scheduler"])}
    for dotted, value in sections.items():
        if value is not None and not isinstance(value, dict):
            raise SelfsupError(f"{dotted} must be a dict, not {value!r}. Set the keys inside it.")


def _check_teaching(config: dict[str, Any]) -> None:
    """`--teacher` sets `model.teacher`, which for boxes and masks means the pool's teacher."""
    if not isinstance(section := config[SECTION] or {}, dict):
        raise SelfsupError(f"{SECTION} must be a dict, not {section!r}.")
    model = config.get("model")
    if isinstance(model, dict) and {"type", "teacher"} <= model.keys():
        takes = argument_names(MODELS.lookup(model["type"])) or ()
        if "teacher" not in takes and task_of(model).targets in (BOXES, MASKS):
            section = {**section, "teacher": model.pop("teacher")}
    config[SECTION] = {key: absolute(value) for key, value in section.items()}


def check(config: dict[str, Any]) -> None:
    """Import the config's own types, make its paths absolute, and refuse its mistakes."""
    imports = (config.get("custom_imports") or {}).get("imports") or []
    import_plugins([imports] if isinstance(imports, str) else imports)
    defaults = _defaults()
    if isinstance(config["amp"], bool):
        config["amp"] = {**defaults["amp"], "enable": config["amp"]}
    for name in (*_SECTIONS, "data", "train_cfg", "default_hooks"):
        if not isinstance(config[name], dict):
            raise SelfsupError(f"{name} must be a dict, not {config[name]!r}.")
    for name, further in _SECTIONS.items():
        check_keys(config[name], {*defaults[name], *further}, name)
        config[name] = {**defaults[name], **config[name]}
    for name in ("custom_hooks", "param_scheduler", "vis_backends"):
        value = config[name] or []
        config[name] = list(value) if isinstance(value, list | tuple) else [value]
    _check_types(config)
    _check_top_level(config, {*defaults, "model", "custom_imports"})
    for dotted, lowest in _LOWEST.items():
        section, key = dotted.split(".")
        value = config[section].get(key)
        if value is not None and (type(value) is not int or value < lowest):
            raise SelfsupError(f"{dotted} must be a whole number from {lowest} up, not {value!r}.")
    if not isinstance(config["timeout"], int | float) or config["timeout"] <= 0:
        raise SelfsupError(f"timeout must be a number of seconds, not {config['timeout']!r}.")
    if not any(config["train_cfg"].get(key) for key in ("max_epochs", "max_iters", "minutes")):
        raise SelfsupError("The run has no length. Give --epochs, --iters or --minutes.")
    DataSettings.from_config(config["data"])
    _check_teaching(config)
    MODELS.check(config.get("model"))
    Teaching.of(config)
    DATASETS.check(config["train_dataloader"].get("dataset"))
    OPTIMIZERS.check(config["optim_wrapper"].get("optimizer"))
    LOOPS.check({"type": "TrainLoop", **config["train_cfg"]})
    for schedule in config["param_scheduler"]:
        PARAM_SCHEDULERS.check({k: v for k, v in schedule.items() if k != "convert_to_iter_based"})
    check_keys(
        config["optim_wrapper"]["clip_grad"] or {},
        ("type", "max_norm", "norm_type", "clip_value"),
        "optim_wrapper.clip_grad",
    )
    config["weights"] = absolute(config["weights"])
    if "teacher" in config["model"]:
        config["model"]["teacher"] = absolute(config["model"]["teacher"])
    for key in ("source", "val_source"):
        config["data"][key] = absolute(config["data"].get(key))
