"""selfsup predict"""

from __future__ import annotations

import argparse

from selfsup.cli import cfg_options, detection_options

EXAMPLE = "selfsup predict work_dirs/fcos slides/ --out found/ --slice-size 640"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help="a run folder, checkpoint or ONNX file")
    add("images", metavar="IMAGES", help="an image, a folder, a list file or a labelled set")
    add("--out", required=True, metavar="DIR", help="for the results and any pictures")
    add("--split", metavar="NAME", help="only this split of a labelled set")
    add(
        "--threshold",
        type=float,
        metavar="X",
        help="the lowest score of a label that is given or a box that is drawn (default 0.5, "
        "or 0 with one label an image); the file keeps every detection",
    )
    add("--top-k", type=int, metavar="N", help="a classifier's labels for each image")
    add(
        "--multi-label",
        action="store_const",
        const=True,
        help="for a classifier that does not record it: an image may have several labels",
    )
    add("--max-detections", type=int, metavar="N", help="in each image or slice (default 100)")
    add("--no-pictures", action="store_true", help="only write the results")
    detection_options.add_inference(parser)
    cfg_options.add_argument(parser, "how to read the data, such as data.channels=[2,1,0]")


def run(options: argparse.Namespace) -> None:
    slicing = detection_options.read_slicing(options)
    from selfsup.api.predict import predict

    result = predict(
        options.weights,
        options.images,
        options.out,
        split=options.split,
        threshold=options.threshold,
        top_k=options.top_k,
        multi_label=options.multi_label,
        pictures=False if options.no_pictures else None,
        slicing=slicing,
        image_size=options.image_size,
        max_detections=options.max_detections,
        batch_size=options.batch_size,
        device=options.device,
        cfg_options=cfg_options.read(options),
    )
    skipped = f" Unreadable and skipped: {result.skipped:,}." if result.skipped else ""
    print(result.summary + skipped)
    print(f"Wrote {result.path}")
