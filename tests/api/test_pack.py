import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from selfsup.api.pack import pack
from selfsup.cli.main import main
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import cached
from selfsup.errors import SelfsupError
from tests.data.pictures import class_folders, class_names, loaded, paths, picture, write_images


@pytest.fixture
def folder(tmp_path):
    names = class_folders({"a": 6, "b": 6}, "train/") + class_folders({"b": 2}, "val/")
    return write_images(tmp_path / "set", names)


def test_a_pack_keeps_splits_labels_names_and_pixels(folder, tmp_path, capsys):
    assert main(["pack", str(folder), str(tmp_path / "out"), "--shard-mb", "0.005"]) == 0
    assert "train 12, val 2" in capsys.readouterr().out
    assert len(list(tmp_path.glob("out/train-*.shard"))) == 3
    before = open_splits(DataSettings(source=folder))
    after = open_splits(DataSettings(source=(tmp_path / "out").rename(tmp_path / "moved")))
    assert after.query_split == "val" and after.bank.classes == ("a", "b")
    for old, new in ((before.train, after.train), (before.queries, after.queries)):
        order = np.random.default_rng(0).permutation(len(old))
        assert paths(new) == paths(old) and np.array_equal(new.labels, old.labels)
        assert np.array_equal(new.block(order), loaded(old, order))
    assert cached(after.train, None, DataSettings()) is after.train
    message = pickle.dumps(after.train)
    assert len(message) < 5000 and np.array_equal(pickle.loads(message).load(7), picture(7))


def test_the_same_images_are_held_out_of_a_pack(folder, tmp_path):
    pack(folder / "train", tmp_path / "out")
    held = [
        open_splits(DataSettings(source=s)).queries for s in (folder / "train", tmp_path / "out")
    ]
    assert paths(held[0]) == paths(held[1])


@pytest.mark.parametrize(("jpeg", "tolerance"), [(None, 0.5), (95, 3)])
def test_large_images_are_shrunk_and_small_ones_kept(tmp_path, jpeg, tolerance):
    write_images(tmp_path / "set", ["large.png"], 200, 100)
    write_images(tmp_path / "set", ["small.png"])
    images = open_images(pack(tmp_path / "set", tmp_path / "out", size=40, jpeg=jpeg))
    expected = Image.fromarray(picture(0, 200, 100)).resize((80, 40), Image.Resampling.BILINEAR)
    assert np.abs(images.load(0) - np.asarray(expected, dtype=int)).mean() < tolerance
    assert images.load(1).shape == (16, 24, 3) and images.size(0) == (80, 40)
    assert np.array_equal(cached(images, None, DataSettings()).load(0), images.load(0))


def test_several_labels_survive(tmp_path):
    labels = np.array([[1, -1], [0, 1]], np.int8)
    images = open_images(
        pack(ArraySet(np.zeros((2, 4, 4), np.uint8), labels, "xy"), tmp_path / "out")
    )
    assert np.array_equal(images.labels, labels) and images.classes == ("x", "y")


def test_the_format_reads_as_documented(folder, tmp_path):
    out = pack(folder, tmp_path / "out")
    split = json.loads((out / "pack.json").read_text())["splits"]["train"]
    data = (out / split["shards"][0]).read_bytes()
    assert data[-8:] == b"SSLSHARD"
    header = json.loads(data[-16 - int.from_bytes(data[-16:-8], "little") : -16])
    table = np.frombuffer(data, "<i8", 4 * header["count"], header["table"]).reshape(-1, 4)
    offset, length, height, width = table[3]
    image = np.frombuffer(data, np.uint8, length, offset).reshape(height, width, 3)
    assert np.array_equal(image, picture(3))


def test_unreadable_images(folder, tmp_path, capsys):
    for name in ("train/a/2.png", "val/b/0.png"):
        (folder / name).write_bytes(b"")
    with pytest.raises(SelfsupError, match=r"val/b/0\.png.*--skip-unreadable"):
        pack(folder, tmp_path / "out")
    assert os.listdir(tmp_path) == ["set"]
    assert main(["pack", str(folder), str(tmp_path / "out"), "--skip-unreadable"]) == 0
    assert "train/a/2.png" in capsys.readouterr().out
    train = open_splits(DataSettings(source=tmp_path / "out")).train
    assert class_names(train) == ["a"] * 5 + ["b"] * 6
    assert train.path(2).endswith("a/3.png") and np.array_equal(train.load(2), picture(3))
    (folder / "train/a/3.png").write_bytes(b"")
    with pytest.raises(SelfsupError, match="of the images are unreadable"):
        pack(folder, tmp_path / "again")


def test_the_command_packs_tiles(tmp_path):
    write_images(tmp_path / "set", ["a.png"], 64, 32)
    words = ["pack", tmp_path / "set", tmp_path / "out", "--cfg-options", "data.tile=32"]
    assert main(list(map(str, words))) == 0
    assert np.array_equal(open_images(tmp_path / "out").load(1), picture(0, 64, 32)[:, 32:])


def test_nothing_is_overwritten_and_damage_is_named(folder, tmp_path):
    out = pack(folder, tmp_path / "out")
    with pytest.raises(SelfsupError, match="already exists"):
        pack(folder, out)
    os.truncate(out / "val-00000.shard", 100)
    with pytest.raises(SelfsupError, match=r"val-00000\.shard is cut short"):
        open_images(out)
    (out / "pack.json").write_text('{"format": "selfsup-pack", "version": 3}')
    with pytest.raises(SelfsupError, match="version 3"):
        open_images(out)
    (out / "pack.json").write_text("{")
    with pytest.raises(SelfsupError, match="is damaged"):
        open_images(out)


@pytest.mark.parametrize("option", [dict(size=-1), dict(jpeg=0), dict(shard_mb=0)])
def test_bad_options(folder, tmp_path, option):
    with pytest.raises(SelfsupError, match="--" + next(iter(option)).replace("_", "-")):
        pack(folder, tmp_path / "out", **option)
