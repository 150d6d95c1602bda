"""Finding a set's format, and keeping its precision on the way to the model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from selfsup.api.pack import pack
from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.formats import find_format
from selfsup.data.images import ArraySet, FileSet
from selfsup.data.opening import open_images
from selfsup.data.parts import PartSet, in_parts
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.pixels.resize import center_view
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.models.input_scale import continuing, fitted
from selfsup.storage.pixel_format import RGB, PixelFormat
from selfsup.storage.preprocessing import IMAGENET_MEAN, Preprocessing
from tests.data.pictures import picture

RAMP = np.linspace(0, 1, 32 * 48, dtype=np.float32).reshape(32, 48)
TWELVE = (RAMP * 4095).astype(np.uint16)


def noise(count, bands, top=4096, dtype=np.uint16):
    return np.random.default_rng(0).uniform(0, top, (count, 32, 32, bands)).astype(dtype)


def files(folder, arrays, **options):
    folder.mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        tifffile.imwrite(folder / f"{number:02}.tif", array, **options)
    return FileSet(sorted(folder.iterdir()))


def found(images, **settings):
    images = ArraySet(np.asarray(images)) if isinstance(images, list | np.ndarray) else images
    return find_format(images, DataSettings(**settings)).pixels


def test_twelve_bits_keep_every_level(tmp_path):
    Image.fromarray(TWELVE).save(tmp_path / "a.png")
    images = FileSet([tmp_path / "a.png"])
    pixels = found(images)
    assert pixels == PixelFormat(1, "uint16", (0, 4095))
    levels = images.in_format(pixels).load(0)[..., 0]
    assert np.array_equal(np.rint(levels / 65535 * 4095), TWELVE)
    assert np.allclose([*pixels.mean, *pixels.std], [RAMP.mean(), RAMP.std()], atol=1e-3)


def test_floats_share_one_scale():
    images = ArraySet(np.stack([RAMP * 1.2, RAMP * 1.3]))
    peaks = [images.in_format(found(images)).load(i).max() for i in (0, 1)]
    assert peaks == [round(65535 * 1.2 / 1.3), 65535]


@pytest.mark.parametrize(
    ("dtype", "mark"),
    [("uint16", 65535), ("int16", -32768), ("int16", -9999), ("f4", np.nan), ("f4", -3.4e38)],
)
def test_no_data_and_hot_pixels_move_nothing(dtype, mark):
    values = noise(12, 2, dtype=dtype)
    clean = found(values[:, 12:])
    values[:, :12], values[:, 20, 20] = mark, 30000
    pixels = found(values)
    assert np.allclose(pixels.value_range, clean.value_range, atol=2)
    assert np.allclose([pixels.mean, pixels.std], [clean.mean, clean.std], atol=2e-3)


def test_a_declared_mark_is_level_0(tmp_path):
    values = 100 + noise(4, 1)[..., 0]
    values[:, :12] = 5000
    images = files(tmp_path, values, extratags=[(42113, "s", 0, "5000")])
    assert found(images).value_range[1] < 4200
    assert not images.in_format(found(images)).load(0)[:12].any()


def test_sparse_bright_spots_are_data():
    values = np.random.default_rng(0).normal(100, 5, (8, 128, 128)).astype(np.uint16)
    values[:, 60:63, 60:63] = 3000
    assert found(values).value_range[1] == 3000


def test_what_is_clipped_is_said():
    values = noise(40, 1)
    values[0, :4, :4] = 40000
    pixels, notes = find_format(ArraySet(values), DataSettings())
    assert pixels.value_range[1] < 4096 and "1 of 40" in notes[0]


def test_bands_in_other_units_get_their_own_range():
    pixels = found(noise(4, 2, 1, np.float32) * np.float32([1, 3000]))
    assert np.allclose(pixels.limits[1], [1, 3000], rtol=1e-2)
    assert np.allclose(pixels.std, 12**-0.5, atol=0.01)


def test_near_infrared_is_a_channel_and_transparency_is_not(tmp_path):
    values = noise(4, 4, 256, np.uint8)
    images = files(tmp_path, values, photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(images.in_format(found(images)).load(1), values[1])
    for chosen in ([0, 1, 2], [3, 0]):
        pixels = found(images, channels=chosen)
        assert np.array_equal(images.in_format(pixels).load(1), values[1][..., chosen])
    values[..., 3] = 255 * (values[..., 3] > 60)
    assert found(files(tmp_path, values, photometric="rgb", extrasamples=["unassalpha"])) == RGB


def test_mixed_sets(tmp_path):
    images = files(tmp_path / "depths", [TWELVE, np.dstack([TWELVE] * 3), picture(0)])
    pixels, notes = find_format(images, DataSettings())
    grey, colour, shallow = map(images.in_format(pixels).load, range(3))
    assert np.array_equal(grey, colour) and np.array_equal(shallow, picture(0) * np.uint16(257))
    assert "Grey" in notes[0] and "8-bit" in notes[1]
    images = files(tmp_path / "bands", [noise(1, 5)[0], noise(1, 6)[0]])
    with pytest.raises(SelfsupError, match=r"5 \(.*00\.tif.*data\.channels=\[0, 1, 2, 3, 4\]"):
        found(images)
    with pytest.raises(UnreadableImage, match=r"00\.tif.*band 5"):
        images.in_format(found(images, channels=[5])).load(0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(channels=[7]), "asks for band 7"),
        (dict(channels="rgb"), "must list indices"),
        (dict(value_range=(5, 5)), "low below high"),
        (dict(value_range=4095), "value_range"),
        (dict(display=[0, 1]), "one or three"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(SelfsupError, match=message):
        found(noise(2, 4), **settings)


@pytest.mark.parametrize(("bands", "dtype"), [(1, "int16"), (5, "uint16"), (16, "float32")])
def test_files_the_cache_and_a_pack_give_the_model_the_same(tmp_path, bands, dtype):
    values = noise(6, bands, dtype=dtype)
    images = files(tmp_path / "set", values)
    pixels = found(images, value_range=(-100, 4100))
    stored = json.loads(json.dumps(Preprocessing(32, 1.0).with_pixels(pixels).to_dict()))
    preprocessing = Preprocessing.from_dict(stored)
    expected = ((values + 100.0) / 4200 - pixels.mean) / pixels.std
    packed = open_images(pack(tmp_path / "set", tmp_path / "pack"))
    for source, cache_mb in ((images, 0), (images, None), (packed, 0), (packed, None)):
        batch = EvaluationSet(source, preprocessing, DataSettings(cache_mb=cache_mb)).batch(
            range(6)
        )
        for levels in (batch["inputs"], batch["inputs"].numpy()):
            inputs = np.asarray(preprocessing.normalize(levels)).transpose(0, 2, 3, 1)
            assert np.abs(inputs - expected).max() < 1e-4
    with pytest.raises(SelfsupError, match="--jpeg"):
        pack(tmp_path / "set", tmp_path / "jpeg", jpeg=90)


@pytest.mark.parametrize("pillow", [False, True])
def test_deep_images_are_resized_as_floats_are(pillow):
    image = noise(1, 5, 65536)[0]
    floats = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(floats, 20, mode="bilinear", antialias=True)
    view = center_view(image, Preprocessing(20, 1.0), pillow)
    assert np.abs(view - expected[0].permute(1, 2, 0).numpy()).max() < 0.7


def test_pretrained_weights_keep_their_mean_for_the_channels_they_know():
    pixels = found(noise(2, 4))
    assert Preprocessing().with_pixels(pixels, True).mean == (*IMAGENET_MEAN, pixels.mean[3])
    with pytest.raises(SelfsupError, match="need 3 value"):
        Preprocessing.from_dict(dict(mean=[0.4, 0.5])).affine()
    assert Preprocessing.from_dict(dict(mean=[0.5])).mean == (0.5, 0.5, 0.5)


def test_a_stored_rgb_model_keeps_its_meaning_and_a_foreign_one_gets_the_range(tmp_path):
    images, stored = files(tmp_path, [TWELVE]), Preprocessing.from_dict(Preprocessing().to_dict())
    assert fitted(stored, images, DataSettings()).pixels == RGB and images.load(0).max() == 16
    for preprocessing, settings in ((Preprocessing(), {}), (stored, dict(value_range=(0, 4095)))):
        pixels = fitted(preprocessing, images, DataSettings(**settings)).pixels
        assert images.in_format(pixels).load(0)[-1, -1].tolist() == [65535] * 3


def test_training_on_from_weights_keeps_their_scale_if_it_suits():
    known = PixelFormat(2, "uint16", (0, 5000), bands=(3, 1))
    settings = DataSettings(pixels=found(noise(2, 4)))
    assert continuing(settings, known).pixels == known
    for other in (replace(known, value_range=(0, 1)), replace(known, bands=(3, 4)), RGB):
        assert continuing(settings, other) == settings


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_tiles_cover_each_scene_at_its_own_resolution(tmp_path, suffix):
    scenes = [picture(0, 100, 64), picture(1, 20, 20)]
    for number, scene in enumerate(scenes):
        Image.fromarray(scene).save(tmp_path / f"{number}.{suffix}")
    whole = FileSet(sorted(tmp_path.iterdir()), labels=np.array([1, 0]), classes="ab")
    tiles = in_parts(whole, 32, [])
    assert tiles.labels.tolist() == [1] * 8 + [0]
    assert (tiles.groups == tiles.groups[0]).tolist() == [True] * 8 + [False]
    rebuilt = np.zeros_like(scenes[0])
    for index in range(8):
        x, y = (int(part[2:]) for part in tiles.path(index).split("#")[1].split("&"))
        rebuilt[y : y + 32, x : x + 32] = tiles.load(index)
    assert np.array_equal(rebuilt, scenes[0]) and np.array_equal(tiles.load(8), scenes[1])
    assert (tiles.size(7), tiles.size(8)) == ((32, 32), (20, 20))


def test_the_trees(real_data):
    images = FileSet(sorted(real_data.glob("trees/val/**/*.tif")))
    pixels = found(images)
    for index in range(len(images)):
        assert np.array_equal(
            images.in_format(pixels).load(index), tifffile.imread(images.path(index))
        )


def test_too_many_tiles_are_refused_before_they_are_listed():
    scenes = ArraySet(np.broadcast_to(np.uint8(0), (1, 8, 8)))
    with pytest.raises(SelfsupError, match="8 pixels or more"):
        in_parts(scenes, 1, [])
    with pytest.raises(SelfsupError, match=r"15,625,000,000 .* larger data\.tile"):
        PartSet(scenes, np.array([[1, 10**6, 10**6, 1]]), 8)
