"""Augmentation on one core: the work of a loader worker, from stored image to finished batch."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightly.data import LightlyDataset
from lightly.transforms import DINOTransform, SimCLRTransform
from torch.utils.data import default_collate

from selfsup.api.config import load_config
from selfsup.data.batches.base import Moment
from selfsup.data.views import View, ViewDataset
from selfsup.models.model import Model
from stages.race import Result, Setup, in_turn, one_core, timed
from stages.view_sets import MULTICROP, view_dataset


def lightly_transform(view: View) -> SimCLRTransform:
    """lightly's two SimCLR views, with the strengths of ours."""
    brightness, contrast, saturation, hue = view.jitter
    return SimCLRTransform(
        input_size=view.side,
        min_scale=view.scale[0],
        hf_prob=view.flip,
        cj_prob=view.jitter_prob,
        cj_bright=brightness,
        cj_contrast=contrast,
        cj_sat=saturation,
        cj_hue=hue,
        random_gray_scale=view.gray_prob,
        gaussian_blur=view.blur_prob,
        sigmas=view.blur_sigma,
    )


def views_224_jpeg(setup: Setup) -> Result:
    ours = view_dataset(setup.data / "photos", 224, [dict(count=2)], cache_mb=0)
    return _race(setup, ours, setup.data / "photos", SimCLRTransform(), 200, 50)


def views_224_cached(setup: Setup) -> Result:
    ours = view_dataset(setup.data / "photos", 224, [dict(count=2)])
    return _race(setup, ours, setup.data / "photos", SimCLRTransform(), 200, 50)


def views_32(setup: Setup) -> Result:
    views = load_config("simclr")["train_dataloader"]["dataset"]["views"]
    ours = view_dataset(setup.data / "cifar10", 32, views)
    transform = lightly_transform(ours.maker.views[0])
    return _race(setup, ours, setup.data / "cifar10" / "train", transform, 1024, 256)


def multicrop(setup: Setup) -> Result:
    ours = view_dataset(setup.data / "photos", 224, MULTICROP, cache_mb=0)
    return _race(setup, ours, setup.data / "photos", DINOTransform(n_local_views=8), 100, 50)


def _race(
    setup: Setup, ours: ViewDataset, folder: Path, transform: Any, count: int, batch_size: int
) -> Result:
    """Both sides make batches of the same `count` files in a round, timed by CPU time.

    lightly's batches are normalised floats. Ours are bytes, which the model normalises on the
    training device; the `normalised` ratio charges that to the loader's core too.
    """
    theirs = LightlyDataset(str(folder), transform=transform)
    place = {Path(name): index for index, name in enumerate(theirs.get_filenames())}
    model = Model(backbone="convnet")
    count, batch_size = (8, 4) if setup.quick else (min(count, len(ours)), batch_size)

    def side(make: Callable[[list[int], int], object]) -> Callable[[], float]:
        epochs = itertools.count()

        def run() -> float:
            epoch = next(epochs)
            order = torch.from_numpy(ours.order(0, epoch)[:count])
            batches = [batch.tolist() for batch in order.split(batch_size)]
            if make is lightly_batch:
                names = ([Path(ours.images.path(i)) for i in batch] for batch in batches)
                batches = [[place[name.relative_to(folder)] for name in own] for own in names]

            def work() -> None:
                for batch in batches:
                    make(batch, epoch)

            return timed(work, count, time.process_time)()

        run()  # warms the page cache and the allocator
        return run

    def our_batch(indices: list[int], epoch: int) -> Any:
        return ours.batch(indices, Moment(epoch=epoch))["inputs"]

    def normalised_batch(indices: list[int], epoch: int) -> Any:
        return [model.normalize(view) for view in our_batch(indices, epoch)]

    def lightly_batch(indices: list[int], epoch: int) -> Any:
        return default_collate([theirs[index] for index in indices])[0]

    shapes = ([view.shape for view in make([0], 0)] for make in (our_batch, lightly_batch))
    assert next(shapes) == next(shapes)
    with one_core():
        sides = map(side, (our_batch, lightly_batch, normalised_batch))
        plain, peer, normalised = in_turn(setup.count(5), *sides)
    extras = {"normalised": Result("", "", normalised, peer).ratio}
    return Result("lightly", "images/s per core", plain, peer, extras)
