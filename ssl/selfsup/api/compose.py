"""A run's config, from the recipe, the adapting regime, a checkpoint and what the user states.

What the user states always wins. The settings for adapting override the recipe's, and a resumed
run keeps those that it began with.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.api.config import ConfigSource, base_files, load_config, read_config, set_option
from selfsup.data.views.presets import with_preset
from selfsup.engine.adapting import Adapt
from selfsup.engine.hooks.build import is_of_type
from selfsup.errors import SelfsupError
from selfsup.storage.recipes import config_root, recipes

_DATASET = "train_dataloader.dataset"
_VIEWS = f"{_DATASET}.views"
_BATCH, _ACCUMULATION = "train_dataloader.batch_size", "optim_wrapper.accumulative_counts"
_LENGTH = ("train_cfg.max_epochs", "train_cfg.max_iters", "train_cfg.minutes")
_KEEP_START = {"type": "EMAHook", "decay": 0}
_RECALLED = (
    *("model", "train_dataloader.dataset", "train_dataloader.max_batch_size"),
    *("train_dataloader.total_batch", "optim_wrapper", "auto_scale_lr", "param_scheduler"),
    *("sync_bn", "amp", "adapt", "views", "pseudo_labels"),
)


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values by dotted key. A dict with `_delete_`, or with dots in its keys, stays whole."""
    for key, value in values.items():
        plain = isinstance(value, dict) and all(str(inner).isidentifier() for inner in value)
        if plain and not value.pop("_delete_", False):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _shipped_bases(path: Path) -> list[Path]:
    if config_root().resolve() in path.resolve().parents:
        return [path]
    return [base for file in base_files(path) for base in _shipped_bases(file)]


def _stated(source: ConfigSource) -> dict[str, Any]:
    """The keys that a config sets itself, without those that it inherits from our recipes."""
    file = source.filename if isinstance(source, Config) else source
    if isinstance(file, str) and not Path(file).is_file() and file in recipes():
        return {}
    values = read_config(source)
    base, own = values.pop("recipe", None), dict(_leaves(values))
    if isinstance(file, str | Path) and Path(file).is_file():
        for shipped in _shipped_bases(Path(file)):
            same = dict(_leaves(read_config(shipped)))
            own = {key: own[key] for key in own if key not in same or same[key] != own[key]}
    return {**(_stated(base) if base else {}), **own}


def _overlap(key: str, other: str) -> bool:
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _get(config: Mapping[str, Any], dotted: str) -> Any:
    node: Any = config
    for key in dotted.split("."):
        node = (node or {}).get(key)
    return node


def _kind(config: Mapping[str, Any]) -> str:
    kind = _get(config, "model.type") if isinstance(config.get("model"), Mapping) else None
    return str(getattr(kind, "__name__", kind))


def compose(
    source: ConfigSource, options: Mapping[str, Any], checkpoint: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The config `source` with the dotted `options`, for a new run or one from `checkpoint`."""
    config, own, options = load_config(source), _stated(source), dict(options)
    if isinstance(options.get("adapt"), Mapping):  # merge it into the section, key by key
        options = dict(_leaves(read_config({"adapt": options.pop("adapt")}))) | options
    for key, value in options.items():
        _set(config, key, value)
    stated = {**own, **options}
    saved = checkpoint["config"] if checkpoint and "resume" in checkpoint else None
    if saved is not None and _kind(saved) != _kind(config):
        saved = None  # the checkpoint is of another recipe, which `adopt` refuses later
    _adapt(config, stated, saved)
    if saved is not None:
        assert checkpoint is not None
        _recall(config, stated, saved, checkpoint["resume"])
    if config["views"] is not None and (saved is None or any(_overlap(_VIEWS, k) for k in stated)):
        set_option(config, _DATASET, with_preset(config["views"], _get(config, _DATASET) or {}))
        for key in (key for key in options if key.startswith(f"{_VIEWS}.")):
            set_option(config, key, options[key])
            config["views"] = None  # or the saved config.py would apply the preset again
    elif saved is not None and config["views"] != saved.get("views"):
        raise SelfsupError(
            f"Cannot resume with --views {config['views']}: the run began with "
            f"{saved.get('views') or 'those of its recipe'}. Start a new run with --weights."
        )
    return config


def _set(config: dict[str, Any], key: str, value: Any) -> None:
    """`adapt` and `amp` may be given as their `enable` alone."""
    if key in ("adapt", "amp") and isinstance(value, bool):
        key = f"{key}.enable"
    section = key.partition(".")[0]
    if section in ("adapt", "amp") and isinstance(config[section], bool):
        config[section] = {"enable": config[section]}
    set_option(config, key, value)


def _adapt(
    config: dict[str, Any], stated: Mapping[str, Any], saved: Mapping[str, Any] | None
) -> None:
    """Settle `adapt.enable`, and put `adapt.defaults` wherever the user has said nothing."""
    adapt, weights = Adapt.of(config["adapt"]), config["weights"]
    enable = adapt.enable
    if enable == "auto" and saved is not None:
        enable = Adapt.of(saved.get("adapt")).enable
    elif enable == "auto":
        enable = weights is not None and not str(weights).startswith("random:")
    config["adapt"] = None
    if not enable:
        return
    config["adapt"] = {k: v for k, v in vars(adapt).items() if k != "defaults"} | {"enable": True}
    for key, value in _leaves(dict(adapt.defaults)):
        rivals: Sequence[str] = (key, _VIEWS) if key == "views" else (key,)
        # An option that changes one key of a view leaves the rest to the preset.
        said = [other for other in stated if not other.startswith(f"{_VIEWS}.")]
        if not any(_overlap(rival, other) for rival in rivals for other in said):
            set_option(config, key, value)


def _recall(
    config: dict[str, Any],
    stated: Mapping[str, Any],
    saved: Mapping[str, Any],
    state: Mapping[str, Any],
) -> None:
    """Restore the recipe's keys from `saved`, since recipes change between releases."""
    keys, asked = list(_RECALLED), config["adapt"]
    if state["iter"] < state["max_iters"] and not stated.keys() & {*_LENGTH}:
        keys += [*_LENGTH, "train_cfg.end_at_iter"]
    passes, batch = _get(config, _ACCUMULATION), _get(config, _BATCH)
    for key in keys:
        if _get(saved, key) is not None or _get(config, key) is not None:
            set_option(config, key, _get(saved, key))
    if batch not in (None, _get(saved, _BATCH), state.get("batch_size")):
        set_option(config, _ACCUMULATION, passes)  # the saved one suits only the saved batch
    for key, value in stated.items():
        if any(_overlap(key, recalled) for recalled in keys if recalled != "adapt"):
            _set(config, key, value)
    if asked is None or config["adapt"] is None:
        config["adapt"] = asked
    else:
        config["adapt"] |= {key: asked[key] for key in asked if f"adapt.{key}" in stated}


def add_hooks(config: dict[str, Any], hooks: Sequence[Any], resuming: bool) -> None:
    """Add `hooks`, and the averaging that `adapt.keep_start` asks for."""
    # A saved config.py already has the hook that is added below. Drop it, so --ema can replace it.
    own = config["custom_hooks"] = [h for h in config["custom_hooks"] if h != _KEEP_START]
    averaged = any(is_of_type(hook, "EMAHook") for hook in own)
    own += [hook for hook in hooks if not (averaged and hook == {"type": "EMAHook"})]
    # A resumed run gets its hook back from the checkpoint.
    averaged = resuming or any(is_of_type(hook, "EMAHook") for hook in own)
    if Adapt.of(config["adapt"]).keep_start and not averaged:
        own.append(dict(_KEEP_START))
