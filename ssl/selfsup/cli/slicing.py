"""The options with which `evaluate` and `predict` cut large images into slices."""

from __future__ import annotations

from typing import Any

from selfsup.cli.options import Group, Option
from selfsup.errors import SelfsupError

# By the field of `Slicing` that each sets.
_OPTIONS = {
    "size": Option("--slice-size", "the side of a slice, in the image's pixels", type=int),
    "overlap": Option("--slice-overlap", "share of a slice (default: 0.2)", type=float),
    "merge": Option("--merge", "how slices are merged (default: nms)", choices=("nms", "concat")),
    "metric": Option("--merge-metric", "default: ios, on the smaller box", choices=("ios", "iou")),
    "threshold": Option("--merge-threshold", "overlap of duplicates (default: 0.5)", type=float),
    "full_image": Option("--full-image", "add a pass over the whole image", action="store_true"),
}
SLICING = Group(
    "large images in slices, for boxes and masks",
    *(option.but(dest=f"slicing.{field}") for field, option in _OPTIONS.items()),
)


def with_slicing(options: dict[str, Any]) -> dict[str, Any]:
    """`options` with those for slices gathered into one, `slicing`."""
    given = {key: options[f"slicing.{key}"] for key in _OPTIONS if f"slicing.{key}" in options}
    if not given:
        return options
    if "size" not in given:
        raise SelfsupError(f"{_OPTIONS[next(iter(given))].names} needs --slice-size.")
    from selfsup.tasks.detection.slicing import Slicing

    if "batch_size" in options:
        given["batch_size"] = options["batch_size"]
    others = {key: value for key, value in options.items() if not key.startswith("slicing.")}
    return others | {"slicing": Slicing(**given)}
