"""Which images of a set a model is scored on, given what it was trained on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import logger, warn_once
from selfsup.data.dataset import HELD_OUT
from selfsup.data.detection import Boxes
from selfsup.data.detection.splits import DetectionSplits
from selfsup.data.fingerprints import recognise
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.data.splits import split_layout
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.file_kinds import is_engine, is_onnx

_OF_A_RUN = ("holdout", "split_seed", "ignore_index")
_OF_A_SOURCE = ("encoding", "columns", "frame_interval", "tile")


class ScoredSplit:
    """The choice that `evaluate`, `score` and `bench` share.

    Attributes:
        settings: They read and split `data` as the run of `weights` did, but for `stated` keys.
        held_out: Whether that run drew its hold-out from `data`.
    """

    def __init__(
        self,
        data: str | Path,
        split: str | None,
        weights: str | Path | None = None,
        stated: Mapping[str, Any] | None = None,
    ) -> None:
        self.data, self.split, self._weights = str(data), split, weights
        self._exported = weights is not None and (is_onnx(weights) or is_engine(weights))
        checkpoint = {} if weights is None or self._exported else _checkpoint(weights)
        trained = (checkpoint.get("config") or {}).get("data") or {}
        self._fingerprints = checkpoint.get("held_out") or []
        is_source, other = self._is_data(trained.get("source")), trained.get("val_source")
        keys = (*_OF_A_RUN, *(_OF_A_SOURCE if is_source or self._is_data(other) else ()))
        own = {key: trained[key] for key in keys if key in trained}
        self.settings = DataSettings.from_config({**own, **(stated or {}), "source": self.data})
        if self._is_data(other):  # a classifier may learn from the labels of --val-data
            self.held_out, other = is_source or checkpoint.get("held_out") is not None, None
        else:
            self.held_out = is_source and not other
        self._validated_on = other if is_source else None

    def _is_data(self, source: Any) -> bool:
        return isinstance(source, str) and os.path.realpath(source) == os.path.realpath(self.data)

    def own_hold_out(self, paths: Iterable[str]) -> list[int]:
        """Where in `paths` the run's hold-out is. Drawn again, it would differ if a file did."""
        if not self._fingerprints:
            return []
        places = recognise(paths, self._fingerprints, edited=self.held_out)
        total = len(self._fingerprints)
        count = f"{self.data} has {len(places)} of the {total} images that this run held out"
        if places and (self.held_out or 2 * len(places) >= total):
            if len(places) < total or not self.held_out:
                logger.info(f"{count}, and only those are scored. --split all scores every image.")
            return places
        if places or self.held_out:
            warn_once(f"{count}, so the score may include images that it was trained on.")
        return []

    def boxes(self, scored: bool = True) -> Boxes:
        """The split of a detection set. Unless it is `scored`, training images are no concern."""
        splits = DetectionSplits(self.data, self.settings)
        truth = splits.open(self.split) if self.held_out else splits.as_given(self.split)
        if truth.split not in HELD_OUT and self.split in (None, "holdout", *HELD_OUT):
            pool = splits.as_given("train")
            if places := self.own_hold_out(pool.paths):
                truth = pool.subset(places, split="holdout", notes=())
        for note in truth.notes:
            logger.info(note)
        if truth.dropped:
            logger.info(f"{truth.dropped} degenerate boxes are dropped from the ground truth.")
        if not len(truth):
            raise SelfsupError(f"{truth.name} has no images.")
        if scored:
            self.warn_of_training_images(truth.split)
        return truth

    def labelled(self) -> tuple[ImageSet, str] | None:
        """A classifier's images and their split's name, or None if no image has a label."""
        layout = open_dataset(self.data, self.settings)
        parts = {name: part for name, part in layout.splits.items() if part.labels is not None}
        if not parts:
            return None
        split = self.split or next((name for name in HELD_OUT if name in parts), None)
        pool = next(iter(parts.values()))
        if split in (None, "holdout") and (
            places := self.own_hold_out(map(pool.path, range(len(pool))))
        ):
            images, split = pool.subset(np.array(places)), "holdout"
        elif split == "holdout" or (split is None and self.held_out):
            chosen = split_layout(layout, self.settings)
            if chosen.query_split != "holdout":
                raise SelfsupError(f"No image of {self.data} is held out. Choose a --split.")
            images, split = chosen.queries, "holdout"
        elif split is None or (split == "all" and len(parts) == 1):
            images, split = pool, "all"
        elif split in parts:
            images = parts[split]
        else:
            hint = suggest(split, parts)
            raise SelfsupError(f"{self.data} has no labelled split '{split}'. {hint}")
        self.warn_of_training_images(split)
        return images, split

    def warn_of_training_images(self, chosen: str) -> None:
        if chosen in HELD_OUT:
            return
        if self._validated_on and (self.split is None or chosen == "holdout"):
            warn_once(
                f"These are training images of this run, which was validated on "
                f"{self._validated_on}. Pass that as --data for a held-out score."
            )
        elif self._exported and self.split is None:
            warn_once(
                f"{self.data} has no validation split, so all of it is scored. If {self._weights} "
                "was trained on it, pass --split holdout."
            )


def _checkpoint(weights: str | Path) -> dict[str, Any]:
    from selfsup.storage.checkpoint import load_checkpoint
    from selfsup.storage.run_folder import resolve_checkpoint

    with contextlib.suppress(SelfsupError):  # weights from elsewhere have no run
        path = resolve_checkpoint(weights) if Path(weights).is_dir() else weights
        return load_checkpoint(path)
    return {}
