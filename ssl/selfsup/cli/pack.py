"""Resize images into memory-mapped shards."""

import shlex
from typing import Any

from selfsup.cli.options import CFG_OPTIONS, MAX_PIXELS, SKIP_UNREADABLE, SOURCE, Option

EXAMPLE = "selfsup pack photos/ photos.pack --size 256"
OPTIONS = [
    SOURCE,
    Option("out", "the folder to create"),
    Option("--size", "shrink shorter sides to N pixels; 0 keeps them (default: 256)", type=int),
    Option(
        "--jpeg",
        "store JPEGs (quality 90 unless given): smaller than raw pixels, but lossy and slower",
        type=int,
        nargs="?",
        const=90,
        metavar="QUALITY",
    ),
    Option("--shard-mb", "the size of a shard (default: 2048)", type=float),
    SKIP_UNREADABLE.but(
        "also leave out unreadable validation images, which changes scores",
        dest="skip_unreadable_val",
    ),
    MAX_PIXELS,
    CFG_OPTIONS,
]


def run(**options: Any) -> None:
    from selfsup.api.pack import pack

    print(f"Next: selfsup train simclr --data {shlex.quote(str(pack(**options)))}")
