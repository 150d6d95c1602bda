"""One HTML page about one run or several."""

from typing import Any

from selfsup.cli.options import DATA, DEVICE, OUT, Option

EXAMPLE = "selfsup report work_dirs/simclr work_dirs/byol --out compare.html"
OPTIONS = [
    Option("runs", "a run folder; several are overlaid", nargs="+", metavar="RUN"),
    OUT.but("default: RUN/report.html, or ./report.html for several runs", required=False),
    DATA.but("where the runs' images are now, if they have moved"),
    Option("--images", "how many to draw, or 0 (default: what takes a few seconds)", type=int),
    DEVICE,
]


def run(**options: Any) -> None:
    from selfsup.api.report import report

    print(f"Wrote {report(**options)}")
