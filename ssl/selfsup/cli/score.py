"""Score saved detections against the ground truth."""

from pathlib import Path
from typing import Any

from selfsup.cli.options import CFG_OPTIONS, JSON, MAX_DETECTIONS, SPLIT, Option
from selfsup.cli.table import print_table
from selfsup.storage.atomic import write_json
from selfsup.storage.outputs import Output

_PLOTS = ("precision_recall_*.png", "confusion.csv", "mistakes.png")


def _plots_folder(folder: str) -> str:
    """Check the folder before the work, for the plots of every kind of score."""
    there = [path.name for pattern in _PLOTS for path in Path(folder).glob(pattern)]
    Output(folder, "plots").check([*there, "confusion.png"])
    return folder


EXAMPLE = "selfsup score annotations/instances_val.json out/predictions.json --json scores.json"
SCORING = [
    SPLIT,
    JSON,
    Option("--plots", "for pictures that explain the scores", type=_plots_folder, metavar="DIR"),
    Option(
        "--metric",
        "coco, voc or one that you registered; may be repeated (default: coco, and voc too for a "
        "VOC set)",
        dest="metrics",
        action="append",
        metavar="NAME",
    ),
    MAX_DETECTIONS,
    CFG_OPTIONS,
]
OPTIONS = [
    Option("ground_truth", "a COCO, VOC or YOLO set"),
    Option("predictions", "COCO results", metavar="PREDICTIONS.json"),
    *SCORING,
]


def run(json: str | None = None, plots: str | None = None, **options: Any) -> None:
    from selfsup.api.evaluate import score

    show(score(**options), json, plots)


def show(scores: Any, json: str | None, plots: str | None) -> None:
    if json:
        write_json(json, dict(scores))
    print(f"Scores on {scores.about}")
    for table in scores.tables():
        print()
        print_table(table)
    if plots:
        paths = scores.plot(plots)
        print(f"\nWrote {', '.join(map(str, paths))}" if paths else "\nThese scores have no plots.")
