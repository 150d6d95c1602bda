"""Pretrain on scikit-learn's digits in about a minute, then probe and export."""

from typing import Any

from selfsup.cli.options import EPOCHS, WORK_DIR

EXAMPLE = "selfsup demo --work-dir work_dirs/demo"
OPTIONS = [WORK_DIR.but("the run's folder (default: work_dirs/demo)"), EPOCHS]


def run(**options: Any) -> None:
    print("Pretraining a small conv net with SimCLR on handwritten digits, without their labels.")
    from selfsup.api.demo import demo

    print(demo(**options))
