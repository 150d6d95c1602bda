"""`selfsup export`"""

from __future__ import annotations

import argparse

from selfsup.cli import onnx_options
from selfsup.storage.file_kinds import FORMATS

EXAMPLE = "selfsup export work_dirs/simclr backbone.pth --format torchvision"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "weights",
        metavar="WEIGHTS",
        help="a run folder, a weights file, timm:NAME, hf:OWNER/NAME or random:BACKBONE",
    )
    parser.add_argument(
        "out",
        metavar="OUT",
        help="the file, or for transformers the folder, to write; OUT.json describes it",
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="default: native, which suits every backbone, or onnx when OUT ends in .onnx",
    )
    parser.add_argument(
        "--recipe",
        choices=("coco", "voc"),
        help="the config written for mmdet and detectron2: Mask R-CNN FPN on COCO (default), "
        "or Faster R-CNN C4 on VOC",
    )
    onnx_options.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from selfsup.api.export import export

    recipe = {"recipe": options.recipe} if options.recipe else {}
    export(options.weights, options.out, options.format, **recipe, **onnx_options.read(options))
