"""selfsup pack"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options

EXAMPLE = "selfsup pack photos/ photos.pack --size 256"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="anything that --data takes")
    parser.add_argument("out", metavar="OUT", help="the folder to create")
    parser.add_argument(
        "--size",
        type=int,
        default=256,
        metavar="N",
        help="shrink shorter sides to N pixels; 0 keeps them (default: 256)",
    )
    parser.add_argument(
        "--jpeg",
        type=int,
        nargs="?",
        const=90,
        metavar="QUALITY",
        help="store JPEGs (quality 90 unless given): smaller than raw pixels, but lossy and slower",
    )
    parser.add_argument(
        "--shard-mb", type=float, default=2048, metavar="N", help="size of a shard (default: 2048)"
    )
    parser.add_argument(
        "--skip-unreadable",
        action="store_true",
        help="also leave out unreadable validation images, which changes scores",
    )
    parser.add_argument("--max-pixels", type=int, metavar="N", help="largest image to decode")
    cfg_options.add_argument(parser, "how to read the images, such as data.tile=256")


def run(options: argparse.Namespace) -> None:
    import shlex

    from selfsup.api.data_options import data_keys
    from selfsup.api.pack import pack

    settings = data_keys(cfg_options.read(options))
    if options.skip_unreadable:
        settings["skip_unreadable_val"] = True
    if options.max_pixels:
        settings["max_pixels"] = options.max_pixels
    out = pack(
        options.path,
        options.out,
        size=options.size,
        jpeg=options.jpeg,
        shard_mb=options.shard_mb,
        **settings,
    )
    print(f"Next: selfsup train simclr --data {shlex.quote(str(out))}")
