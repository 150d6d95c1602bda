"""selfsup embed"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options, encoder_options

EXAMPLE = "selfsup embed work_dirs/simclr photos/ --out features.npz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help=encoder_options.WEIGHTS)
    add("images", metavar="IMAGES", help="an image, a folder, a list file or a named set")
    add("--out", required=True, metavar="FILE.npz", help="gets the arrays `features` and `paths`")
    add("--skip-unreadable", action="store_true", help="leave unreadable images out")
    cfg_options.add_argument(parser, "how to read the images, such as data.channels=[2,1,0]")
    encoder_options.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from selfsup.api.embed import embed

    features, _ = embed(
        options.weights,
        options.images,
        options.out,
        skip_unreadable=options.skip_unreadable,
        cfg_options=cfg_options.read(options),
        **encoder_options.read(options),
    )
    print(f"Wrote {len(features):,} x {features.shape[1]} features to {options.out}")
