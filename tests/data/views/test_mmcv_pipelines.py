"""Pipelines as the configs of mmselfsup and mmpretrain write them."""

import pickle

import numpy as np
import pytest
from mmcv import transforms as mmcv

from selfsup.data.batches.base import Moment
from selfsup.data.views import View
from selfsup.data.views.maker import ViewMaker
from selfsup.errors import SelfsupError

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 24, 30, 3), np.uint8)
JITTER = dict(type="ColorJitter", brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2)
LUMA = dict(keep_channels=True, channel_weights=(0.114, 0.587, 0.2989))
MIDDLE = [
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomApply", transforms=[JITTER], prob=0.8),
    dict(type="RandomGrayscale", prob=0.2, **LUMA),
]
MMSELFSUP = [
    dict(type="RandomResizedCrop", size=16, scale=(0.2, 1.0), backend="pillow"),
    *MIDDLE,
    dict(type="RandomGaussianBlur", sigma_min=0.1, sigma_max=2.0, prob=0.5),
]
MMPRETRAIN = [
    dict(type="RandomResizedCrop", scale=16, crop_ratio_range=(0.2, 1.0), backend="pillow"),
    *MIDDLE,
    dict(type="GaussianBlur", magnitude_range=(0.1, 2.0), magnitude_std="inf", prob=0.5),
]


def whole(*steps):
    return [dict(type="LoadImageFromFile"), *steps, dict(type="PackInputs")]


def make(maker):
    pending = maker.begin(range(len(IMAGES)), Moment())
    pending.add(IMAGES)
    return [view.permute(0, 2, 3, 1).numpy() for view in pending.tensors()]


def test_the_usual_pipeline_is_a_compiled_view():
    steps = whole(dict(type="MultiView", num_views=[2, 1], transforms=[MMSELFSUP, MMPRETRAIN]))
    expected = [View(size=16, scale=(0.2, 1.0), blur_prob=0.5, blur_min_size=0)] * 3
    assert ViewMaker(steps, 32).views == ViewMaker(None, 32, steps).views == expected


def test_mmcvs_own_steps_give_what_they_give_on_bgr():
    steps = [
        dict(type="Resize", scale=(20, 18)),
        dict(type="RandomGrayscale", prob=1.0, keep_channels=True, channel_weights=(1, 0, 3)),
        dict(type="CenterCrop", crop_size=12),
    ]
    expected = [mmcv.Compose(steps)({"img": x[..., ::-1].copy()})["img"] for x in IMAGES]
    maker = ViewMaker(whole(*steps, dict(type="Normalize", mean=[0] * 3, std=[1] * 3)), 32)
    assert np.array_equal(make(maker)[0], np.stack(expected)[..., ::-1])


def test_steps_in_another_order_run_one_by_one():
    solarize = dict(type="RandomChoice", transforms=[[dict(type="RandomSolarize", prob=1.0)]])
    maker = ViewMaker([[solarize], MMSELFSUP[::-1], dict(size=8)], 32)
    first, second, third = make(maker)
    assert np.array_equal(first, np.where(IMAGES < 128, IMAGES, 255 - IMAGES))
    assert (second.shape[1], third.shape[1]) == (16, 8)
    assert np.array_equal(make(pickle.loads(pickle.dumps(maker)))[1], second)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (dict(type="RandomResizedCrop", sise=3), "Did you mean 'size'"),
        (dict(type="RandomFlp"), "Did you mean 'RandomFlip'"),
        (dict(type="MultiView", num_views=[1, 1], transforms=[MIDDLE]), "for each"),
    ],
)
def test_mistakes_are_named(step, message):
    with pytest.raises(SelfsupError, match=message):
        ViewMaker(whole(step), 32)
