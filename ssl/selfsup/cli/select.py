"""Which images to label, best first."""

from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option

EXAMPLE = "selfsup select work_dirs/simclr photos/ --count 100 --out picks.txt"
OPTIONS = [
    shared.WEIGHTS.but(f"{shared.WEIGHTS.help}; or an .npz file from `embed`"),
    shared.IMAGES.but("a folder, a list file or an .npz file from `embed`", nargs="?"),
    Option("--count", "how many images to pick", type=int, required=True),
    Option("--labelled", "what is labelled already, to go on from there", metavar="PATH"),
    shared.OUT.but(
        "the list of paths; FILE.jpg and, for classes, FILE.csv go beside it", metavar="FILE.txt"
    ),
    shared.CFG_OPTIONS,
    *shared.INFERENCE,
    shared.WORKERS,
]


def run(**options: Any) -> None:
    from selfsup.api.select import select

    select(**options)
