"""Pretrain, or train a classifier, a detector or a segmenter."""

import argparse
import os
import shlex
import time
from typing import Any

from selfsup.cli import options as shared
from selfsup.cli import startup
from selfsup.cli.options import Option
from selfsup.errors import SelfsupError

EXAMPLE = "selfsup train simclr --data photos/ --epochs 100"
_NOT_REPEATED = [  # by the command that resumes a run
    shared.WORK_DIR.but("the run's folder (default: work_dirs/CONFIG)"),
    Option(
        "--resume --resume_from --resume-from",
        "continue from PATH, or from the run folder's last checkpoint",
        nargs="?",
        const=True,
        metavar="PATH",
    ),
    Option("--launcher", "needed only for slurm", choices=("none", "pytorch", "slurm")),
]
OPTIONS = [
    Option("config", "a config file, or a recipe from `selfsup list`"),
    shared.DATA,
    shared.VAL_DATA,
    Option("--pool", "images without boxes or masks, to learn from too", metavar="IMAGES"),
    Option("--weights --pretrained", "start the backbone from these"),
    shared.BACKBONE,
    shared.TRAINING_SIZE,
    shared.BATCH_SIZE.but("for each process"),
    shared.EPOCHS,
    shared.ITERS,
    shared.MINUTES,
    Option(
        "--views",
        "photo, overhead, microscopy, radiology or inspection",
        metavar="DOMAIN",
    ),
    shared.WORKERS,
    Option("--val-interval", "in epochs, or in iterations with --iters", type=int),
    shared.TEACHER.but("what labels the --pool, or what `distill` learns from"),
    shared.RECALL,
    shared.DEVICE,
    shared.SEED,
    shared.AMP,
    Option("--ema", "validate and save a moving average of the weights", action="store_true"),
    Option("--profile", "profile iterations A to B", metavar="A:B"),
    Option(
        "--logger",
        "also log there; may be repeated",
        dest="loggers",
        action="append",
        choices=("tensorboard", "wandb", "mlflow"),
    ),
    shared.CFG_OPTIONS.but("set config keys, such as model.temperature=0.2"),
    *_NOT_REPEATED,
]


def run(arguments: list[str], began: float, **options: Any) -> int:
    hooks = _hooks(options.pop("ema", False), options.pop("profile", None))
    startup.load("selfsup.api.train", "selfsup.data.views.kernel")
    from selfsup.api.train import train
    from selfsup.engine.signals import Interrupted
    from selfsup.ops.ranks import adopt_slurm_environment

    if options.pop("launcher", None) == "slurm":
        adopt_slurm_environment()
    # The launcher ends all processes when one exits, so the others wait for the first to print.
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        train(**options, hooks=hooks, began=command_start(began))
    except Interrupted as stop:
        if is_first:
            command = resume_command(arguments, str(stop.work_dir))
            print(f"{stop} Continue with:\n  {command}", flush=True)
        else:
            time.sleep(1)
        return 128 + stop.number
    except SelfsupError:
        if not is_first:
            time.sleep(5)
        raise
    return 0


def _hooks(ema: bool, profile: str | None) -> list[dict[str, Any]]:
    hooks: list[dict[str, Any]] = [{"type": "EMAHook"}] if ema else []
    if profile:
        start, _, stop = profile.partition(":")
        if not (start.isdigit() and stop.isdigit()):
            raise SelfsupError(f"--profile takes a range such as 10:15, not '{profile}'.")
        hooks.append({"type": "ProfilerHook", "start": int(start), "stop": int(stop)})
    return hooks


def resume_command(arguments: list[str], work_dir: str) -> str:
    """The command that started the run, pointed at its folder's last checkpoint."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in _NOT_REPEATED:
        option.add_to(parser)
    _, kept = parser.parse_known_args(arguments)
    words = [*kept, "--work-dir", work_dir, "--resume"]
    if script := os.environ.get("SELFSUP_COMMAND"):  # set by tools/*.sh, up to and with CONFIG
        return f"{script} {shlex.join(words[1:])}"
    command = f"selfsup train {shlex.join(words)}"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return f"torchrun --nproc_per_node {os.environ.get('LOCAL_WORLD_SIZE', 'N')} -m {command}"
    return command


def command_start(began: float) -> float:
    """`began`, moved back by the time that torchrun took to start.

    That is taken from torchrun's CPU time and not its age, since a shell may reuse its own, older
    process for the last command of a line.
    """
    import psutil

    launched = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
    launcher = psutil.Process().parent() if launched else None
    return began - (min(sum(launcher.cpu_times()[:2]), 10) if launcher else 0)
