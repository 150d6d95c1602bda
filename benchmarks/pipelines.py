"""Does training learn as much from the fast pipeline as from torchvision's transforms?

Trains SimCLR with the small conv net for the same steps through each, and compares kNN accuracy.

    python benchmarks/pipelines.py --data DIR/cifar10
"""

from __future__ import annotations

import argparse
import json
import logging
import statistics
import sys
import tempfile
from pathlib import Path


def measure(options: argparse.Namespace, pipeline: str, seed: int) -> tuple[float, float, float]:
    """kNN accuracy before and after training, and the seconds that loading and training took."""
    from selfsup.api.train import train
    from selfsup.storage.run_folder import read_summary

    with tempfile.TemporaryDirectory(prefix="selfsup-pipelines-") as folder:
        run = train(
            "simclr",
            data=options.data,
            work_dir=folder,
            backbone="convnet",
            batch_size=options.batch_size,
            iters=options.iters,
            seed=seed,
            cfg_options={
                "data.watch_test": True,
                "train_dataloader.dataset.pipeline": pipeline,
                "custom_hooks": [dict(type="ValidateHook", interval=0, evaluators=["KNN"])],
                "report": False,
            },
        )
        seconds = read_summary(run.work_dir)["seconds"]
    scores = [line["val/knn_top1"] for line in run.history if "val/knn_top1" in line]
    return scores[0], scores[-1], seconds["data"] + seconds["training"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", required=True, help="a labelled data set")
    parser.add_argument("--iters", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    from selfsup.console import logger
    from selfsup.errors import SelfsupError

    for handler in logger.handlers:
        handler.setLevel(logging.ERROR)
    figures = {}
    print("| Pipeline | kNN untrained | kNN trained, mean | Each seed | Seconds a run |")
    print("|---|---|---|---|---|", flush=True)
    for pipeline in ("fast", "reference"):
        try:
            runs = [measure(options, pipeline, seed) for seed in range(options.seeds)]
        except SelfsupError as error:
            sys.exit(f"error: {error}")
        before, after, seconds = map(statistics.mean, zip(*runs))
        scores = [score for _, score, _ in runs]
        own = dict(untrained=before, knn_top1=after, min=min(scores), max=max(scores))
        figures |= {f"{pipeline}_{key}": value for key, value in own.items()}
        figures[f"{pipeline}_seconds"] = seconds
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(f"| {pipeline} | {before:.1f} | {after:.1f} | {each} | {seconds:.0f} |", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
