"""selfsup select"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options, encoder_options

EXAMPLE = "selfsup select work_dirs/simclr photos/ --count 100 --out picks.txt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help=f"{encoder_options.WEIGHTS}; or an .npz file of embed")
    add(
        "images", metavar="IMAGES", nargs="?", help="a folder, a list file or an .npz file of embed"
    )
    add("--count", required=True, type=int, metavar="N", help="how many images to pick")
    add("--labelled", metavar="PATH", help="what is labelled already, to go on from there")
    add("--out", required=True, metavar="FILE.txt", help="FILE.csv and FILE.jpg go beside it")
    cfg_options.add_argument(parser, "how to read the images, such as data.channels=[2,1,0]")
    encoder_options.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from selfsup.api.select import select

    select(
        options.weights,
        options.images,
        options.count,
        labelled=options.labelled,
        out=options.out,
        cfg_options=cfg_options.read(options),
        **encoder_options.read(options),
    )
