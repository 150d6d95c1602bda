"""The best backbone, classifier, detector or segmenter that a time limit allows."""

from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option
from selfsup.cli.train import command_start

EXAMPLE = "selfsup auto --data pool/ --val-data labelled/ --minutes 15 --work-dir adapted/"
OPTIONS = [
    shared.DATA.but("the images to learn from", metavar="POOL", required=True),
    shared.VAL_DATA.but(
        "a few images with labels, boxes or masks", metavar="LABELLED", required=True
    ),
    shared.MINUTES.but(required=True),
    shared.WORK_DIR.but("afterwards, this folder serves as the winner's WEIGHTS", required=True),
    Option(
        "--task",
        "what to deliver (default: a detector for boxes, a segmenter for masks, else a backbone)",
        choices=("backbone", "classification", "detection", "segmentation"),
    ),
    Option("--weights", "the candidates to start from (default: public ones)", nargs="+"),
    shared.TEACHER.but(
        "a stronger model to learn from (default: DINOv2-small and, for boxes, DETR)"
    ),
    shared.BACKBONE.but("the architecture to deliver; without it, a teacher may win"),
    shared.TRAINING_SIZE,
    shared.WORKERS,
    shared.DEVICE,
    shared.SEED,
    Option("--resume", "continue the search in DIR", action="store_true"),
    shared.CFG_OPTIONS,
]


def run(began: float, **options: Any) -> int:
    from selfsup.api.auto import auto
    from selfsup.engine.signals import Interrupted

    try:
        auto(**options, began=command_start(began))
    except Interrupted as stop:
        print(f"{stop} Continue with the same command and --resume.", flush=True)
        return 128 + stop.number
    return 0
