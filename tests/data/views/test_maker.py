import random

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms

from selfsup.data.batches.base import Moment
from selfsup.data.views.maker import ViewMaker
from selfsup.errors import SelfsupError
from selfsup.registry import TRANSFORMS

PIPELINES = pytest.mark.parametrize("pipeline", ["fast", "reference"])
PLAIN = dict(type="View", jitter_prob=0, gray_prob=0, blur_prob=0)
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 24, 30, 3), np.uint8)


def make(maker, images=IMAGES, indices=None, **moment):
    pending = maker.begin(range(len(images)) if indices is None else indices, Moment(**moment))
    pending.add(images)
    return pending.tensors()


@PIPELINES
def test_views_come_in_config_order_as_channels_last_bytes(pipeline):
    views = [
        dict(type="View", count=2),
        transforms.CenterCrop(5),
        dict(type="View", count=0),
        dict(type="View", count=2, size_ratio=96 / 224, size_multiple=4),
        dict(type="View", size=7),
    ]
    made = make(ViewMaker(views, 32, pipeline))
    assert [view.shape for view in made] == [(6, 3, s, s) for s in (32, 32, 5, 12, 12, 7)]
    assert all(view.dtype == torch.uint8 for view in made)
    assert all(view.is_contiguous(memory_format=torch.channels_last) for view in made)
    assert not torch.equal(made[0], made[1])


@PIPELINES
def test_red_stays_in_channel_0(pipeline):
    red = np.zeros((3, 40, 50, 3), np.uint8)
    red[..., 0] = 255
    (view,) = make(ViewMaker([{**PLAIN, "blur_prob": 1, "blur_min_size": 0}], 20, pipeline), red)
    assert (view[:, 0] == 255).all() and (view[:, 1:] == 0).all()


@PIPELINES
def test_a_samples_views_depend_on_seed_epoch_and_index_alone(pipeline):
    maker = ViewMaker([dict(count=2, blur_min_size=0)], 18, pipeline)
    whole = torch.stack(make(maker, seed=3, epoch=2))
    pending = maker.begin([4, 1, 5], Moment(seed=3, epoch=2, iteration=99, progress=0.5))
    pending.add([IMAGES[4]])
    pending.add([IMAGES[1], IMAGES[5]])
    assert torch.equal(torch.stack(pending.tensors()), whole[:, [4, 1, 5]])
    for other in (dict(seed=4, epoch=2), dict(seed=3, epoch=3)):
        assert (torch.stack(make(maker, **other)) != whole).flatten(2).any(2).all()


def test_both_pipelines_give_views_with_the_same_statistics():
    ramp = np.linspace(0, 1, 28)[:, None, None]
    image = (ramp * [230, 40, 0] + ramp.swapaxes(0, 1) * [0, 120, 200]).astype(np.uint8)
    image[::4] //= 2
    config = [dict(blur_min_size=0, solarize_prob=0.2, vertical_flip=0.2, rotate=10)]

    def statistics(pipeline, count):
        view = make(ViewMaker(config, 16, pipeline), np.tile(image, (count, 1, 1, 1)))[0].float()
        down, across = view.diff(dim=2), view.diff(dim=3)
        chroma = view.amax(1, True) - view.amin(1, True)
        maps = [*view.split(1, 1), down.abs(), across, chroma]
        return [values.mean((1, 2, 3)).numpy() for values in maps]

    for ours, theirs in zip(statistics("fast", 4000), statistics("reference", 500)):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


def test_small_views_are_not_blurred():
    configs = [dict(size=64), dict(size=65), dict(size=64, blur_prob=1), dict(size=96, blur_prob=1)]
    assert [view.blur_prob for view in ViewMaker(configs, 224).views] == [0, 0.5, 0, 1]


@PIPELINES
def test_progressive_resolution(pipeline):
    maker = ViewMaker(None, 32, pipeline, dict(start=0.5, until=0.8, stages=2))
    sides = [make(maker, progress=share)[0].shape[-1] for share in (0, 0.39, 0.4, 0.79, 0.8, 1)]
    assert sides == [16, 16, 24, 24, 32, 32]


def test_smaller_views_keep_their_patch_size_and_their_share_of_blur():
    plain, patched = ViewMaker([dict(), dict(size_multiple=14)], 224).views
    assert (plain.shrink(0.7).size, patched.shrink(0.7).size) == (160, 154)
    assert plain.shrink(0.5).blur_sigma == (0.05, 1.0)


def test_images_may_shrink_only_as_far_as_the_smallest_crop_allows():
    assert ViewMaker([dict(scale=(0.25, 1), ratio=(1, 1))], 32).source_side() == 64
    assert ViewMaker([dict(), transforms.CenterCrop(5)], 32).source_side() is None


def test_a_users_transform_is_seeded_and_leaves_the_generators_alone():
    @TRANSFORMS.register_module(force=True)
    class Speckle:
        def __init__(self, size):
            self.size = size

        def __call__(self, image):
            pixels = np.array(image.resize((self.size, self.size)))
            pixels[0, 0] = random.randrange(256), np.random.randint(256), torch.randint(256, ())
            return pixels

    maker = ViewMaker([dict(type="Speckle", count=2, size=9)], 32)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, second = make(maker)
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert before == after
    assert first.shape == (6, 3, 9, 9)
    assert (first != second)[:, :, 0, 0].any(0).all()
    assert torch.equal(make(maker, IMAGES[2:3], [2])[1][0], second[2])


def test_an_mmcv_transform_gets_a_results_dict():
    from mmcv.transforms import RandomFlip

    (view,) = make(ViewMaker([RandomFlip(prob=1.0)], 32))
    assert np.array_equal(view.permute(0, 2, 3, 1), IMAGES[:, :, ::-1])


@pytest.mark.parametrize(
    ("transform", "message"),
    [(transforms.ToTensor(), "Leave out ToTensor"), (lambda image: image, "one size")],
)
def test_a_transform_that_cannot_be_batched(transform, message):
    with pytest.raises(SelfsupError, match=message):
        make(ViewMaker([transform], 32), [IMAGES[0], IMAGES[1, :9]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(views=[dict(blur=0.5)]), "Unknown key 'blur'"),
        (dict(views=[dict(type="Veiw")]), "Did you mean 'View'"),
        (dict(views=[dict(scale=(1, 0.2))]), "scale must be"),
        (dict(views=[dict(scale=0.2)]), "scale must be"),
        (dict(views=[dict(flip=2)]), "flip must be a probability"),
        (dict(views=[dict(size=0)]), "size must be"),
        (dict(views=[dict(count=1.5)]), "count must be"),
        (dict(views=[dict(jitter=(1, 1, 1, 0.6))]), "hue at most 0.5"),
        (dict(views=[dict(blur_sigma=(0.1, float("inf")))]), "blur_sigma"),
        (dict(views=[dict(interpolation="nearest")]), "bicubic"),
        (dict(views=[]), "at least one"),
        (dict(views=dict(type="View")), "must be a list"),
        (dict(views=[3]), "transform of one image"),
        (dict(pipeline="refrence"), "Did you mean 'reference'"),
        (dict(progressive=1.5), "progressive needs"),
        (dict(progressive=dict(begin=0.5)), "Unknown key 'begin'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(SelfsupError, match=message):
        ViewMaker(**{"views": None, "image_size": 32, **arguments})
