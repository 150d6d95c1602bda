"""Views of other channels and depths, and the device pipeline, which is written apart."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional as F

from selfsup.data.batches.base import Moment
from selfsup.data.batches.loading import in_order, load
from selfsup.data.images import ArraySet
from selfsup.data.settings import DataSettings
from selfsup.data.views import ViewDataset
from selfsup.data.views.maker import ViewMaker
from selfsup.data.views.preview import render_views
from selfsup.ops.device import to_device
from selfsup.storage.pixel_format import RGB, PixelFormat

WHOLE = dict(scale=(1, 1), ratio=(1, 1), flip=0, jitter_prob=0, gray_prob=0, blur_prob=0)
FORMATS = [RGB, PixelFormat(4), *(PixelFormat(n, "uint16", (0, 4095)) for n in (1, 3, 5, 16))]


def noise(count, pixels, side=40):
    shape = (count, side, side, pixels.channels)
    return np.random.default_rng(0).integers(0, pixels.top + 1, shape).astype(pixels.level_type)


def make(view, images, pixels, pipeline="fast", size=24):
    maker = ViewMaker([view], size, pipeline, pixels=pixels)
    pending = maker.begin(range(len(images)), Moment())
    pending.add(images)
    (made,) = maker.finish(pending.tensors(), pending.plans())
    assert made.numpy().dtype == pixels.level_type
    return made.permute(0, 2, 3, 1).numpy().astype(float)


@pytest.mark.parametrize("pixels", FORMATS, ids=str)
def test_no_level_is_lost(pixels):
    images = noise(2, pixels)
    assert np.array_equal(make(WHOLE, images, pixels, size=40), images)
    planes = torch.from_numpy(images.astype(float)).permute(0, 3, 1, 2)
    expected = F.interpolate(planes, 24, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
    assert np.abs(make(WHOLE, images, pixels) - expected.numpy()).max() < 0.53


def test_each_band_has_its_own_gain_and_a_quarter_drop_out():
    pixels, images = PixelFormat(8, "uint16", (0, 1)), np.full((400, 4, 4, 8), 30000, np.uint16)
    view = {**WHOLE, "jitter": (0, 0, 0, 0.5), "jitter_prob": 1, "band_gain": 0.3}
    gains = make(view, images, pixels, size=4)[:, 0, 0] / 30000
    assert stats.kstest(gains.ravel(), "uniform", (0.7, 0.6)).pvalue > 1e-3
    assert np.abs(np.corrcoef(gains.T) - np.eye(8)).max() < 0.2
    dropped = make({**WHOLE, "band_dropout": 0.5}, images, pixels, size=4)[:, 0, 0] == 0
    assert set(dropped.sum(1)) == {0, 2} and np.allclose(dropped.mean(0), 1 / 8, atol=0.05)
    one = PixelFormat(1, "uint16", (0, 1))
    assert (make({**view, "band_dropout": 1}, images[..., :1], one, size=4) == 30000).all()


@pytest.mark.parametrize("pixels", FORMATS, ids=str)
def test_the_reference_pipeline_solarises_any_bands(pixels):
    images = noise(2, pixels)
    views = make({**WHOLE, "solarize_prob": 1}, images, pixels, "reference", 40)
    assert np.array_equal(views, np.minimum(images, pixels.top - images))


def test_the_reference_pipeline_gives_bands_the_same_statistics():
    pixels = PixelFormat(4, "uint16", (0, 1))
    images = noise(1, pixels, 12) // np.uint16([1, 2, 4, 8])
    ours, theirs = (
        make(dict(blur_min_size=0), images.repeat(count, 0), pixels, pipeline, 8)
        for pipeline, count in (("fast", 2000), ("reference", 250))
    )
    for measure in (np.mean, np.std):
        pairs = zip(measure(ours, (1, 2)).T, measure(theirs, (1, 2)).T)
        assert all(stats.ks_2samp(*pair).pvalue > 1e-3 for pair in pairs)


@pytest.mark.parametrize("pixels", FORMATS, ids=str)
@pytest.mark.parametrize("jitter", [(0.8, 0.8, 0.8, 0.2), (0.4, 0.4, 0, 0)])
def test_the_device_gives_each_sample_the_fast_pipelines_view(pixels, jitter):
    view, images = dict(jitter=jitter, blur_min_size=0, solarize_prob=0.3), noise(64, pixels)
    # A crop that resamples nothing is not rounded, so only the last rounding can differ.
    whole = {**view, "scale": (1, 1), "ratio": (1, 1), "quarter_turns": 1}
    fast, device = (make(whole, images, pixels, name, 40) for name in ("fast", "device"))
    assert np.abs(fast - device).max() <= 1
    fast, device = (
        make({**view, "rotate": 9}, images, pixels, name) for name in ("fast", "device")
    )
    assert np.abs(fast - device).max() <= 5 and np.abs(fast - device).mean() < 0.3


def test_a_data_set_leaves_the_rest_to_the_device():
    data = DataSettings(ArraySet(noise(8, FORMATS[4])), image_size=16, display=[4])
    views = [lambda image: image[:, :9, :9], dict(blur_min_size=0, solarize_prob=0.5)]
    dataset = ViewDataset(data=data, views=views, pipeline="device")
    (batch,) = load(dataset, in_order(8, 8), workers=1)
    done = dataset.finish(to_device(batch, torch.device("meta")))
    assert list(done) == ["inputs"] and all(view.is_meta for view in done["inputs"])
    assert [view.shape for view in done["inputs"]] == [(8, 5, 9, 9), (8, 5, 16, 16)]
    sheet = render_views(dataset)
    assert sheet.dtype == np.uint8 and (sheet == sheet[..., :1]).all()
