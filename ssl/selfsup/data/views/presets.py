"""The presets of `--views`, which limit a recipe's augmentations to those that suit a domain."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from selfsup.data.views.view import View
from selfsup.errors import SelfsupError, suggest
from selfsup.registry import DATASETS, argument_names


@dataclasses.dataclass(frozen=True)
class Preset:
    """Replaces a recipe's flips and rotations. It can only weaken crops and colour changes.

    Attributes:
        any_way_up: Mirror both ways and turn by quarters.
        area: The least share of the image that a full-size view shows.
        jitter, gray_prob: The most that a view may have of each.
        distort: Whether blur and solarising may stay.
    """

    flip: float = 0.5
    any_way_up: bool = False
    rotate: float = 0.0
    area: float = 0.0
    jitter: tuple[float, float, float, float] = (1, 1, 1, 0.5)
    gray_prob: float = 0.0
    distort: bool = False

    def apply(self, given: Mapping[str, Any]) -> dict[str, Any]:
        view = View(**{key: value for key, value in given.items() if key != "type"})
        low, high = view.scale
        # Multi-crop's small views must still show less of the image than the large ones.
        least = self.area * min(1.0, view.size_ratio) ** 2
        return {
            **given,
            "flip": self.flip,
            "vertical_flip": 0.5 * self.any_way_up,
            "quarter_turns": 1.0 * self.any_way_up,
            "rotate": self.rotate,
            "scale": (min(max(low, least), high), high),
            "jitter": tuple(map(min, view.jitter, self.jitter)),
            "gray_prob": min(view.gray_prob, self.gray_prob),
            **({} if self.distort else {"blur_prob": 0, "solarize_prob": 0}),
        }


PRESETS = {
    "photo": Preset(gray_prob=1, distort=True),
    "overhead": Preset(any_way_up=True, area=0.3, jitter=(0.3, 0.3, 0.2, 0.03)),
    "microscopy": Preset(any_way_up=True, area=0.5, jitter=(0.3, 0.3, 0.1, 0.02)),
    "radiology": Preset(flip=0, rotate=10, area=0.5, jitter=(0.3, 0.3, 0, 0)),
    "inspection": Preset(any_way_up=True, area=0.7, jitter=(0.2, 0.2, 0, 0)),
    "gentle": Preset(area=0.25, jitter=(0.4, 0.4, 0.3, 0.05), gray_prob=0.1),
}


def with_preset(name: Any, dataset: Mapping[str, Any]) -> dict[str, Any]:
    """A data set's config under the preset `name`. Only `View` entries change."""
    if not isinstance(name, str) or name not in PRESETS:
        raise SelfsupError(f"Unknown --views '{name}'. {suggest(str(name), PRESETS)}")
    preset, views = PRESETS[name], dataset.get("views") or ()
    if {"flip", "turns"} <= (argument_names(DATASETS.lookup(dataset.get("type"))) or set()):
        limits = {"jitter": preset.jitter[0], "colour": preset.jitter[2]}
        weaker = {key: min(dataset[key], limits[key]) for key in limits.keys() & dataset.keys()}
        return {**dataset, **weaker, "flip": preset.flip, "turns": preset.any_way_up}
    plain = [isinstance(view, Mapping) and view.get("type") == "View" for view in views]
    if not any(plain):
        raise SelfsupError(
            f"--views {name} changes the View entries of train_dataloader.dataset.views, and this "
            "config has none."
        )
    return {**dataset, "views": [preset.apply(v) if own else v for v, own in zip(views, plain)]}
