"""selfsup transfer"""

from __future__ import annotations

import argparse
import statistics

from selfsup.cli import cfg_options
from selfsup.cli.table import print_table

EXAMPLE = "selfsup transfer work_dirs/simclr timm:resnet18.a1_in1k --data cells/ --fractions 0.1 1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "weights",
        nargs="+",
        metavar="WEIGHTS",
        help="backbones or runs; each is compared with its start",
    )
    add("--data", required=True, metavar="PATH", help="labelled images that suit --config")
    add("--val-data", metavar="PATH", help="another set to score on, unless --split is given")
    add("--config", default="fcos", help="the recipe: fcos (default), segment, finetune...")
    add("--work-dir", default="work_dirs/transfer", metavar="DIR", help="the same one resumes")
    add("--seeds", type=int, default=3, metavar="N", help="runs of each start (default 3)")
    add("--fractions", type=float, nargs="+", default=[1.0], metavar="X", help="of the labels")
    add("--split", metavar="NAME", help="to score on; default: val, else test")
    add("--metric", metavar="KEY", help="to compare by; default: bbox_mAP, mIoU or top1")
    add("--image-size", type=int, metavar="N", help="longer side")
    add("--batch-size", type=int, metavar="N")
    add("--epochs", type=int, metavar="N", help="default: the recipe's, and at least 300 steps")
    add("--iters", type=int, metavar="N", help="gives every label fraction as many steps")
    add("--workers", type=int, metavar="N")
    add("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps")
    add("--amp", action="store_const", const=True, help="mixed precision")
    cfg_options.add_argument(parser, "change the recipe")
    add("--resume", action="store_true", help="accepted for symmetry: it always resumes")


def run(options: argparse.Namespace) -> None:
    from selfsup.api.transfer import transfer

    names = "config work_dir seeds fractions split metric image_size batch_size epochs iters"
    given = {
        name: getattr(options, name)
        for name in [*names.split(), "val_data", "workers", "device", "amp"]
    }
    result = transfer(options.weights, options.data, cfg_options=cfg_options.read(options), **given)
    digits = 3 if result.full == 1 else 1

    def cell(value: float | None, spread: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{value:{sign}.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}")

    table = [
        ["start", "labels", result.metric, "AP50", "against random", "", "against its start", ""]
    ]
    for row in result.rows:
        at_50 = [run["bbox_mAP_50"] for run in row.runs if "bbox_mAP_50" in run]
        cells = [row.name, f"{100 * row.fraction:g}%", cell(row.mean, row.std)]
        cells.append(cell(statistics.fmean(at_50) if at_50 else None, None))
        cells += [cell(row.difference, row.margin, "+"), row.verdict or ""]
        cells += [cell(row.start_difference, row.start_margin, "+"), row.start_verdict or ""]
        table.append(cells)
    table = [list(line) for line in zip(*(column for column in zip(*table) if any(column[1:])))]
    print(f"\nLast weights, on the {result.split} split:\n")
    print_table(table)
    if options.seeds > 1:
        print(
            f"\nScores: mean ± standard deviation of {options.seeds} seeds. "
            "Differences: ± their 95% interval, over seeds and scored images."
        )
    print(f"Wrote {result.work_dir / 'transfer.json'} and {result.work_dir / 'transfer.png'}")
