"""selfsup probe"""

from __future__ import annotations

import argparse
import sys
from typing import Any

from selfsup.cli import cfg_options, encoder_options
from selfsup.cli.table import print_table
from selfsup.errors import SelfsupError

EXAMPLE = (
    "selfsup probe work_dirs/simclr --data flowers/\n"
    "  selfsup probe work_dirs/simclr timm:resnet18.a1_in1k --data flowers/\n"
    '  selfsup probe work_dirs/simclr --data flowers/ --evaluators "KNN(k=[20,200])" FewShot'
)
_NOT_SCORES = {
    *("weights", "metric", "rank", "difference", "verdict"),
    *("image_size", "parameters", "size_mb", "images_per_second"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", nargs="+", metavar="WEIGHTS", help=f"{encoder_options.WEIGHTS}; several: ranked")
    add("--data", required=True, metavar="PATH", help="images, with or without labels")
    add("--json", metavar="FILE", help="also write the scores there")
    add("--save", metavar="FILE.pth", help="keep the linear head, for predict, evaluate and export")
    add(
        "--evaluators",
        "--evaluator",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="from `selfsup list`, as NAME or NAME(KEY=VALUE, ...); "
        "default: KNN LinearProbe RankMe Spread",
    )
    cfg_options.add_argument(parser, "data settings, such as data.holdout=0.2")
    encoder_options.add_arguments(parser)


def parse_evaluator(text: str) -> dict[str, Any]:
    name, bracket, rest = text.partition("(")
    arguments = cfg_options.parse_value(f"dict({rest}") if bracket else {}
    if not isinstance(arguments, dict) or None in arguments:
        raise SelfsupError(f'Cannot read the evaluator {text!r}. Write it like "KNN(k=[20,200])".')
    return {**arguments, "type": name.strip()}


def run(options: argparse.Namespace) -> int:
    evaluators = options.evaluators and [parse_evaluator(text) for text in options.evaluators]
    from selfsup.api.outputs import check_json_output
    from selfsup.api.probe import probe
    from selfsup.storage.atomic import write_json

    if options.json:
        check_json_output(options.json, options.data)
    several = len(options.weights) > 1
    scores: Any = probe(
        options.weights if several else options.weights[0],
        options.data,
        evaluators=evaluators,
        save=options.save,
        cfg_options=cfg_options.read(options),
        **encoder_options.read(options),
    )
    if several:
        _show_ranking([row for row in scores if "error" not in row])
    else:
        _show(scores)
    failed = [row for row in scores if "error" in row] if several else []
    for row in failed:
        print(f"error: {row['weights']}: {row['error']}", file=sys.stderr)
    if options.json:
        write_json(options.json, scores)
    return int(bool(failed))


def _show(scores: dict[str, float]) -> None:
    from selfsup.evaluation.names import shown

    ends = {f"{key}_{end}" for key in scores for end in ("low", "high")}
    keys = [key for key in scores if key not in ends]
    width = max(map(len, keys), default=0)
    for key in keys:
        print(f"{key:<{width}}  {shown(scores, key)}")


def _show_ranking(rows: list[dict[str, Any]]) -> None:
    from selfsup.evaluation import names

    if not rows:
        return
    rows = sorted(rows, key=lambda row: row.get("rank", len(rows) + 1))
    metric = rows[0].get("metric")
    scores = [key for key in names.main_keys(rows[0]) if key not in _NOT_SCORES]
    keys = sorted(scores, key=lambda key: (key != metric, names.importance(key)))
    # Beside scores from all the labels, those from the few that were held out only distract.
    if pooled := [key for key in keys if "_loo_" in key or "_cv_" in key]:
        keys = pooled
    table = [["", *keys[:3], *(["from the best", ""] if metric else []), "px", "MB", "images/s"]]
    for row in rows:
        cells = [names.shown(row, key) if key in row else "-" for key in keys[:3]]
        if metric:
            gap = row.get("rank", 1) > 1
            cells += [names.shown(row, "difference") if gap else "", row.get("verdict", "")]
        speed = f"{row['images_per_second']:,.0f}" if "images_per_second" in row else "-"
        table.append(
            [row["weights"], *cells, str(row["image_size"]), f"{row['size_mb']:.3g}", speed]
        )
    print()
    print_table(table)
    if metric:
        print(f"\nRanked by {metric}. Brackets hold 95% intervals; differences are image by image.")
    else:
        print("\nNot ranked: only a score from labels can tell which weights are better.")
