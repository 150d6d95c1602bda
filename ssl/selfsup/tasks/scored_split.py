"""Which images of a set a model is scored on, given what it was trained on."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.console import logger, warn_once
from selfsup.data.dataset import HELD_OUT, UNSPLIT, Dataset, split_title
from selfsup.data.fingerprints import recognise
from selfsup.data.images import ImageSet
from selfsup.data.names import split_word
from selfsup.data.opening import with_open_source
from selfsup.data.settings import DataSettings, is_same_path, unopened
from selfsup.data.splits import HOLDOUT, choose_splits, held_out_split
from selfsup.errors import NoTargets, SelfsupError, suggest
from selfsup.storage.checkpoint import load_checkpoint
from selfsup.storage.file_kinds import is_engine, is_onnx
from selfsup.storage.run_folder import resolve_checkpoint

_OF_A_RUN = ("holdout", "split_seed", "ignore_index")
_OF_A_SOURCE = ("encoding", "columns", "frame_interval", "tile")


class ScoredSplit:
    """The choice of images that `evaluate`, `predict`, `score`, `bench` and `transfer` share.

    Attributes:
        data: The source as the user gave it.
        settings: They read and split it as the run of `weights` did, except for `stated` keys.
        held_out: Whether that run drew its hold-out from `data`.
    """

    def __init__(
        self,
        data: Any,
        split: str | None,
        weights: str | Path | None = None,
        stated: Mapping[str, Any] | None = None,
    ) -> None:
        data = str(data) if isinstance(data, Path) else data
        self.data, self.split, self._weights = unopened(data), split, weights
        self._exported = weights is not None and (is_onnx(weights) or is_engine(weights))
        checkpoint = {} if weights is None or self._exported else _checkpoint(weights)
        trained = (checkpoint.get("config") or {}).get("data") or {}
        self._fingerprints = checkpoint.get("held_out") or []
        other = trained.get("val_source")
        is_source, is_other = (is_same_path(self.data, s) for s in (trained.get("source"), other))
        keys = (*_OF_A_RUN, *(_OF_A_SOURCE if is_source or is_other else ()))
        own = {key: trained[key] for key in keys if key in trained}
        settings = DataSettings.from_config({**own, **(stated or {}), "source": data})
        self.settings = with_open_source(settings)
        if is_other:  # a classifier may learn from the labels of --val-data
            self.held_out, other = is_source or checkpoint.get("held_out") is not None, None
        else:
            self.held_out = is_source and not other
        self._validated_on = other if is_source else None

    def scored(self, dataset: Dataset) -> tuple[ImageSet, str]:
        """The annotated images to score, and their split's name."""
        images, name = self.choose(dataset)
        if not len(images := images.annotated()):
            raise NoTargets(f"{split_title(self.data, name)} has no {dataset.targets} to score.")
        for note in dataset.notes:
            logger.info(note)
        if name not in HELD_OUT:
            self._warn_of_training_images(name)
        return images, name

    def choose(self, dataset: Dataset) -> tuple[ImageSet, str]:
        """The split that was asked for, else the held-out one, else the only one. And its name."""
        name, whole = self._named(dataset), dataset.training_split
        was_split = self.held_out and whole is not None
        splits = choose_splits(dataset, None, self.settings) if was_split else None
        if name is None:
            name = held_out_split(dataset)
            name = HOLDOUT if splits and (name is None or splits.query_split == HOLDOUT) else name
        if name in (None, HOLDOUT) and (recognised := self._own_hold_out(dataset)):
            return recognised, HOLDOUT
        if name == HOLDOUT:
            splits = splits or choose_splits(dataset, None, self.settings)
            if splits.query_split != HOLDOUT or not len(splits.queries):
                raise SelfsupError(f"No image of {self.data} is held out. Choose a --split.")
            return splits.queries, HOLDOUT
        if name == "train" and splits and splits.bank:
            return splits.bank, name
        if name is None or (name == "train" and name not in dataset.splits):
            name = whole or next(iter(dataset.splits))
        if name not in dataset.splits:
            raise SelfsupError(
                f"{self.data} has no split '{name}'. {suggest(name, dataset.splits)}"
            )
        return dataset.splits[name], name

    def _named(self, dataset: Dataset) -> str | None:
        """`split` in the set's own spelling."""
        if not self.split or self.split in dataset.splits:
            return self.split or None
        if self.split == UNSPLIT and len(own := set(dataset.splits) - {"unlabelled"}) == 1:
            return own.pop()
        word = (split_word(self.split) if self.split.isalpha() else None) or self.split
        if word == "val" and held_out_split(dataset) is None:
            return HOLDOUT
        return next((name for name in dataset.splits if split_word(name) == word), word)

    def _own_hold_out(self, dataset: Dataset) -> ImageSet | None:
        """Find the run's hold-out by its fingerprints: a new draw changes when files are added."""
        if not self._fingerprints:
            return None
        names = (name for name in (dataset.training_split, *HELD_OUT) if name in dataset.splits)
        pool = next(filter(len, (dataset.splits[str(name)].annotated() for name in names)), None)
        places = recognise(pool.paths() if pool else [], self._fingerprints, edited=self.held_out)
        total = len(self._fingerprints)
        count = f"{self.data} has {len(places)} of the {total} images that this run held out"
        if pool and places and (self.held_out or 2 * len(places) >= total):
            if len(places) < total or not self.held_out:
                logger.info(f"{count}, and only those are scored. --split all scores every image.")
            return pool.subset(places)
        if places or self.held_out:
            warn_once(f"{count}, so the score may include images that it was trained on.")
        return None

    def _warn_of_training_images(self, chosen: str) -> None:
        if self._validated_on and (self.split is None or chosen == HOLDOUT):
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
    with contextlib.suppress(SelfsupError):  # weights from elsewhere have no run
        return load_checkpoint(resolve_checkpoint(weights) if Path(weights).is_dir() else weights)
    return {}
