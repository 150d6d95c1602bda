"""The view stages against albumentations, set up as its performance guide advises.

OpenCV decodes straight to RGB and uses no threads, the crop comes first, RGB stays bytes, and the
pipeline is built once. Its crops are not antialiased and ours are, which favours it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import albumentations as A
import cv2
import numpy as np

from selfsup.data.batches.base import Moment
from selfsup.data.views import View, ViewDataset
from selfsup.data.views.draws import dropped_bands
from stages.race import Result, Setup, in_turn, one_core, timed
from stages.view_sets import MULTICROP, view_dataset

_TILE, _BANDS = 256, 4


def views_224_jpeg_albumentations(setup: Setup) -> Result:
    ours = view_dataset(setup.data / "photos", 224, [dict(count=2)], cache_mb=0)
    return _race(setup, ours, lambda index: _read(ours, index), 200)


def views_224_cached_albumentations(setup: Setup) -> Result:
    ours = view_dataset(setup.data / "photos", 224, [dict(count=2)])
    decoded = [_read(ours, index) for index in range(len(ours))]
    return _race(setup, ours, decoded.__getitem__, 200)


def multicrop_albumentations(setup: Setup) -> Result:
    ours = view_dataset(setup.data / "photos", 224, MULTICROP, cache_mb=0)
    return _race(setup, ours, lambda index: _read(ours, index), 100)


def views_bands_albumentations(setup: Setup) -> Result:
    """Tiles of 12-bit values, made from the photographs. The peer takes no 16-bit integers, so it
    holds them as float32, converted before the clock starts."""
    folder = setup.scratch / "tiles"
    folder.mkdir()
    for number, path in enumerate(sorted((setup.data / "photos").glob("*/*.jpg"))[:200]):
        photo = cv2.resize(cv2.imread(str(path)), (_TILE, _TILE)).astype(np.uint16)
        np.save(folder / f"{number}.npy", np.dstack([16 * photo, 5 * photo.sum(2, np.uint16)]))
    ours = view_dataset(folder, 224, [dict(count=2)])
    assert (ours.images.pixels.channels, ours.images.pixels.dtype) == (_BANDS, "uint16")
    decoded = [np.load(ours.images.path(i)).astype(np.float32) / 4095 for i in range(len(ours))]
    return _race(setup, ours, decoded.__getitem__, 200)


def _read(ours: ViewDataset, index: int) -> np.ndarray:
    return cv2.imread(ours.images.path(index), cv2.IMREAD_COLOR_RGB)


def _transform(view: View, colour: bool) -> A.Compose:
    """The same steps, with the same strengths and probabilities."""
    method = cv2.INTER_CUBIC if view.interpolation == "bicubic" else cv2.INTER_LINEAR
    steps = [
        A.RandomResizedCrop((view.side, view.side), view.scale, view.ratio, method),
        A.HorizontalFlip(view.flip),
    ]
    if colour:
        steps += [A.ColorJitter(*view.jitter, p=view.jitter_prob), A.ToGray(p=view.gray_prob)]
    else:
        gains, dropped = (1 - view.gain, 1 + view.gain), dropped_bands(_BANDS)
        steps += [
            A.RandomBrightnessContrast(*view.jitter[:2], False, p=view.jitter_prob),
            A.MultiplicativeNoise(gains, per_channel=True, p=view.jitter_prob),
            A.ChannelDropout((dropped, dropped), p=view.dropout),
        ]
    steps.append(A.GaussianBlur(blur_limit=0, sigma_limit=view.blur_sigma, p=view.blur_prob))
    if view.solarize_prob:
        steps.append(A.Solarize(p=view.solarize_prob))
    return A.Compose(steps, seed=0)


def _race(setup: Setup, ours: ViewDataset, load: Callable[[int], np.ndarray], count: int) -> Result:
    """Both sides make channels-last batches of the same images in a round, timed by CPU time."""
    cv2.setNumThreads(0)
    transforms = [_transform(view, ours.images.pixels.is_colour) for view in ours.maker.views]
    count, batch_size = (8, 4) if setup.quick else (min(count, len(ours)), 50)

    def our_batch(indices: list[int], epoch: int) -> Any:
        inputs = ours.batch(indices, Moment(epoch=epoch))["inputs"]
        return [view.permute(0, 2, 3, 1) for view in inputs]

    def their_batch(indices: list[int], epoch: int) -> Any:
        made = [[each(image=image)["image"] for each in transforms] for image in map(load, indices)]
        return [np.stack(views) for views in zip(*made)]

    def side(make: Callable[[list[int], int], Any]) -> Callable[[], float]:
        epochs = itertools.count()

        def work() -> None:
            epoch = next(epochs)
            order = ours.order(0, epoch)[:count].tolist()
            for start in range(0, count, batch_size):
                make(order[start : start + batch_size], epoch)

        work()  # warms the page cache and the allocator
        return timed(work, count, time.process_time)

    shapes = ([tuple(view.shape) for view in make([0], 0)] for make in (our_batch, their_batch))
    assert next(shapes) == next(shapes)
    with one_core():
        rates = in_turn(setup.count(5), side(our_batch), side(their_batch))
    return Result("albumentations", "images/s per core", *rates)
