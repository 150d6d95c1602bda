"""selfsup train"""

from __future__ import annotations

import argparse
import os
import shlex
import time
from typing import Any

from selfsup.cli import cfg_options, startup
from selfsup.errors import SelfsupError

EXAMPLE = "selfsup train simclr --data photos/ --epochs 100"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a config file, or a recipe from `selfsup list`")
    add("--data", metavar="PATH", help="a folder, a list file or a named set such as cifar10")
    add("--val-data", metavar="PATH", help="a labelled set to validate on instead")
    add("--work-dir", "--work_dir", metavar="DIR", help="default: work_dirs/CONFIG")
    add("--weights", "--pretrained", help="start the backbone from these")
    add("--backbone", metavar="NAME", help="one from `selfsup list`, or timm:NAME")
    add("--image-size", type=int, metavar="N", help="default: the images' own, up to 224")
    add("--batch-size", type=int, metavar="N", help="for each process")
    add("--epochs", type=int, metavar="N")
    add("--iters", type=int, metavar="N", help="the run's length in iterations instead")
    add("--minutes", type=float, metavar="M", help="or as the time that the whole command takes")
    add(
        "--views",
        metavar="DOMAIN",
        help="photo, overhead, microscopy or radiology: what a view may change",
    )
    add("--workers", type=int, metavar="N", help="loader workers for each process")
    add("--val-interval", type=int, metavar="N", help="epochs, or iterations with --iters")
    add("--teacher", metavar="WEIGHTS", help="what `distill` learns from")
    add("--device", metavar="NAME", help="cpu, cuda or mps; default: a GPU if there is one")
    add("--seed", type=int, metavar="N")
    add("--amp", action=argparse.BooleanOptionalAction, help="mixed precision")
    add("--ema", action="store_true", help="validate and save a moving average of the weights")
    add("--profile", metavar="A:B", help="profile iterations A to B")
    add(
        "--logger",
        action="append",
        default=[],
        choices=("tensorboard", "wandb", "mlflow"),
        help="also log there; may be repeated",
    )
    add(
        "--resume",
        "--resume_from",
        "--resume-from",
        nargs="?",
        const=True,
        default=False,
        metavar="PATH",
        help="continue from PATH, or from the run folder's last checkpoint",
    )
    cfg_options.add_argument(parser, "set config keys, such as model.temperature=0.2")
    add(
        "--launcher",
        choices=("none", "pytorch", "slurm"),
        help="only `slurm` must be said: torchrun is recognised",
    )


def _hooks(options: argparse.Namespace) -> list[dict[str, Any]]:
    hooks: list[dict[str, Any]] = [{"type": "EMAHook"}] if options.ema else []
    if options.profile:
        start, _, stop = options.profile.partition(":")
        if not (start.isdigit() and stop.isdigit()):
            raise SelfsupError(f"--profile takes a range such as 10:15, not '{options.profile}'.")
        hooks.append({"type": "ProfilerHook", "start": int(start), "stop": int(stop)})
    return hooks


def resume_command(arguments: list[str], work_dir: str) -> str:
    """The command that started the run, pointed at its folder's last checkpoint."""
    replaced = ("--resume", "--resume_from", "--resume-from", "--work-dir", "--work_dir")
    kept: list[str] = []
    for before, word in zip(["", *arguments], arguments):
        is_value = before in replaced and not word.startswith("--")
        if not is_value and word.partition("=")[0] not in (*replaced, "--launcher"):
            kept += [word] * (before != "--launcher")
    start = os.environ.get("SELFSUP_COMMAND")  # a launch script's own words, through CONFIG
    words = shlex.join([*kept[bool(start) :], "--work-dir", work_dir, "--resume"])
    if not start and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        start = (
            f"torchrun --nproc_per_node {os.environ.get('LOCAL_WORLD_SIZE', 'N')} -m selfsup train"
        )
    return f"{start or 'selfsup train'} {words}"


def command_start(options: argparse.Namespace) -> float:
    """When the command began, with torchrun's own start-up.

    A process's age cannot tell: a shell hands its own process to the last command of a line.
    """
    import psutil

    launched = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
    launcher = psutil.Process().parent() if launched else None
    return options.began - (min(sum(launcher.cpu_times()[:2]), 10) if launcher else 0)


def run(options: argparse.Namespace) -> int:
    startup.load("selfsup.api.train", "selfsup.data.views.kernel")
    from selfsup.api.train import train
    from selfsup.engine.signals import Interrupted
    from selfsup.ops.ranks import adopt_slurm_environment

    if options.launcher == "slurm":
        adopt_slurm_environment()
    plain = ["data", "val_data", "work_dir", "weights", "backbone", "image_size", "batch_size"]
    plain += ["epochs", "iters", "workers", "val_interval", "teacher", "device", "seed", "amp"]
    plain += ["minutes", "views"]
    follower = os.environ.get("LOCAL_RANK", "0") != "0"
    try:
        train(
            options.config,
            **{name: getattr(options, name) for name in plain},
            resume=options.resume,
            hooks=_hooks(options),
            loggers=options.logger,
            cfg_options=cfg_options.read(options),
            began=command_start(options),
        )
    except Interrupted as stop:
        if not follower:
            command = resume_command(options.arguments, str(stop.work_dir))
            print(f"{stop} Continue with:\n  {command}", flush=True)
        else:
            time.sleep(1)
        return 128 + stop.number
    except SelfsupError:
        if follower:
            # Usually all processes have the same complaint. Let the first make it, and the
            # launcher then ends the others before they repeat it.
            time.sleep(5)
        raise
    return 0
