"""Which images of a set a model is scored on, given what it was trained on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.console import logger
from selfsup.data.dataset import HELD_OUT, LABELS, UNSPLIT, Dataset, LazySplits, split_title
from selfsup.data.doubts import refuse_doubts
from selfsup.data.holdout import of_earlier_run
from selfsup.data.identity import among, keys_of, without
from selfsup.data.images import ImageSet
from selfsup.data.names import split_word
from selfsup.data.opening import with_open_source
from selfsup.data.settings import DataSettings, is_same_path, unopened
from selfsup.data.splits import (
    HOLDOUT,
    TEST,
    NothingUnseen,
    Splits,
    choose_splits,
    has_targets,
    held_out_split,
    unseen,
)
from selfsup.data.targets.boxes import Boxes
from selfsup.errors import NoTargets, SelfsupError, suggest
from selfsup.storage.seen import Seen, contains
from selfsup.tasks.results import TransferData
from selfsup.weights.history import History, history_of, seen_by

# The keys of `data` that are taken from a run: always, and only for the sets that it read.
_RUN_KEYS = ("holdout", "split_seed", "ignore_index", "mask_values", "pages")
_SOURCE_KEYS = ("encoding", "columns", "frame_interval", "tile", "missing_annotations", "confirmed")


class ScoredSplit:
    """The choice of images that `evaluate`, `predict`, `score`, `bench` and `transfer` share.

    Attributes:
        data: The source as the user gave it.
        settings: They read and split it as the run of `weights` did, except for `stated` keys.
        remark: After `scored`, what else a reader of the score must know, or "".
        calibrates: The training images set an int8 model's ranges, so a hold-out is scored.
    """

    def __init__(
        self,
        data: Any,
        split: str | None,
        weights: str | Path | None = None,
        stated: Mapping[str, Any] | None = None,
    ) -> None:
        data = str(data) if isinstance(data, Path) else data
        self.data, self.split, self.remark = unopened(data), split, ""
        self.calibrates = False
        history = History() if weights is None else history_of(weights)
        trained, val_source = history.data, history.data.get("val_source")
        self._is_source = is_same_path(self.data, trained.get("source"))
        is_val_source = is_same_path(self.data, val_source)
        keys = (*_RUN_KEYS, *(_SOURCE_KEYS if self._is_source or is_val_source else ()))
        own = {"tile": history.tile, "seen": history.seen, "watch_test": True}
        own |= {key: trained[key] for key in keys if key in trained}
        settings = DataSettings.from_config({**own, **(stated or {}), "source": data})
        compared = seen_by(*settings.unseen_by)
        self._seen = settings.seen | Seen(compared.learned, compared.chose)
        self.settings = with_open_source(replace(settings, seen=self._seen))
        if (earlier := self._seen.earlier) is None:
            self._drew_here = bool(len(self._seen.held)) and (self._is_source or is_val_source)
        elif is_val_source:  # a classifier may learn from the labels of --val-data
            self._drew_here = self._is_source or earlier.files is not None
        else:
            self._drew_here = self._is_source and not val_source

    def scored(self, dataset: Dataset, warn: bool = True) -> tuple[ImageSet, str]:
        """The annotated images to score, and their split's name.

        Those that the model learned from are left out, unless `train` or `all` was asked for.
        Without `warn` nothing is scored, and so none are.
        """
        images, name = self.choose(dataset)
        if self.calibrates and not self.split and name == dataset.training_split:
            splits = choose_splits(dataset, None, self.settings)
            images, name = (splits.queries, HOLDOUT) if splits.queries else (images, name)
        is_lazy = isinstance(dataset.splits, LazySplits) and name in dataset.splits
        refuse_doubts(
            replace(dataset, splits={name: images}) if is_lazy else dataset, self.settings
        )
        if not len(images := images.annotated()):
            raise NoTargets(f"{split_title(self.data, name)} has no {dataset.targets} to score.")
        notes = list(dataset.notes)
        if warn:
            images = self._fair(images, name, notes)
        if isinstance(images.targets, Boxes) and (dropped := images.targets.dropped):
            notes.append(f"{dropped} degenerate boxes are dropped from the ground truth.")
        for note in notes:
            logger.info(note)
        return images, name

    def title(self, name: str) -> str:
        """What a score on the split `name` is of."""
        return split_title(self.data, name) + (self.remark and f": {self.remark}")

    def _fair(self, images: ImageSet, name: str, notes: list[str]) -> ImageSet:
        title, total, seen = split_title(self.data, name), len(images), self._seen
        is_training = name != HOLDOUT and split_word(name) not in ("val", TEST)
        learned = int(among(images, seen.learned).sum())
        # An earlier release stored no record, and re-encoded images no longer match theirs.
        if self._is_source and is_training and not learned and (seen.earlier or len(seen.learned)):
            if self.split is None:
                raise NothingUnseen(
                    f"This model was trained on {self.data}, and none of the images there is known "
                    "to be new to it. Give other images, or pass --split all to score these."
                )
            self.remark = "a training score"
        elif learned and is_training and self.split:
            self.remark = f"a training score, as the model learned from {learned:,} of them"
        if self.remark:
            notes.append(f"The score on {title} is {self.remark}.")
            return images
        images = unseen(images, seen, title, notes)
        fresh = without(images, seen.chose)
        if 0 < len(fresh) < len(images) and (is_training or name == TEST):
            notes.append(
                f"{len(images) - len(fresh):,} images that chose the model are not scored."
            )
            images = fresh
        remarks = [f"{total - len(images):,} seen images are left out"] * (len(images) < total)
        remarks += ["these images also chose the model"] * (len(fresh) < len(images))
        self.remark = ", and ".join(remarks)
        return images

    def choose(self, dataset: Dataset) -> tuple[ImageSet, str]:
        """The split that was asked for, else the held-out one, else the only one. And its name."""
        name = self._named(dataset) if self.split else self._default(dataset)
        if name in (None, HOLDOUT) and (own := self._own_hold_out(dataset, name == HOLDOUT)):
            return own, HOLDOUT
        if name == HOLDOUT and (self.split or self._seen.earlier):
            splits = choose_splits(dataset, None, self.settings)
            if splits.query_split != HOLDOUT or not splits.queries:
                raise SelfsupError(f"No image of {self.data} is held out. Choose a --split.")
            return splits.queries, HOLDOUT
        if name == "train" and dataset.training_split and self.split != UNSPLIT:
            # A classifier's own train split is scored whole, with its hold-out.
            is_whole = dataset.targets == LABELS and name in dataset.splits
            if not is_whole and (own := self._own_hold_out(dataset, self._drew_here)):
                return without(dataset.splits[dataset.training_split], keys_of(own)), name
            name = dataset.training_split
        if name in (None, HOLDOUT):
            name = dataset.training_split or next(iter(dataset.splits))
        if name not in dataset.splits:
            hint = suggest(name, dataset.splits)
            if name in HELD_OUT and held_out_split(dataset) is None:
                hint = "For the images that training holds out, pass --split holdout."
            raise SelfsupError(f"{self.data} has no split '{name}'. {hint}")
        return dataset.splits[name], name

    def _default(self, dataset: Dataset) -> str | None:
        """The set's val or test split, unless the run could not use it and drew a hold-out."""
        name = held_out_split(dataset)
        drew = self._drew_here and dataset.training_split
        if drew and (
            not name or choose_splits(dataset, None, self.settings).query_split == HOLDOUT
        ):
            return HOLDOUT
        if name and TEST in dataset.splits and among(dataset.splits[name], self._seen.chose).any():
            return TEST if has_targets(dataset.splits[TEST], TEST) else name
        return name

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
        earlier = self._seen.earlier
        drew_its_own = self._drew_here or len(self._seen.held) or (earlier and earlier.files)
        if word == "val" and drew_its_own and held_out_split(dataset) is None:
            return HOLDOUT
        return next((name for name in dataset.splits if split_word(name) == word), word)

    def _own_hold_out(self, dataset: Dataset, wanted: bool) -> ImageSet | None:
        """The model's own hold-out, if the set has half of it, or any of it and it is `wanted`."""
        held, earlier = self._seen.held, self._seen.earlier
        is_stored = earlier and (self._drew_here or (earlier.files and not self._is_source))
        if not (len(held) or is_stored):
            return None
        names = (name for name in (dataset.training_split, *HELD_OUT) if name in dataset.splits)
        pool = next(filter(len, (dataset.splits[str(name)].annotated() for name in names)), None)
        if pool is None:
            return None
        found = among(pool, held) if len(held) else of_earlier_run(pool, self.settings)
        if found is None or not found.any():
            return None
        own = pool.subset(np.flatnonzero(found))
        if not wanted and 2 * contains(keys_of(own), held).sum() < len(held):
            return None
        if len(own) < len(pool) and self.split is None:
            logger.info(
                f"{self.data} has {len(own):,} images that this model held out, and only those are "
                f"scored. The other {len(pool) - len(own):,} are left out."
            )
        return own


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
    choice = ScoredSplit(dataset, split, stated={**vars(data), "val_source": None, "seen": Seen()})
    is_drawn = split == splits.query_split == HOLDOUT
    scored, split = (splits.queries, HOLDOUT) if is_drawn else choice.scored(dataset)
    if isinstance(scored.targets, Boxes):
        scored.targets.require_boxes("score")
    if among(scored, keys_of(splits.bank)).any():
        raise SelfsupError(
            f"{dataset} ({split}) has training images. Choose a --split that is held out."
        )
    name = "val-data" if elsewhere else split
    # Asked for by name, a whole set would be scored with the images that a start has learned.
    asked = None if choice.split is None and split == dataset.training_split else split
    return TransferData(str(dataset), asked, name, scored.digest(), splits.bank.digest())
