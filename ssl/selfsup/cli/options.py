"""How a command declares its options, and the options that several commands have.

An option has no default here. One that is not typed is not passed on, so the default of the
command's function in `selfsup.api` applies.
"""

from __future__ import annotations

import argparse
from typing import Any

from selfsup.cli.cfg_options import ReadPairs


class Option:
    """A positional argument, or a flag and its aliases. `settings` are argparse's."""

    def __init__(self, names: str, help: str, **settings: Any) -> None:
        self.names, self.help, self.settings = names, help, settings
        if settings.get("type") in (int, float):
            settings.setdefault("metavar", "N" if settings["type"] is int else "X")
        elif not names.startswith("-"):
            settings.setdefault("metavar", names.upper())

    def but(self, help: str | None = None, **settings: Any) -> Option:
        """This option with another help text or other settings."""
        return Option(self.names, help or self.help, **self.settings | settings)

    def add_to(self, parser: Any) -> None:
        parser.add_argument(*self.names.split(), help=self.help, **self.settings)


class Group:
    """Options under a heading of the help."""

    def __init__(self, title: str, *options: Option | Either) -> None:
        self.title, self.options = title, options

    def add_to(self, parser: Any) -> None:
        group = parser.add_argument_group(self.title)
        for option in self.options:
            option.add_to(group)


class Either:
    """Options that exclude each other."""

    def __init__(self, *options: Option) -> None:
        self.options = options

    def add_to(self, parser: Any) -> None:
        group = parser.add_mutually_exclusive_group()
        for option in self.options:
            option.add_to(group)


def _size_or_shape(text: str) -> int | tuple[int, int]:
    """`320` as a number and `256x320` as (height, width)."""
    parts = text.lower().split("x")
    if len(parts) > 2 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected a size such as 320 or 256x320, not '{text}'")
    return int(parts[0]) if len(parts) == 1 else (int(parts[0]), int(parts[1]))


WEIGHTS = Option("weights", "a run folder, a weights file, timm:NAME, hf:NAME or random:BACKBONE")
TRAINED_MODEL = WEIGHTS.but("a run folder, a checkpoint or an ONNX file")
SOURCE = Option("path", "anything that --data takes")
IMAGES = Option("images", "an image, a folder, a list file or a named set")
DATA = Option("--data", "a folder, a list file or a named set such as cifar10", metavar="PATH")
VAL_DATA = Option("--val-data", "a labelled set to validate on instead", metavar="PATH")
SPLIT = Option("--split", "the split to score on (default: val, else test)", metavar="NAME")
SKIP_UNREADABLE = Option("--skip-unreadable", "leave unreadable images out", action="store_true")
MAX_PIXELS = Option("--max-pixels", "the largest image to decode", type=int)
CFG_OPTIONS = Option(
    "--cfg-options",
    "how to read the data, such as data.channels=[2,1,0] or data.encoding=cp1252",
    nargs="+",
    action=ReadPairs,
    metavar="KEY=VALUE",
)

RECALL = Option(
    "--recall",
    "set a classifier's threshold to find this share of a class; may be repeated",
    nargs=1,
    action=ReadPairs,
    metavar="CLASS=0.9",
)

WORK_DIR = Option("--work-dir --work_dir", "the folder for the results", metavar="DIR")
OUT = Option("--out", "the file to write", metavar="FILE", required=True)
JSON = Option("--json", "also write the results to this file", metavar="FILE")

BACKBONE = Option("--backbone", "one from `selfsup list`, or timm:NAME", metavar="NAME")
TEACHER = Option("--teacher", "what `distill` learns from", metavar="WEIGHTS")
EPOCHS = Option("--epochs", "the length of the run", type=int)
ITERS = Option("--iters", "the length in iterations instead", type=int)
MINUTES = Option("--minutes", "a time limit for the whole command", type=float, metavar="M")
SEED = Option("--seed", "the random seed", type=int)
AMP = Option("--amp", "mixed precision", action=argparse.BooleanOptionalAction)

IMAGE_SIZE = Option("--image-size", "default: that of a run, else that of the images", type=int)
TRAINING_SIZE = IMAGE_SIZE.but("default: that of a run in --weights, else the images' up to 224")
IMAGE_SHAPE = IMAGE_SIZE.but(type=_size_or_shape, metavar="N|HxW")
BATCH_SIZE = Option("--batch-size", "images in one forward pass", type=int)
WORKERS = Option("--workers", "data loader workers for each process", type=int)
DEVICE = Option("--device", "cpu, cuda, cuda:N or mps (default: a GPU, if any)", metavar="NAME")
MAX_DETECTIONS = Option("--max-detections", "the most boxes in an image (default: 100)", type=int)
INFERENCE = (IMAGE_SIZE, BATCH_SIZE, DEVICE)
