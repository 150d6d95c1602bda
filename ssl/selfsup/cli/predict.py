"""Write a trained model's labels, boxes or masks for images."""

from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option
from selfsup.cli.slicing import SLICING, with_slicing

EXAMPLE = "selfsup predict work_dirs/fcos slides/ --out found/ --slice-size 640"
OPTIONS = [
    shared.TRAINED_MODEL,
    shared.IMAGES,
    shared.OUT.but("the folder for the results and any pictures", metavar="DIR"),
    shared.SPLIT.but("only this split of a labelled set"),
    Option(
        "--threshold",
        "the lowest score of a label that is given, or a box that is drawn or pre-labelled "
        "(default: 0.5, or 0 with one label an image); predictions.json keeps every detection",
        type=float,
    ),
    Option(
        "--format",
        "write the images with a detector's or segmenter's pre-labels, as a set to correct",
        choices=("coco", "voc", "yolo"),
    ),
    shared.RECALL,
    Option("--top-k", "how many labels a classifier gives each image", type=int),
    Option(
        "--multi-label",
        "an image may have several labels; for a classifier that does not record it",
        action="store_true",
    ),
    shared.MAX_DETECTIONS.but("the most boxes in an image or a slice (default: 100)"),
    Option("--no-pictures", "only write the results", dest="pictures", action="store_false"),
    shared.CFG_OPTIONS,
    *shared.INFERENCE,
    SLICING,
]


def run(**options: Any) -> None:
    options = with_slicing(options)
    from selfsup.api.predict import predict

    result = predict(**options)
    skipped = f" Unreadable and skipped: {result.skipped:,}." if result.skipped else ""
    print(f"{result.summary}{skipped}\nWrote {result.path}")
