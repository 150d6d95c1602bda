"""Score a classifier, a detector or a segmenter on a data set."""

from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option
from selfsup.cli.score import SCORING, show
from selfsup.cli.slicing import SLICING, with_slicing
from selfsup.errors import SelfsupError

EXAMPLE = "selfsup evaluate work_dirs/fcos --data cells/ --split test --plots plots/"
OPTIONS = [
    shared.TRAINED_MODEL,
    shared.DATA.but("images with labels, boxes or masks", required=True),
    *SCORING,
    Option("--save-predictions", "write the detections as COCO results", metavar="FILE"),
    Option("--no-score", "only save them, as for a set without labels", action="store_true"),
    shared.RECALL,
    shared.SKIP_UNREADABLE,
    *shared.INFERENCE,
    SLICING,
]


def run(
    json: str | None = None, plots: str | None = None, no_score: bool = False, **options: Any
) -> None:
    saved = options.get("save_predictions")
    if no_score and not saved:
        raise SelfsupError("--no-score needs --save-predictions FILE.")
    options = with_slicing(options) | ({"metrics": []} if no_score else {})
    from selfsup.api.evaluate import evaluate

    scores = evaluate(**options)
    if not no_score:
        show(scores, json, plots)
    if saved:
        print(f"Wrote the predictions for {scores.about} to {saved}")
