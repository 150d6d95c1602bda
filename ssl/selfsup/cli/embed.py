"""Write the features of images to an .npz file."""

from typing import Any

from selfsup.cli import options as shared

EXAMPLE = "selfsup embed work_dirs/simclr photos/ --out features.npz"
OPTIONS = [
    shared.WEIGHTS,
    shared.IMAGES,
    shared.OUT.but("gets the arrays `features` and `paths`", metavar="FILE.npz"),
    shared.SKIP_UNREADABLE,
    shared.CFG_OPTIONS,
    *shared.INFERENCE,
    shared.WORKERS,
]


def run(**options: Any) -> None:
    from selfsup.api.embed import embed

    features, _ = embed(**options)
    print(f"Wrote {len(features):,} x {features.shape[1]} features to {options['out']}")
