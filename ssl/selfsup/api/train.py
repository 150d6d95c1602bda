"""Training: from a recipe and a few options to a finished run folder."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, get_origin

from torch import nn
from torch.utils.data import Dataset

from selfsup.api.arguments import Source, StrPath
from selfsup.api.compose import add_hooks, compose
from selfsup.api.config import ConfigSource, check
from selfsup.api.run import Run
from selfsup.console import duration, forget_warnings, logger, quoted
from selfsup.engine.hooks.build import build_hooks, is_of_type
from selfsup.engine.resume import adopt
from selfsup.engine.runner import Runner
from selfsup.engine.signals import Interrupted
from selfsup.errors import SelfsupError
from selfsup.models.plain import named
from selfsup.ops import ranks
from selfsup.ops.device import training_device
from selfsup.ops.distributed import rank, world_size
from selfsup.registry import MODELS, argument_names
from selfsup.reports.verdict import verdict_of
from selfsup.storage.checkpoint import load_checkpoint
from selfsup.storage.run_folder import RunFolder, load_last, read_summary
from selfsup.storage.work_folders import holds_run, owner_of
from selfsup.weights.load import weights_name

_RUNS = Path("work_dirs")


def train(
    config: ConfigSource,
    *,
    data: Annotated[Source | Dataset | None, "data.source"] = None,
    val_data: Annotated[Source | Dataset | None, "data.val_source"] = None,
    pool: Annotated[Source | None, "pseudo_labels.pool"] = None,
    work_dir: Annotated[StrPath | None, "work_dir"] = None,
    weights: Annotated[StrPath | nn.Module | None, "weights"] = None,
    backbone: Annotated[str | nn.Module | None, "backbone"] = None,
    image_size: Annotated[int | None, "data.image_size"] = None,
    batch_size: Annotated[int | None, "train_dataloader.batch_size"] = None,
    epochs: Annotated[int | None, "train_cfg.max_epochs"] = None,
    iters: Annotated[int | None, "train_cfg.max_iters"] = None,
    minutes: Annotated[float | None, "train_cfg.minutes"] = None,
    views: Annotated[str | None, "views"] = None,
    workers: Annotated[int | None, "train_dataloader.num_workers"] = None,
    teacher: Annotated[StrPath | None, "model.teacher"] = None,
    recall: Annotated[Mapping[str, float] | None, "model.recall"] = None,
    device: Annotated[str | None, "device"] = None,
    seed: Annotated[int | None, "randomness.seed"] = None,
    amp: Annotated[bool | None, "amp.enable"] = None,
    val_interval: int | None = None,
    resume: bool | StrPath = False,
    hooks: Sequence[Any] = (),
    loggers: Sequence[str] = (),
    cfg_options: Mapping[str, Any] | None = None,
    began: float | None = None,
) -> Run:
    """Train the recipe, config file or dict `config`. The options are those of `selfsup train`.

    An argument sets the config key that its annotation names. `hooks` are added to `custom_hooks`.
    A stop signal raises `Interrupted`, a kind of KeyboardInterrupt, after a checkpoint is saved.
    `minutes` count from `began`, as `time.time()` gives it, or else from this call.
    """
    began = began or time.time()
    forget_warnings()
    if sum(length is not None for length in (epochs, iters, minutes)) > 1:
        raise SelfsupError("Give --epochs or --iters or --minutes, not two of them.")
    if isinstance(backbone, nn.Module):
        backbone, image_size = named(backbone, image_size)
    if isinstance(weights, nn.Module):
        weights, image_size = named(weights, image_size)
    weights, teacher = (None if each is None else weights_name(each) for each in (weights, teacher))
    arguments = locals()
    given = {key: arguments[name] for name, key in _KEYS.items() if arguments[name] is not None}
    if epochs is not None:
        given |= {"train_cfg.max_iters": None, "train_cfg.minutes": None}
    elif iters is not None:
        given["train_cfg.minutes"] = None

    def configure(checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
        values = compose(config, {**given, **(cfg_options or {})}, checkpoint)
        check(values)
        if val_interval is not None:
            _set_interval(values, val_interval, by_epoch=iters is None)
        add_hooks(values, hooks, resuming=checkpoint is not None)
        values["vis_backends"] += [name for name in loggers if name not in values["vis_backends"]]
        return values

    name = Path(config).stem if isinstance(config, str | Path) else "run"
    return _execute(configure, name, resume, began)


_KEYS = {  # the config key of each annotated argument of `train`
    name: hint.__metadata__[0]
    for name, hint in inspect.get_annotations(train, eval_str=True).items()
    if get_origin(hint) is Annotated
}


def _set_interval(config: dict[str, Any], interval: int, by_epoch: bool) -> None:
    for hook in config["custom_hooks"]:
        if isinstance(hook, dict) and is_of_type(hook, "ValidateHook"):
            hook.update(interval=interval, **({} if by_epoch else {"by_epoch": False}))


def _execute(
    configure: Callable[[Any], dict[str, Any]], name: str, resume: bool | StrPath, began: float
) -> Run:
    config = configure(None)
    device = training_device(config["device"])
    with ranks.process_group(device, config["timeout"]), contextlib.ExitStack() as held:
        folder, source, checkpoint = ranks.from_first(
            lambda: _open_run(config["work_dir"], name, resume, held)
        )
        if checkpoint is not None:
            config = configure(checkpoint)
        # Only the first process writes. Another machine may lack the folder, and gets a dummy.
        shared = rank() == 0 or folder.is_dir()
        config["work_dir"] = str(folder if shared else held.enter_context(TemporaryDirectory()))
        if checkpoint is not None:
            adopt(config, checkpoint, world_size())
        _require_inputs(config)
        runner = Runner(config, device, build_hooks(config, checkpoint, began), checkpoint, source)
        del checkpoint
        runner.train()
        run = ranks.from_first(lambda: _conclude(runner))
    if runner.train_loop.paused and runner.train_loop.signal:
        raise Interrupted(runner.train_loop.signal, folder)
    return run


def _require_inputs(config: Mapping[str, Any]) -> None:
    dataset = config["train_dataloader"]["dataset"]
    if config["data"].get("source") is None and "source" not in dataset:
        raise SelfsupError("Say where the images are, with --data PATH.")
    if config["adapt"] and config["weights"] is None:
        raise SelfsupError("adapt.enable is True, but there is nothing to adapt. Give --weights.")
    can_freeze = "frozen" in (argument_names(MODELS.lookup(config["model"]["type"])) or ())
    if can_freeze and config["model"].get("frozen", True) and config["weights"] is None:
        raise SelfsupError(
            "A linear probe needs --weights. For an untrained backbone, use random:resnet18."
        )


def _default_folder(name: str, resuming: bool) -> Path:
    """work_dirs/NAME, NAME_2 and so on: the first free one, or the latest to resume."""
    if resuming:
        taken = [p for p in _RUNS.glob("*") if re.fullmatch(rf"{re.escape(name)}(_\d+)?", p.name)]
        if taken := [path for path in taken if holds_run(path)]:
            return max(taken, key=lambda path: (len(path.name), path.name))
    paths = (_RUNS / (name if n == 1 else f"{name}_{n}") for n in itertools.count(1))
    return next(path for path in paths if owner_of(path) in (None, "train") and not holds_run(path))


def _open_run(
    work_dir: str | None, name: str, resume: bool | StrPath, held: contextlib.ExitStack
) -> tuple[Path, Path | None, dict[str, Any] | None]:
    """Claim the run's folder. Returns it with the checkpoint to continue from and its path."""
    source = None if isinstance(resume, bool) else Path(resume).resolve()
    if source is not None and not source.exists():
        raise SelfsupError(f"Cannot resume from {resume}: no such file or folder.")
    if source is not None and source.is_dir() and not (holds_run(source) or read_summary(source)):
        raise SelfsupError(f"Cannot resume from {resume}: it is not a run folder.")
    origin = source.parent if source is not None and source.is_file() else source
    folder = Path(work_dir or origin or _default_folder(name, bool(resume))).expanduser().resolve()
    in_place = bool(resume) and origin in (None, folder)
    held.enter_context(RunFolder(folder).claim(continuing=in_place))
    if not resume:
        return folder, None, None
    if source is not None and source.is_file():
        return folder, source, load_checkpoint(source)
    old = origin or folder
    if (found := load_last(old)) is None:
        if holds_run(old) and read_summary(old).get("checkpointed", True):
            raise SelfsupError(
                f"The checkpoints of the run in {old} are gone, so it cannot be resumed. "
                "Start in a new --work-dir, with --weights if you have its best.pth."
            )
        logger.info(f"{old} holds no checkpoint yet: starting from the beginning.")
        return folder, None, None
    logger.info(f"Continuing from {found[0]}")
    return folder, *found


def _conclude(runner: Runner) -> Run:
    folder = runner.folder.path
    if not runner.train_loop.paused:
        logger.info(f"Finished in {duration(sum(runner.seconds.values()))}.")
        if runner.config["report"]:
            _leave_report(folder, str(runner.device))
        if runner.validators or runner.config["report"]:  # else the caller does the scoring
            logger.info(str(verdict_of(folder)))
    return Run.open(folder)


def _leave_report(folder: Path, device: str) -> None:
    try:
        from selfsup.api.report import report

        logger.info(f"Report: {report([folder], device=device)}")
    except Exception as error:  # a failed report must not fail a finished run
        logger.warning(f"No report was written ({error}). Try `selfsup report {quoted(folder)}`.")
