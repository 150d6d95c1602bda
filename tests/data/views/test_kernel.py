"""The compiled routine against torchvision, for fixed parameters."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F

from selfsup.data.views import draws, kernel
from selfsup.data.views.fast import Renderer, prepare
from selfsup.data.views.view import View
from selfsup.errors import SelfsupError

ADJUST = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue]
ROUNDING = 0.56  # half a level, and the fourth digit of torchvision's gray weights


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def floats(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def row_of(box, steps=(), **columns):
    row = np.zeros(draws.COLUMNS, np.float32)
    row[: len(box)], row[draws.ORDER :] = box, draws.SKIP
    for turn, (operation, amount) in enumerate(steps):
        row[draws.ORDER + turn], row[draws.AMOUNTS + operation] = operation, amount
    for name, value in columns.items():
        row[getattr(draws, name.upper())] = value
    return row[None]


def render(image, size=None, box=None, steps=(), interpolation="bilinear", **columns):
    size = size or len(image)
    view = View(size=size, interpolation=interpolation, blur_sigma=(0.1, 5.0))
    out = np.empty(3 * size * size + kernel.BLOCK, np.uint8)
    Renderer().draw(
        image[None], row_of(box or (0, 0, *image.shape[:2]), steps, **columns), view, out
    )
    return out[: -kernel.BLOCK].reshape(size, size, 3)


def error(view, expected):
    """Absolute differences in levels, from a float tensor or a PIL image."""
    if isinstance(expected, Image.Image):
        return np.abs(view.astype(int) - np.asarray(expected))
    return np.abs(view - expected.permute(1, 2, 0).numpy() * 255)


@st.composite
def crops(draw):
    height, width = draw(st.integers(1, 150)), draw(st.integers(1, 150))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = top, left, draw(st.integers(1, height - top)), draw(st.integers(1, width - left))
    return noise(height, width), box


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@given(crop=crops(), size=st.integers(2, 70))
def test_resized_crop(mode, crop, size):
    image, box = crop
    expected = F.resized_crop(floats(image), *box, [size, size], InterpolationMode(mode), True)
    assert error(render(image, size, box, interpolation=mode), expected.clamp(0, 1)).max() < 0.52


def test_resized_crop_is_within_a_level_of_pillows():
    image, box = noise(333, 500), (20, 101, 290, 333)
    expected = F.resized_crop(Image.fromarray(image), *box, [224, 224])
    assert error(render(image, 224, box), expected).max() <= 1


@pytest.mark.parametrize("side", [75, 200, 1031])
def test_downscaling_is_antialiased(side):
    stripes = np.zeros((side, side, 3), np.uint8)
    stripes[::2, :, 0] = stripes[:, ::2, 1] = 255
    assert np.abs(render(stripes, 32)[1:-1, 1:-1, :2] - 127.5).max() < 10  # aliased: over 100


def test_no_parameters_change_nothing_and_flips_are_exact():
    image = noise(37, 37)
    assert np.array_equal(render(image), image)
    assert np.array_equal(render(image, flip=1), image[:, ::-1])
    assert np.array_equal(render(image, vertical_flip=1), image[::-1])


@pytest.mark.parametrize("angle", [-170.0, -33.3, 7.0, 90.0])
def test_rotation_follows_the_flip(angle):
    image = noise(41, 41)
    expected = F.rotate(F.hflip(Image.fromarray(image)), angle)
    assert error(render(image, flip=1, angle=angle), expected).any(2).mean() < 0.005


@pytest.mark.parametrize("size", [21, 48])
def test_quarter_turns_are_exact(size):
    image = noise(size, size)
    for quarters in range(4):
        turned = render(image, flip=1, angle=90 * quarters)
        assert np.array_equal(turned, np.rot90(image[:, ::-1], quarters))


@pytest.mark.parametrize("operation", range(4))
@given(share=st.floats(0, 1))
def test_each_colour_operation(operation, share):
    image = noise(21, 21)
    image[:3, :9] = np.reshape(list(itertools.product([0, 90, 255], repeat=3)), (3, 9, 3))  # ties
    amount = share - 0.5 if operation == draws.HUE else 2 * share
    view = render(image, steps=[(operation, amount)])
    assert error(view, ADJUST[operation](floats(image), amount)).max() < ROUNDING


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_colour_operations_in_every_order(order):
    image, amounts = noise(35, 35), (1.5, 0.6, 1.4, -0.15)
    image[32:] //= 8  # the last strip is short: its unused lanes must stay out of the mean
    exact, pillow = floats(image), Image.fromarray(image)
    for operation in order:
        exact, pillow = (ADJUST[operation](x, amounts[operation]) for x in (exact, pillow))
    view = render(image, steps=[(operation, amounts[operation]) for operation in order])
    assert error(view, exact).max() < ROUNDING
    assert error(view, pillow).mean() < 3  # Pillow rounds down after each step


def test_gray_and_solarize():
    image = noise(20, 20)
    assert error(render(image, gray=1), F.rgb_to_grayscale(floats(image), 3)).max() < ROUNDING
    assert error(render(image, solarize=1), F.solarize(Image.fromarray(image), 128)).max() == 0


@given(sigma=st.floats(0.1, 5), size=st.integers(24, 50))
def test_blur_against_a_kernel_of_full_width(sigma, size):
    image = noise(size, size)
    assert error(render(image, sigma=sigma), F.gaussian_blur(floats(image), 47, sigma)).max() < 1


def test_all_steps_together():
    image, box = noise(90, 120), (5, 9, 70, 100)
    steps = [(draws.HUE, 0.1), (draws.CONTRAST, 1.3), (draws.BRIGHTNESS, 0.9)]
    expected = F.hflip(F.resized_crop(floats(image), *box, [50, 50], antialias=True))
    for operation, amount in steps:
        expected = ADJUST[operation](expected, amount)
    expected = F.gaussian_blur(F.rgb_to_grayscale(expected, 3), 23, 0.8)
    expected = F.solarize(expected, 0.5)
    assert (
        error(render(image, 50, box, steps, flip=1, gray=1, sigma=0.8, solarize=1), expected).max()
        < 1
    )


@given(
    crop=crops(),
    size=st.integers(1, 70) | st.just(32),
    cubic=st.booleans(),
    sigma=st.just(0) | st.floats(0.1, 30),
    angle=st.sampled_from([20, 90]),
    channels=st.sampled_from([1, 3, 4, 7, 16]),
    top=st.sampled_from([255, 65535]),
)
def test_the_routine_stays_inside_its_buffers(crop, size, cubic, sigma, angle, channels, top):
    """It checks no bounds, so guards around each buffer check the sizes that it asks for."""
    (image, box), level = crop, "B" if top == 255 else "H"
    image = image.take(range(channels), axis=2, mode="wrap").astype(level)
    pitch = kernel.table_pitch(max(image.shape[:2]), size, sigma)
    row = row_of(box, [(draws.CONTRAST, 0.5)], sigma=sigma, angle=angle)
    row = np.pad(row, ((0, 0), (0, 0 if channels == 3 else 2 * channels)))
    floats = kernel.scratch_size(image.shape[1], size, channels, pitch)
    lengths = channels * size * size + kernel.BLOCK, floats, image.size + kernel.BLOCK
    views = []
    for fill in (0, 77):  # what lies in a buffer beforehand must not reach the view either
        buffers = [np.full(n + 8192, fill, kind) for n, kind in zip(lengths, (level, "f", level))]
        out, scratch, corner = (buffer[4096:-4096] for buffer in buffers)
        prepare(top)(image[None], row, out, size, cubic, scratch, pitch, corner)
        assert all((b[:4096] == fill).all() and (b[-4096:] == fill).all() for b in buffers)
        views.append(out[: -kernel.BLOCK])
    assert np.array_equal(*views)


def test_strided_and_read_only_images():
    image = noise(30, 60)[:, ::2]
    frozen = image.copy()
    frozen.flags.writeable = False
    assert np.array_equal(render(image), image) and np.array_equal(render(frozen), image)


@pytest.mark.parametrize("image", [np.zeros((8, 8), np.uint8), np.zeros((8, 8, 3), np.float32)])
def test_other_arrays_are_refused(image):
    with pytest.raises(SelfsupError, match="uint8"):
        render(image)
