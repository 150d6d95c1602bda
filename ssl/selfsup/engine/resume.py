"""Whether a checkpoint may continue under a config."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.data.store.shard_names import expand
from selfsup.engine.hooks.build import is_of_type
from selfsup.errors import SelfsupError
from selfsup.storage.checkpoint import plain
from selfsup.storage.flat import flatten
from selfsup.weights import hub

# The keys that decide what is learned. All others may change when a run is resumed.
_FIXED = (
    "model",
    "backbone",
    "weights",
    "adapt",
    "data.source",
    "data.val_source",
    "data.image_size",
    "data.holdout",
    "data.split_seed",
    "data.label_fraction",
    "train_dataloader.dataset",
    "optim_wrapper",
    "auto_scale_lr",
    "param_scheduler",
    "randomness.seed",
    "sync_bn",
    *(f"pseudo_labels.{key}" for key in ("pool", "teacher", "start", "rounds")),
)
_FREE = ("optim_wrapper.accumulative_counts", "optim_wrapper.clip_grad")
# How the data is read. Once stated, these are fixed. A run from before they existed may state them.
_READING = (
    *("columns", "encoding", "frame_interval", "tile", "channels", "value_range"),
    *("mask_values", "pages", "missing_annotations"),
)
# Left out of a resumed run's config, these are the checkpoint's.
_INHERITED = ("backbone", "weights", "data.source", "data.val_source", "data.image_size")
_SOURCES = ("model.teacher", "pseudo_labels.pool", "pseudo_labels.teacher")  # these may move too


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys. A tuple counts as a list, and an empty section as a missing one."""
    flat = flatten(plain(config))
    return {k: list(v) if isinstance(v, tuple) else v for k, v in flat.items() if v != {}}


def _under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _has_moved(key: str, before: Any) -> bool:
    names_file = key in (*_INHERITED, *_SOURCES)
    is_path = names_file and isinstance(before, str) and Path(before).is_absolute()
    return is_path and not any(Path(path).exists() for path in (before, *expand(before)))


def adopt(config: dict[str, Any], checkpoint: Mapping[str, Any], world_size: int) -> None:
    """Complete `config` from the checkpoint's config, and refuse it if the two disagree."""
    if "resume" not in checkpoint:
        raise SelfsupError(
            "This checkpoint holds weights only. Resume from an epoch_N.pth or iter_N.pth, "
            "or start a new run from it with --weights."
        )
    hub.revisions.update(checkpoint["resume"].get("revisions", {}))
    saved = checkpoint["config"]
    for key in _INHERITED:
        section, _, name = key.rpartition(".")
        now, then = (config[section], saved[section]) if section else (config, saved)
        # Paths and names only: an untrusted checkpoint must not choose what gets built.
        if now.get(name) is None and isinstance(then.get(name), str | int):
            now[name] = then.get(name)
    stated = [name for name in _READING if saved["data"].get(name) is not None]
    config["data"] |= {n: saved["data"][n] for n in stated if config["data"].get(n) is None}
    fixed = (*_FIXED, *(f"data.{name}" for name in stated))
    # Without its hook, training would go on from the average and lose the trained weights.
    if "ema" in checkpoint and not any(is_of_type(h, "EMAHook") for h in config["custom_hooks"]):
        before = (h for h in saved["custom_hooks"] if is_of_type(h, "EMAHook"))
        config["custom_hooks"].append(next(before, "EMAHook"))
    old, new = _comparable(saved), _comparable(config)
    differing = [
        key
        for key in {**old, **new}
        if old.get(key) != new.get(key)
        and _under(key, fixed)
        and not _under(key, _FREE)
        and not _has_moved(key, old.get(key))
    ]
    state, loading = checkpoint["resume"], config["train_dataloader"]
    if "total_batch" not in saved["train_dataloader"]:  # from before recipes had one
        loading["total_batch"] = None
    if state["world_size"] == world_size:
        size, counts = "train_dataloader.batch_size", "optim_wrapper.accumulative_counts"
        old[size] = state.get("batch_size", state["total_batch"] // world_size)
        new[size] = loading["batch_size"] = new[size] or old[size]
        if not loading.get("total_batch") and new[size] * new[counts] != old[size] * old[counts]:
            differing += [key for key in (size, counts) if new[key] != old[key]]
    if differing:
        lines = "".join(
            f"\n  {key}: {old.get(key)!r} in the checkpoint, {new.get(key)!r} now"
            for key in differing
        )
        raise SelfsupError(
            f"Cannot resume, because the config differs:{lines}\n"
            "Restore these, or start a new run from the checkpoint with --weights."
        )
