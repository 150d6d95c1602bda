"""selfsup score"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options, detection_options

EXAMPLE = "selfsup score annotations/instances_val.json out/predictions.json --json scores.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("truth", metavar="GROUND_TRUTH", help="a COCO, VOC or YOLO set")
    parser.add_argument("predictions", metavar="PREDICTIONS.json", help="COCO results")
    detection_options.add_scoring(parser)
    cfg_options.add_argument(parser, "how to read the data, such as data.encoding=cp1252")


def run(options: argparse.Namespace) -> None:
    from selfsup.api.evaluate import score

    detection_options.check_outputs(options, options.truth, options.predictions)
    scores = score(
        options.truth,
        options.predictions,
        split=options.split,
        metrics=options.metric,
        max_detections=options.max_detections,
        cfg_options=cfg_options.read(options),
    )
    detection_options.show(scores, options)
