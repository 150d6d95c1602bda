"""Images on another scale than a model's, or than the rest of their set."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import tifffile

import selfsup
from selfsup.data.formats import find_format, flattening
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_dataset, open_images
from selfsup.data.parts import in_parts
from selfsup.data.pixels.decode import UnreadableImage, decode
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.literals import parse_value
from selfsup.models.input_scale import continuing, fitted
from selfsup.storage.preprocessing import Preprocessing
from tests.data.pixels.test_formats import files, found, noise
from tests.tiny import train_tiny

# Lakes, forests and fields: the brightest class is six times the darkest.
LAND = (500 + noise(24, 2, 500)) * np.uint16([1, 3, 6] * 8).reshape(-1, 1, 1, 1)


def model_of(values, **settings):
    stored = Preprocessing().with_pixels(found(values, **settings)).to_dict()
    return Preprocessing.from_dict(stored)


def levels(model, values, **settings):
    images = ArraySet(values)
    return images.in_format(fitted(model, images, DataSettings(**settings)).pixels).load(0)


def advised(error):
    word = shlex.split(re.search(r"--cfg-options ('.*?')", str(error))[1])[0]
    return parse_value(word.removeprefix("data.value_range="))


@pytest.mark.parametrize("trained", [{}, dict(value_range=(0, 65535))])
@pytest.mark.parametrize("used", [{}, dict(channels=[0, 1])])
@pytest.mark.parametrize("values", [LAND // 4, LAND * 4, LAND / 1e4], ids=["1/4", "4", "float"])
def test_other_units_are_refused_and_the_advice_mends_them(values, used, trained):
    model = model_of(LAND, **trained)
    with pytest.raises(SelfsupError, match=r"array\[\d+\] are on another scale") as caught:
        levels(model, values, **used)
    mended = levels(model, values, value_range=advised(caught.value))
    assert np.allclose(mended, levels(model, LAND), atol=200)


def test_dark_images_are_not_refused():
    model = model_of(LAND, value_range=(0, 65535))
    lakes, one_dark = LAND[::3], np.concatenate([LAND[:1] // 50, LAND])
    for values in (lakes, LAND[2::3], LAND // 2, one_dark, LAND[:1] // 200, 0 * LAND, LAND / 1):
        assert np.array_equal(levels(model, values), values[0])


def test_one_image_in_other_units_is_refused_even_by_a_model_of_an_earlier_release(capsys):
    model = model_of(LAND)
    earlier = replace(model, pixels=replace(model.pixels, typical=()))
    for each, values in ((model, LAND / 1e4), (earlier, LAND / 1e4), (model_of(LAND / 1e4), LAND)):
        with pytest.raises(SelfsupError, match=r"array\[0\].*another scale.*data\.value_range"):
            levels(each, values[:1])
    levels(earlier, LAND // 100)
    assert "If their units differ" in capsys.readouterr().out


def test_twelve_bits_are_refused_by_a_model_of_photographs(tmp_path):
    model = Preprocessing.from_dict(Preprocessing().to_dict())
    with pytest.raises(SelfsupError, match=r"\.tif.*nearly black.*data\.value_range"):
        fitted(model, files(tmp_path, noise(4, 1)[..., 0]), DataSettings())
    assert fitted(model, files(tmp_path, 16 * noise(4, 1)[..., 0]), DataSettings()) == model


def test_training_on_in_other_units_finds_their_range():
    known = found(LAND, value_range=(0, 6000), channels=[1])
    assert continuing(DataSettings(pixels=found(LAND[::3])), known).pixels == known
    quarter = DataSettings(pixels=found(LAND // 4))
    assert continuing(quarter, known) == quarter


def test_an_image_without_data_is_refused_but_a_tile_is_not(tmp_path):
    scene = np.full((32, 32), np.nan, np.float32)
    blank, model = files(tmp_path, [scene]), model_of(LAND[..., 0])
    for use in (
        lambda: decode(blank.path(0)),
        lambda: levels(Preprocessing.from_dict(Preprocessing().to_dict()), scene[None]),
        lambda: fitted(model, blank, DataSettings()),
    ):
        with pytest.raises(UnreadableImage, match="holds no data"):
            use()
    scene[-1] = 1000
    tiles = in_parts(files(tmp_path, [scene]), 16, [])
    packed = selfsup.pack(tmp_path, tmp_path / "pack", cfg_options={"data.tile": 16})
    for images in (tiles, open_images(packed)):
        assert not images.in_format(model.pixels).load(0).any()


def test_a_few_deep_files_do_not_set_the_range(tmp_path):
    deep = noise(10, 1, 2**32, np.uint32)[..., 0]
    images = files(tmp_path, [*deep[:2], *(deep[2:] >> 20).astype(np.uint16)])
    assert find_format(images, DataSettings()).pixels.value_range == (0, 4095)
    problem = flattening(images, DataSettings())
    assert "00.tif" in problem and "01.tif" in problem and advised(problem) == [0, 4095]
    assert flattening(images, DataSettings(value_range=(0, 4095))) is None
    report = selfsup.check(tmp_path)
    assert not report["duplicates"] and any("far larger" in each for each in report["problems"])


def test_rare_bright_cells_and_varied_scenes_flatten_nothing():
    fields = 100 + noise(10, 1, 30)
    fields[:2, 5:15, 5:15] = 40000
    assert found(fields).value_range[1] == 40000
    for values in (fields, LAND, 0 * LAND, noise(4, 3, 256, np.uint8)):
        assert flattening(ArraySet(values), DataSettings()) is None


def test_one_split_on_another_scale_is_refused(tmp_path):
    files(tmp_path / "train", LAND[..., 0])
    files(tmp_path / "val", LAND[:6, ..., 0] // 4)
    settings = DataSettings(open_dataset(tmp_path, DataSettings()))
    with pytest.raises(SelfsupError, match=r"val/0.\.tif are on another scale"):
        fitted(model_of(LAND[..., 0]), open_images(tmp_path), settings)


def test_every_command_refuses_with_checkpoints_and_onnx_files(tmp_path):
    for name, scale in (("right", 1), ("quarter", 4)):
        for number, image in enumerate(LAND // scale):
            folder = tmp_path / name / ("train", "val")[number // 12] / "abc"[number % 3]
            folder.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(folder / f"{number}.tif", image[..., 0])
    right, quarter, out = (tmp_path / name for name in ("right", "quarter", "out"))
    run = train_tiny(right, tmp_path / "run", "finetune", iters=1, val_interval=0)
    exported = selfsup.export(run, tmp_path / "a.onnx")
    commands = [
        lambda _: selfsup.export(run, f"{out}.onnx", precision="int8", calibration=quarter),
        lambda _: selfsup.bench(exported, data=quarter, threads=1),
        lambda _: train_tiny(right, out / "run", iters=1, val_data=quarter),
    ]
    for_both = [
        lambda weights: selfsup.predict(weights, quarter, out),
        lambda weights: selfsup.evaluate(weights, quarter),
        lambda weights: selfsup.probe(weights, quarter),
        lambda weights: selfsup.embed(weights, quarter),
        lambda weights: selfsup.select(weights, quarter, count=2),
        lambda weights: selfsup.load_model(weights)(sorted(quarter.rglob("*.tif"))),
    ]
    for weights, own in ((run, commands + for_both), (exported, for_both)):
        for command in own:
            with pytest.raises(SelfsupError, match=r"quarter/.*\.tif.*data\.value_range"):
                command(weights)
