"""The options and the output that `evaluate`, `score` and `predict` share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from selfsup.cli.table import print_table
from selfsup.errors import SelfsupError

if TYPE_CHECKING:
    from selfsup.tasks.detection.slicing import Slicing
    from selfsup.tasks.results import Scores

_SLICING = {
    "slice_overlap": "overlap",
    "merge": "merge",
    "merge_metric": "metric",
    "merge_threshold": "threshold",
    "full_image": "full_image",
    "batch_size": "batch_size",
}


def add_inference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image-size", type=int, metavar="N", help="default: as trained")
    parser.add_argument("--batch-size", type=int, metavar="N", help="images or slices in one pass")
    parser.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps")
    add = parser.add_argument_group("large images in slices, for boxes and masks").add_argument
    add("--slice-size", type=int, metavar="N", help="side of a slice in the image's pixels")
    add("--slice-overlap", type=float, metavar="SHARE", help="between neighbours (default 0.2)")
    add("--merge", choices=["nms", "concat"], help="how slices are merged (default nms)")
    add("--merge-metric", choices=["ios", "iou"], help="ios (default): overlap of the smaller box")
    add("--merge-threshold", type=float, metavar="X", help="overlap of duplicates (default 0.5)")
    add("--full-image", action="store_const", const=True, help="add a pass over the whole image")


def read_slicing(options: argparse.Namespace) -> Slicing | None:
    given = {flag: value for flag in _SLICING if (value := getattr(options, flag)) is not None}
    if options.slice_size is None:
        for flag in given.keys() - {"batch_size"}:
            raise SelfsupError(f"--{flag.replace('_', '-')} needs --slice-size.")
        return None
    from selfsup.tasks.detection.slicing import Slicing

    return Slicing(options.slice_size, **{_SLICING[flag]: value for flag, value in given.items()})


def add_scoring(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--split", metavar="NAME", help="default: val, else test")
    add("--json", metavar="FILE", help="write the scores here")
    add("--plots", metavar="DIR", help="write the pictures that explain the scores here")
    add(
        "--metric",
        action="append",
        metavar="NAME",
        help="coco, voc or one that you registered; may be repeated (default: coco, and voc too "
        "for a VOC set)",
    )
    add(
        "--max-detections",
        type=int,
        metavar="N",
        help="in each image, that a detector keeps and COCO mAP counts (default 100)",
    )


def check_outputs(options: argparse.Namespace, *inputs: str) -> None:
    from selfsup.api.outputs import check_json_output
    from selfsup.storage.atomic import check_writable

    if options.json:
        check_json_output(options.json, *inputs)
    if options.plots:
        check_writable(f"{options.plots}/precision_recall.png")


def show(scores: Scores, options: argparse.Namespace) -> None:
    from selfsup.storage.atomic import write_json

    if options.json:
        write_json(options.json, dict(scores))
    print(f"Scores on {scores.about}")
    for table in scores.tables():
        print()
        print_table(table)
    if options.plots:
        paths = scores.plot(options.plots)
        print(f"\nWrote {', '.join(map(str, paths))}" if paths else "\nThese scores have no plots.")
