"""selfsup evaluate"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options, detection_options
from selfsup.errors import SelfsupError

EXAMPLE = "selfsup evaluate work_dirs/fcos --data cells/ --split test --plots plots/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help="run folder, checkpoint or ONNX file")
    add("--data", required=True, metavar="PATH", help="images with labels, boxes or masks")
    detection_options.add_scoring(parser)
    add("--save-predictions", metavar="FILE", help="write the detections as COCO results")
    add("--no-score", action="store_true", help="only save them, as for a set without labels")
    add("--skip-unreadable", action="store_true", help="leave unreadable images out of the score")
    detection_options.add_inference(parser)
    cfg_options.add_argument(parser, "how to read the data, such as data.channels=[2,1,0]")


def run(options: argparse.Namespace) -> None:
    if options.no_score and not options.save_predictions:
        raise SelfsupError("--no-score needs --save-predictions FILE.")
    detection_options.check_outputs(options, options.data)
    slicing = detection_options.read_slicing(options)
    from selfsup.api.evaluate import evaluate

    scores = evaluate(
        options.weights,
        options.data,
        split=options.split,
        metrics=[] if options.no_score else options.metric,
        save_predictions=options.save_predictions,
        slicing=slicing,
        image_size=options.image_size,
        max_detections=options.max_detections,
        batch_size=options.batch_size,
        skip_unreadable=options.skip_unreadable,
        device=options.device,
        cfg_options=cfg_options.read(options),
    )
    if not options.no_score:
        detection_options.show(scores, options)
    if options.save_predictions:
        print(f"Wrote the predictions for {scores.about} to {options.save_predictions}")
