"""Compare backbones by fine-tuning the same detector or segmenter on each."""

import statistics
from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option
from selfsup.cli.table import print_table, wrapped

EXAMPLE = "selfsup transfer work_dirs/simclr timm:resnet18.a1_in1k --data cells/ --fractions 0.1 1"
OPTIONS = [
    shared.WEIGHTS.but("backbones or runs; each is compared with its start", nargs="+"),
    shared.DATA.but("labelled images that suit --config", required=True),
    shared.VAL_DATA.but("another set to score on, unless --split is given"),
    Option("--config", "the recipe, such as segment or finetune (default: fcos)"),
    shared.WORK_DIR.but("using it again resumes (default: work_dirs/transfer)"),
    Option("--seeds", "runs of each start (default: 3)", type=int),
    Option("--fractions", "shares of the labels to train on", type=float, nargs="+"),
    shared.SPLIT,
    Option("--metric", "the score to compare by (default: bbox_mAP, mIoU or top1)", metavar="KEY"),
    shared.IMAGE_SIZE.but("the longer side"),
    shared.BATCH_SIZE,
    shared.EPOCHS.but("default: the recipe's, and at least 300 steps"),
    shared.ITERS.but("the same number of steps for every label fraction"),
    shared.WORKERS,
    shared.DEVICE,
    shared.AMP,
    shared.CFG_OPTIONS.but("change the recipe"),
]


def run(**options: Any) -> None:
    from selfsup.api.transfer import transfer
    from selfsup.evaluation.names import with_key

    result = transfer(**options)
    digits = 3 if result.full == 1 else 1

    def cell(value: float | None, spread: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{value:{sign}.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}")

    scores = with_key(result.metric), with_key("bbox_mAP_50")
    table = [["start", "labels", *scores, "against random", "", "against its start", ""]]
    for row in result.rows:
        at_50 = [run["bbox_mAP_50"] for run in row.runs if "bbox_mAP_50" in run]
        cells = [row.name, f"{100 * row.fraction:g}%", cell(row.mean, row.std)]
        cells.append(cell(statistics.fmean(at_50) if at_50 else None, None))
        cells += [cell(row.difference, row.margin, "+"), row.verdict or ""]
        cells += [cell(row.start_difference, row.start_margin, "+"), row.start_verdict or ""]
        table.append(cells)
    filled_columns = [column for column in zip(*table) if any(column[1:])]
    head, *rows = zip(*filled_columns)
    print(f"\nLast weights, on the {result.split} split:\n")
    print_table([*wrapped(head), *rows])
    if (seeds := len(result.rows[0].runs)) > 1:
        print(
            f"\nScores: mean ± standard deviation of {seeds} seeds. "
            "Differences: ± their 95% interval, over seeds and scored images."
        )
    print(f"Wrote {result.work_dir / 'transfer.json'} and {result.work_dir / 'transfer.png'}")
