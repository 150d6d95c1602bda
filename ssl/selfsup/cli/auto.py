"""selfsup auto"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options
from selfsup.cli.train import command_start

EXAMPLE = "selfsup auto --data pool/ --val-data labelled/ --minutes 15 --work-dir adapted/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="POOL", required=True, help="the images to learn from")
    add("--val-data", metavar="LABELLED", required=True, help="a few labelled ones, to judge by")
    add("--minutes", type=float, metavar="M", required=True, help="for the whole command")
    add("--work-dir", metavar="DIR", required=True, help="afterwards, the winner as WEIGHTS")
    add("--weights", nargs="+", default=(), help="candidate starts; default: public ones")
    add("--teacher", metavar="WEIGHTS", help="to distil from; default: DINOv2-small")
    add("--backbone", metavar="NAME", help="the architecture to deliver")
    add("--image-size", type=int, metavar="N", help="default: the images' own, up to 224")
    add("--workers", type=int, metavar="N", help="loader workers for each process")
    add("--device", metavar="NAME", help="cpu, cuda or mps; default: a GPU if there is one")
    add("--seed", type=int, default=0, metavar="N")
    add("--resume", action="store_true", help="continue the search in DIR")
    cfg_options.add_argument(parser, "how the images are read, such as data.channels=[0,1,2]")


def run(options: argparse.Namespace) -> int:
    from selfsup.api.auto import auto
    from selfsup.engine.signals import Interrupted

    names = ["data", "val_data", "minutes", "work_dir", "weights", "teacher", "backbone"]
    names += ["image_size", "workers", "device", "seed", "resume"]
    try:
        auto(
            **{name: getattr(options, name) for name in names},
            cfg_options=cfg_options.read(options),
            began=command_start(options),
        )
    except Interrupted as stop:
        print(f"{stop} Continue with the same command and --resume.", flush=True)
        return 128 + stop.number
    return 0
