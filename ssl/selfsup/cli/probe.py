"""Nearest-neighbour, linear and other scores of a frozen backbone."""

import sys
from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option
from selfsup.cli.table import print_table, wrapped
from selfsup.storage.atomic import write_json

EXAMPLE = (
    "selfsup probe work_dirs/simclr --data flowers/\n"
    "  selfsup probe work_dirs/simclr timm:resnet18.a1_in1k --data flowers/\n"
    '  selfsup probe work_dirs/simclr --data flowers/ --evaluators "KNN(k=[20,200])" FewShot'
)
_NOT_SCORES = {
    *("weights", "metric", "rank", "difference", "verdict"),
    *("image_size", "parameters", "size_mb", "images_per_second"),
}


OPTIONS = [
    shared.WEIGHTS.but(f"{shared.WEIGHTS.help}; several are ranked", nargs="+"),
    shared.DATA.but("images, with or without labels", required=True),
    shared.JSON,
    Option("--save", "keep the linear head, for predict, evaluate and export", metavar="FILE.pth"),
    shared.RECALL,
    Option(
        "--evaluators --evaluator",
        "from `selfsup list`, as NAME or NAME(KEY=VALUE, ...) "
        "(default: KNN LinearProbe RankMe Spread)",
        nargs="+",
        action="extend",
        metavar="NAME",
    ),
    shared.CFG_OPTIONS.but("data settings, such as data.holdout=0.2"),
    *shared.INFERENCE,
    shared.WORKERS,
]


def run(weights: list[str], json: str | None = None, **options: Any) -> int:
    from selfsup.api.probe import probe

    several = len(weights) > 1
    scores: Any = probe(weights if several else weights[0], **options)
    if several:
        _show_ranking([row for row in scores if "error" not in row])
    else:
        _show(scores)
    failed = [row for row in scores if "error" in row] if several else []
    for row in failed:
        print(f"error: {row['weights']}: {row['error']}", file=sys.stderr)
    if json:
        write_json(json, scores)
    return int(bool(failed))


def _show(scores: dict[str, float]) -> None:
    from selfsup.evaluation import names

    lines = {names.with_key(key): names.shown(scores, key) for key in names.printed_keys(scores)}
    width = max(map(len, lines), default=0)
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")


def _show_ranking(rows: list[dict[str, Any]]) -> None:
    from selfsup.evaluation import names

    if not rows:
        return
    rows = sorted(rows, key=lambda row: row.get("rank", len(rows) + 1))
    metric = rows[0].get("metric")
    scores = [key for key in names.main_keys(rows[0]) if key not in _NOT_SCORES]
    keys = sorted(scores, key=lambda key: (key != metric, names.importance(key)))
    # Prefer the scores that use all labels to the noisier ones from a few held-out images.
    if pooled := [key for key in keys if "_loo_" in key or "_cv_" in key]:
        keys = pooled
    ranks = ["from the best", ""] if metric else []
    table = wrapped(["", *map(names.with_key, keys[:3]), *ranks, "px", "MB", "images/s"])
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
        print(f"\nRanked by {names.in_words(metric)}.")
        print("Brackets hold 95% intervals. Differences are taken image by image.")
    else:
        print("\nNot ranked: only a score from labels can tell which weights are better.")
