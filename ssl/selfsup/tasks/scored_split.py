"""Which images of a set a model is scored on, given what it was trained on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.console import logger, warn_once
from selfsup.data.dataset import HELD_OUT, LABELS, UNSPLIT, Dataset, split_title
from selfsup.data.fingerprints import recognise
from selfsup.data.images import ImageSet
from selfsup.data.names import split_word
from selfsup.data.opening import with_open_source
from selfsup.data.settings import DataSettings, is_same_path, unopened
from selfsup.data.splits import HOLDOUT, Splits, choose_splits, held_out_split
from selfsup.data.targets.boxes import Boxes
from selfsup.errors import NoTargets, SelfsupError, suggest
from selfsup.storage.checkpoint import load_checkpoint
from selfsup.storage.file_kinds import is_engine, is_onnx
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.tasks.results import TransferData

# The keys of `data` that are taken from a run: always, and only for the sets that it read.
_RUN_KEYS = ("holdout", "split_seed", "ignore_index")
_SOURCE_KEYS = ("encoding", "columns", "frame_interval", "tile")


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
        val_source = trained.get("val_source")
        is_source = is_same_path(self.data, trained.get("source"))
        is_val_source = is_same_path(self.data, val_source)
        keys = (*_RUN_KEYS, *(_SOURCE_KEYS if is_source or is_val_source else ()))
        own = {key: trained[key] for key in keys if key in trained}
        settings = DataSettings.from_config({**own, **(stated or {}), "source": data})
        self.settings = with_open_source(settings)
        if is_val_source:  # a classifier may learn from the labels of --val-data
            self.held_out = is_source or checkpoint.get("held_out") is not None
        else:
            self.held_out = is_source and not val_source
        self._validated_on = val_source if is_source and not is_val_source else None

    def scored(self, dataset: Dataset, warn: bool = True) -> tuple[ImageSet, str]:
        """The annotated images to score, and their split's name. It warns of training images."""
        images, name = self.choose(dataset)
        if not len(images := images.annotated()):
            raise NoTargets(f"{split_title(self.data, name)} has no {dataset.targets} to score.")
        for note in dataset.notes:
            logger.info(note)
        if isinstance(images.targets, Boxes) and (dropped := images.targets.dropped):
            logger.info(f"{dropped} degenerate boxes are dropped from the ground truth.")
        if warn and name not in HELD_OUT:
            self._warn_of_training_images(name)
        return images, name

    def choose(self, dataset: Dataset) -> tuple[ImageSet, str]:
        """The split that was asked for, else the held-out one, else the only one. And its name."""
        name = self._named(dataset) if self.split else self._default(dataset)
        if name in (None, HOLDOUT) and (recognised := self._own_hold_out(dataset)):
            return recognised, HOLDOUT
        if name == HOLDOUT:
            splits = choose_splits(dataset, None, self.settings)
            if splits.query_split != HOLDOUT or not splits.queries:
                raise SelfsupError(f"No image of {self.data} is held out. Choose a --split.")
            return splits.queries, HOLDOUT
        if name == "train" and dataset.training_split and self.split != UNSPLIT:
            # A classifier's own train split is scored whole, with its hold-out.
            learned = self.held_out and (dataset.targets != LABELS or name not in dataset.splits)
            if learned and (bank := choose_splits(dataset, None, self.settings).bank):
                return bank, name
            name = dataset.training_split
        name = name or dataset.training_split or next(iter(dataset.splits))
        if name not in dataset.splits:
            hint = suggest(name, dataset.splits)
            if name in HELD_OUT and held_out_split(dataset) is None:
                hint = "For the images that training holds out, pass --split holdout."
            raise SelfsupError(f"{self.data} has no split '{name}'. {hint}")
        return dataset.splits[name], name

    def _default(self, dataset: Dataset) -> str | None:
        """The split that the run validated on, or else the set's val or test split, if any."""
        if self.held_out and dataset.training_split:
            if choose_splits(dataset, None, self.settings).query_split == HOLDOUT:
                return HOLDOUT
            return held_out_split(dataset) or HOLDOUT
        return held_out_split(dataset)

    def _named(self, dataset: Dataset) -> str:
        """`split` in the set's own spelling."""
        split = str(self.split)
        if split in dataset.splits:
            return split
        if split == UNSPLIT:
            own = [name for name, part in dataset.splits.items() if part.targets is not None]
            return own[0] if len(own) == 1 else split
        word = (split_word(split) if split.isalpha() else None) or split
        # For any other model, a new draw could hold images that it was trained on.
        drew_its_own = self.held_out or self._fingerprints
        if word == "val" and drew_its_own and held_out_split(dataset) is None:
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


def transfer_data(data: DataSettings, splits: Splits, split: str | None) -> TransferData:
    """What `transfer` scores the runs on that it trains on the `splits` of opened `data`."""
    targets = data.source.targets
    if not splits.bank:
        raise SelfsupError(f"{data.source} has no {targets} to learn from and hold out.")
    elsewhere = data.val_source is not None
    if targets != LABELS:  # only a classifier may take all its splits from --val-data
        elsewhere = elsewhere and split is None and not data.source.is_from(data.val_source)
    dataset = data.val_source if elsewhere else data.source
    split = split or (HOLDOUT if splits.query_split == HOLDOUT else None)
    choice = ScoredSplit(dataset, split, stated={**vars(data), "val_source": None})
    scored, split = choice.scored(dataset)
    if isinstance(scored.targets, Boxes):
        scored.targets.require_boxes("score")
    trained_on = set(map(os.path.realpath, splits.bank.paths()))
    if not trained_on.isdisjoint(map(os.path.realpath, scored.paths())):
        raise SelfsupError(
            f"{dataset} ({split}) has training images. Choose a --split that is held out."
        )
    name = "val-data" if elsewhere else split
    return TransferData(str(dataset), split, name, scored.digest(), splits.bank.digest())


def _checkpoint(weights: str | Path) -> dict[str, Any]:
    with contextlib.suppress(SelfsupError):  # weights from elsewhere have no run
        return load_checkpoint(resolve_checkpoint(weights) if Path(weights).is_dir() else weights)
    return {}
